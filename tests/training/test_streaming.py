"""Whole runs on a stream: against the textbook, stopped and resumed, and through failures."""

import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from image_support import picture_rows
from pair_support import feedback_rows, preference_rows, textbook_on_pairs
from sampled_support import grpo, prompts, talkative_model
from stream_support import STREAMED, Disk, numbered, places, planned, served, shards
from support import (
    PLAIN_SGD,
    SHORT_REPORT,
    chat,
    conversations,
    load,
    metrics,
    summary,
    textbook,
    train,
    weight_gap,
    write_rows,
)
from transformers import AutoTokenizer

import tunerhub
from tunerhub.data.readers import delimited, json_rows
from tunerhub.data.stream import reader
from tunerhub.errors import RunError, UserError
from tunerhub.preprocessors.stream import sample, strand
from tunerhub.testing import tiny_model, tiny_tokenizer

SHUFFLED = PLAIN_SGD | STREAMED | {"train.shuffle": True, "dataset.shuffle_buffer": 20}
IN_ORDER = SHUFFLED | {"train.shuffle": False}


@pytest.fixture(autouse=True)
def small_portions(monkeypatch):
    monkeypatch.setattr(sample, "PORTION_ROWS", 8)
    monkeypatch.setattr(strand, "PORTION_ROWS", 8)
    monkeypatch.setattr(strand, "_UPDATES_A_PORTION", 1)


def steps(count):
    return {"train.max_steps": count}


def test_a_shuffled_stream_equals_the_textbook_loop_on_its_rows(llama):
    rows = conversations(30)
    data = write_rows("a.jsonl", rows)
    order = places(served(planned(llama, data, SHUFFLED).feed, range(1, 10)))
    expected, history = textbook(llama, [rows[int(place.split()[-1]) - 1] for place in order])
    train(llama, data, SHUFFLED, steps(9), {"tuner.type": "full"})
    assert weight_gap(load("run/model"), expected) < 1e-5
    assert [row["loss"] for row in metrics()] == pytest.approx([loss for loss, _ in history], abs=1e-5)


def test_streamed_dpo_equals_the_textbook_loop_across_a_resume(llama):
    rows = preference_rows(12)
    expected, _ = textbook_on_pairs(llama, rows, {"type": "dpo"})
    settings = IN_ORDER, {"tuner.type": "full", "dataset.val": write_rows("val.jsonl", preference_rows(3, seed=1))}
    train(llama, write_rows("a.jsonl", rows), *settings, steps(2))
    train(llama, "a.jsonl", *settings, steps(6), resume=True)
    assert weight_gap(load("run/model"), expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_on_a_gpu_a_streams_reference_is_that_of_a_stored_set(llama):
    data = write_rows("a.jsonl", preference_rows(12))
    settings = IN_ORDER, {"train.device": "cuda", "model.dtype": "fp32"}
    train(llama, data, *settings, {"dataset.streaming": False}, work_dir="stored")
    train(llama, data, *settings)
    losses = [row["loss"] for row in metrics()]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3)
    assert losses == pytest.approx([row["loss"] for row in metrics("stored")], abs=1e-3)


@pytest.mark.parametrize("kind", ["kto", "grpo", "distill", "reward", "seq2seq", "images"])
def test_other_trainers_learn_the_same_from_a_stream_as_from_a_stored_set(kind, llama, seeing):
    model, rows, cfg = {
        "kto": lambda: (llama, feedback_rows(12), {}),
        "grpo": lambda: (talkative_model("talkative"), prompts(12), grpo(updates_per_batch=2)),
        "distill": lambda: (
            llama,
            conversations(12),
            {"trainer": {"type": "distill", "teacher": str(tiny_model("teacher", seed=1))}},
        ),
        "reward": lambda: (llama, preference_rows(12), {"trainer.type": "reward"}),
        "seq2seq": lambda: (
            tiny_model("t5", "t5", dropout_rate=0.0),
            numbered(12),
            {"preprocessor.sequence_length": 64},
        ),
        "images": lambda: (seeing("llava"), (picture_rows() * 4)[:12], {}),
    }[kind]()
    data = write_rows("a.jsonl", rows)
    train(model, data, IN_ORDER, cfg, {"dataset.streaming": False}, steps(4), work_dir="stored")
    train(model, data, IN_ORDER, cfg, steps(1))
    train(model, data, IN_ORDER, cfg, steps(4), resume=True)
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in metrics()] == pytest.approx([row[key] for row in metrics("stored")], abs=1e-5)


def test_a_resume_ends_with_the_same_weights_and_counts_wherever_the_corpus_has_moved(llama):
    shards("corpus", 3, 9)
    write_rows("corpus/long.jsonl", [chat("one " * 200, "two")])
    data = [{"name": "corpus", "weight": 3}, write_rows("other.jsonl", conversations(15))]
    Path("other.jsonl").write_text(Path("other.jsonl").read_text("utf-8"), "utf-16")  # Its marks are over 64 bits.
    settings = SHUFFLED, {"dataset.val_size": 2, "preprocessor.sequence_length": 128, "dataset.max_dropped": 1}
    train(llama, data, *settings, steps(12), work_dir="whole")
    for count in (3, 7):
        train(llama, data, *settings, steps(count), resume=True)
    Path("corpus").rename("moved")
    train(llama, [{"name": "moved", "weight": 3}, "other.jsonl"], *settings, steps(12), resume=True)
    assert weight_gap(load("run/model"), load("whole/model")) == 0
    assert summary()["dropped"] == summary("whole")["dropped"] and len(summary()["dropped"]) == 2
    assert [(one["examples"], one["passes"]) for one in summary()["stream"]] == [(36, 1), (12, 0)]


def test_a_resume_reads_little_of_what_has_been_trained_on(llama, monkeypatch):
    rng = random.Random(0)
    Path("corpus").mkdir()
    write_rows("corpus/a.jsonl", [row | {"notes": rng.randbytes(10_000).hex()} for row in numbered(800)])
    settings = SHUFFLED, {"preprocessor.ignore": ["notes"], "train.batch_size": 200}
    train(llama, "corpus", *settings, steps(3))
    disk = Disk(monkeypatch, "corpus")
    plan = tunerhub.build_trainer({"train.work_dir": "run", "train.max_steps": 4}, resume=True)
    plan.train()
    size = Path("corpus/a.jsonl").stat().st_size
    assert summary()["examples"] == 800 and size / 4 < disk.read["a.jsonl"] < size / 4 + 2_000_000 < size / 2


def replace_in(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_a_resume_notices_a_corpus_that_has_changed(llama, capsys):
    shards("original", 2, 150)
    shutil.copytree("original", "corpus")
    settings = IN_ORDER, {"train.batch_size": 35}
    train(llama, "corpus", *settings, steps(2))
    changes = {
        r"corpus/01\.jsonl is not as it was": lambda: replace_in("corpus/01.jsonl", "answer 222", "answer"),
        r"corpus/01\.jsonl is not as it was\.": lambda: replace_in("corpus/01.jsonl", "answer 299", "answer 300"),
        "it has 3 files, but had 2": lambda: write_rows("corpus/02.jsonl", numbered(1)),
        "that were being trained on are not as they were": lambda: replace_in("corpus/00.jsonl", "er 75", "er 57"),
    }
    for message, change in changes.items():
        change()
        with pytest.raises(UserError, match=f"dataset.train has changed.*{message}"):
            train(llama, "corpus", *settings, steps(3), resume=True)
        shutil.rmtree("corpus")
        shutil.copytree("original", "corpus", copy_function=shutil.copyfile)
    with pytest.raises(UserError, match=r"dataset\.train now gives other examples"):
        train(llama, [{"name": "corpus", "limit": 200}], *settings, steps(3), resume=True)
    capsys.readouterr()
    assert train(llama, "corpus", *settings, steps(3), resume=True).steps == 3
    assert "written or copied since" in capsys.readouterr().err


@pytest.mark.parametrize("way_out", ["skip", "mend"])
def test_a_bad_row_late_in_a_run_loses_no_work(cli, llama, way_out):
    rows = numbered(40)
    data = write_rows("a.jsonl", [*rows[:29], {"messages": [{"role": "asistant", "content": "A"}]}, *rows[30:]])
    with pytest.raises(UserError, match=r"a\.jsonl, line 30: .*asistant.*bad_rows=skip.*changed_files=accept"):
        train(llama, data, IN_ORDER, steps(9))
    assert (summary()["status"], [path.name for path in Path("run/checkpoints").iterdir()]) == (
        "failed",
        ["step-000007"],
    )
    if way_out == "mend":
        write_rows(data, rows)
    else:
        del rows[29]
    option = "dataset.changed_files=accept" if way_out == "mend" else "dataset.bad_rows=skip"
    status, _, err = cli("train", "run/config.yaml", "--resume", "--cfg", option)
    assert status == 0, err
    assert weight_gap(load("run/model"), textbook(llama, rows[:36], lora=True)[0]) < 1e-5
    assert summary()["dropped"] == ({"bad row": 1} if way_out == "skip" else {})


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("stops", [(6,), (6, 7)])
def test_a_file_that_was_saved_anew_goes_on_from_the_same_row(llama, monkeypatch, suffix, stops):
    """Its bytes have moved, as when Excel adds a byte order mark and Windows' line ends."""
    monkeypatch.setattr(delimited, "_RECORDS_A_MARK", 2)
    monkeypatch.setattr(json_rows, "_BLOCK", 64)
    rows = [{"prompt": f"sum {number}", "completion": f"answer {number}"} for number in range(60)]
    as_table = ["prompt,completion", *(",".join(row.values()) for row in rows)]
    lines = as_table if suffix == "csv" else list(map(json.dumps, rows))
    (data := Path(f"a.{suffix}")).write_text("\n".join(lines))
    whole = train(llama, str(data), SHUFFLED, steps(12), work_dir="whole")
    train(llama, str(data), SHUFFLED, steps(stops[0]))
    data.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    for stop in (*stops[1:], 12):
        resumed = train(llama, str(data), SHUFFLED, steps(stop), {"dataset.changed_files": "accept"}, resume=True)
    assert weight_gap(load(resumed.model_dir), load(whole.model_dir)) == 0


@pytest.mark.parametrize("method", ["edit_rows", "edit_example"])
def test_a_plugin_that_trips_over_a_late_row_loses_no_work(llama, method):
    def edit_rows(self, rows):
        return (row if "sum 22" not in str(row) else row["nothing"] for row in rows)

    def edit_example(self, example, preprocessor):
        return example if "sum 22" not in preprocessor.tokenizer.decode(example.input_ids) else {}["nothing"]

    edit = {"edit_rows": edit_rows, "edit_example": edit_example}[method]
    tunerhub.register("preprocessors", "tripping")(type("Tripping", (tunerhub.PreprocessorPlugin,), {method: edit}))
    with pytest.raises(RunError, match=r"(?s)test_streaming\.py.*KeyError: 'nothing'"):
        train(llama, write_rows("a.jsonl", numbered(40)), IN_ORDER, steps(9), {"preprocessor.plugins.tripping": {}})
    assert Path("run/checkpoints/step-000005").is_dir()


def test_a_read_that_keeps_failing_leaves_a_checkpoint(llama, monkeypatch):
    data = shards("corpus", 3, 10)
    disk, waits = Disk(monkeypatch, data), []
    monkeypatch.setattr(reader.time, "sleep", waits.append)
    disk.fails = lambda: Path("run/metrics.jsonl").exists() and bool(metrics())
    with pytest.raises(RunError, match=r"corpus/01\.jsonl can't be read: Input/output error\. That was attempt 3"):
        train(llama, data, IN_ORDER, steps(7), {"dataset.retries": 2})
    assert waits == [1, 2] and Path("run/checkpoints/step-000005").is_dir()
    disk.fails = lambda: False
    train(llama, data, IN_ORDER, steps(7), resume=True)
    assert weight_gap(load("run/model"), textbook(llama, numbered(28), lora=True)[0]) < 1e-5


def test_the_saved_template_has_what_only_later_rows_needed():
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    model = tiny_model("model", tokenizer=tokenizer)
    late = chat("one", "two", system="the lazy dog")
    data = write_rows("a.jsonl", [*numbered(11), late, *numbered(20)])
    for count in (3, 6):
        train(model, data, IN_ORDER, steps(count), resume=True)
        saved = AutoTokenizer.from_pretrained("run/model")
        assert "the lazy dog" in saved.apply_chat_template(late["messages"], tokenize=False)
        assert "lazy" not in saved.apply_chat_template(chat("one", "two")["messages"], tokenize=False)


def test_eval_and_the_report_know_a_streamed_run(cli, llama):
    data = write_rows("a.jsonl", numbered(60))
    result = train(llama, data, IN_ORDER, steps(8), SHORT_REPORT, {"dataset.val_size": 2, "train.steps_per_epoch": 4})
    assert [row["step"] for row in metrics(key="eval_loss")] == [4, 8]
    assert "took 32 training examples, and 2 for validation" in " ".join(Path("run/report.html").read_text().split())
    status, out, err = cli("eval", "run", "--json")
    assert status == 0 and json.loads(out)["metrics"]["loss"] == pytest.approx(result.metrics["eval_loss"]), err
    status, out, err = cli("eval", "run", "--data", write_rows("seen.jsonl", numbered(10, 30)))
    assert status == 0 and "the run trained on 4 of them" in out, out + err
