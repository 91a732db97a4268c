"""`tunerhub eval`, and the same metrics in training, against stock transformers an example at a time."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from support import chat, conversations, load, metrics, stock_answer, textbook_example, textbook_loss, train, write_rows
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import tunerhub
from tunerhub.testing import tiny_model

FAST = {"train.optimizer.lr": 0.01, "train.max_steps": 4, "train.batch_size": 4}
HELD_OUT = conversations(7, seed=3)


@pytest.fixture
def evaluate(cli):
    def run(*arguments):
        status, out, err = cli("eval", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@torch.no_grad()
def textbook_metrics(folder, rows):
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    examples = [textbook_example(tokenizer, row) for row in rows]
    right = [(model(input_ids=ids).logits[0, :-1].argmax(1) == to[0, 1:])[to[0, 1:] != -100] for ids, to in examples]
    loss = float(textbook_loss(model, examples))
    return {"loss": loss, "perplexity": math.exp(loss), "token_accuracy": float(torch.cat(right).float().mean())}


def predictions(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_run_and_its_baseline_get_the_textbook_numbers(evaluate, llama, chats, tuner):
    train(llama, chats, FAST, {"tuner.type": tuner, "train.max_steps": 12})
    result = evaluate("run", "--data", write_rows("held.jsonl", HELD_OUT), "--baseline")
    assert result["metrics"] == pytest.approx(textbook_metrics("run/model", HELD_OUT), rel=1e-4)
    assert result["baseline"]["metrics"] == pytest.approx(textbook_metrics(llama, HELD_OUT), rel=1e-4)
    assert result["metrics"]["token_accuracy"] > 0.05 and result["examples"] == 7
    assert evaluate("run/checkpoints/step-000012", "--data", "held.jsonl")["metrics"] == result["metrics"]
    assert evaluate(llama, "--data", "held.jsonl")["metrics"] == result["baseline"]["metrics"]
    plain = evaluate("run", "--data", "held.jsonl", "--cfg", "train.packing=off")
    assert plain["metrics"] == pytest.approx(result["metrics"], rel=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mamba", "bloom"])
def test_batched_answers_are_those_made_one_at_a_time(evaluate, architecture):
    folder = tiny_model("model", architecture)
    evaluate(folder, "--data", write_rows("held.jsonl", HELD_OUT), "--predictions", "out.jsonl", "--max-new-tokens", 6)
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    for number, (row, found) in enumerate(zip(HELD_OUT, predictions(), strict=True), 1):
        *asked, answer = row["messages"]
        assert (
            found["prediction"].replace("<|im_start|>", "").strip() == stock_answer(model, tokenizer, asked, 6).strip()
        )
        assert (found["reference"], found["row"]) == (answer["content"], f"held.jsonl, line {number}")


def test_an_encoder_decoder_answers_as_stock_transformers_does(evaluate):
    folder, rows = tiny_model("t5", "t5"), [chat("one two three", "42"), chat("fox", "the lazy dog")]
    evaluate(folder, "--data", write_rows("held.jsonl", rows), "--predictions", "out.jsonl", "--max-new-tokens", 5)
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row, found in zip(rows, predictions(), strict=True):
        output = model.generate(**tokenizer(row["messages"][0]["content"], return_tensors="pt"), max_new_tokens=5)
        assert found["prediction"] == tokenizer.decode(output[0], skip_special_tokens=True).strip()
        assert found["reference"] == row["messages"][1]["content"]


def test_a_long_prompt_neither_passes_the_last_position_nor_cuts_other_answers_short(evaluate):
    folder = tiny_model("gpt2", "gpt2", max_position_embeddings=64)
    rows = [chat("a", "b"), chat("z" * 48, "b")]
    evaluate(folder, "--data", write_rows("held.jsonl", rows), "--predictions", "out.jsonl", "--max-new-tokens", 30)
    expected = stock_answer(load(folder), AutoTokenizer.from_pretrained(folder), rows[0]["messages"][:1], 30)
    assert predictions()[0]["prediction"] == expected.strip() and len(predictions()) == 2


@pytest.mark.slow
def test_generated_metrics_pick_the_best_checkpoint_and_stop_the_run(evaluate, llama):
    rows = [chat("one", "[1]"), chat("two", '"yes"')]
    hooks = {
        "train.hooks.evaluation": {"interval": 10, "metrics": ["valid_json", "bleu", "rouge"], "max_new_tokens": 8},
        "train.hooks.checkpoint.best": "exact_match",
        "train.hooks.early_stop": {"metric": "exact_match", "patience": 4},
    }
    path, settings = write_rows("rows.jsonl", rows), {"tuner.type": "full", "train.optimizer.lr": 3e-3}
    result = train(llama, path, hooks, settings, {"train.max_steps": 300}, val=path)
    first = next(row["step"] for row in metrics(key="eval_loss") if row["eval_exact_match"] == 1)
    assert (result.summary["model_step"], result.steps) == (first, first + 40)
    found = evaluate("run", "--metrics", "exact_match,valid_json", "rouge", "--baseline", "--predictions", "out.jsonl")
    assert found["metrics"] == {"loss": pytest.approx(result.metrics["eval_loss"], rel=1e-4)} | dict.fromkeys(
        ("exact_match", "valid_json", "rouge"), 1
    )
    assert found["baseline"]["metrics"]["exact_match"] == 0 and predictions()[0]["baseline"] != "[1]"


@pytest.mark.slow
def test_without_data_a_run_is_measured_on_the_rows_that_it_held_out(cli, evaluate, llama):
    rows = [{"a": f"sum of {at}", "b": f"<new> {at}"} for at in range(12)]
    nodes = {"src_txt": "Q: {a}", "tgt_txt": "b", "system": "Be ${brief}", "plugins.special_tokens.add": ["<new>"]}
    path = write_rows("rows.jsonl", rows)
    result = train(llama, path, FAST, {"preprocessor": nodes, "dataset.val_size": 3, "tuner.type": "qlora"})
    found = evaluate("run", "--baseline")
    assert (found["examples"], found["metrics"]["loss"]) == (3, pytest.approx(result.metrics["eval_loss"], rel=1e-5))
    assert evaluate("run", "--data", path)["examples"] == 12
    assert "better" in cli("eval", "run", "--baseline")[1]
    write_rows(path, rows[::-1])
    assert "no longer gives the examples" in cli("eval", "run")[2]


@pytest.mark.slow
def test_the_baseline_of_a_continued_adapter_is_that_adapter(evaluate, llama, chats):
    base = shutil.copytree(llama, "base")
    train(base, chats, FAST, work_dir="first")
    train("first", chats, FAST)
    data = ("--data", write_rows("held.jsonl", HELD_OUT))
    first = evaluate("first", *data, "--baseline")
    assert evaluate("run", *data, "--baseline")["baseline"]["metrics"] == first["metrics"]
    shutil.move(base, "moved")
    assert evaluate("run", *data, "--baseline", "--base", "moved")["baseline"]["metrics"] == first["metrics"]
    assert (
        evaluate("first", *data, "--baseline", "--base", "moved")["baseline"]["metrics"] == first["baseline"]["metrics"]
    )


def test_opening_a_run_imports_nothing_that_it_names(cli, llama, chats):
    code = "import tunerhub\nopen('imported', 'w').close()\nclass Own(tunerhub.PreprocessorPlugin): pass"
    Path("own.py").write_text(code)
    train(llama, chats, FAST, {"preprocessor.plugins.own.type": "own.py:Own"})
    Path("own.py").write_text(code + "\n")
    Path("imported").unlink()
    command = ("eval", "run", "--data", write_rows("held.jsonl", HELD_OUT))
    status, _, err = cli(*command)
    assert status == 2 and "add --cfg preprocessor.plugins.own.type=" in err
    assert cli("report", "run")[0] == cli("chat", "run", "--prompt", "a", "--max-new-tokens", 1)[0] == 0
    assert not Path("imported").exists()
    assert cli(*command, "--cfg", "preprocessor.plugins.own.type=own.py:Own")[0] == 0 and Path("imported").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to evaluate on"),
        (["--data", "held.jsonl", "--metrics", "blue"], "Did you mean 'bleu'?"),
        (["--data", "text.jsonl", "--metrics", "rouge"], "'rouge' needs prompts to answer"),
        (["--data", "held.jsonl", "--baseline"], "Name that model with --base"),
        (["--data", "held.jsonl", "--predictions", "held.jsonl"], "must be a new file"),
        (["--data", "held.jsonl", "--predictions", "held.jsonl/x"], "must be a new file"),
        (["--data", "lost.jsonl"], "there is no file 'lost.jsonl'"),
    ],
)
def test_mistakes_are_named(cli, llama, arguments, message):
    write_rows("held.jsonl", HELD_OUT)
    write_rows("text.jsonl", [{"text": "one two"}])
    status, out, err = cli("eval", llama, *arguments)
    assert (status, out) == (2, "") and message in err


def test_a_generated_metric_on_plain_text_is_refused_before_training(llama):
    rows = [{"text": "one two"}]
    with pytest.raises(tunerhub.UserError, match="needs prompts to answer"):
        train(llama, rows, {"train.hooks.checkpoint.best": "bleu"}, val=rows)
    assert not Path("run").exists()
