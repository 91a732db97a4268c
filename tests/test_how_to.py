"""Every command of docs/how-to/ is run on the files that its page shows, and does what the page says."""

import csv
import itertools
import json
import math
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest
from head_support import encoder
from image_support import row_of, stock_processor, tiny_seeing_model
from image_support import stock_answer as answer_about_images
from launching import TUNERHUB, completed
from pages import DOCS, ROOT, blocks, commands, write_files
from safetensors.torch import load_file
from support import chat, load, metrics, stock_answer, summary, weight_gap
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from tunerhub.cli.arguments import parse
from tunerhub.testing import tiny_model, tiny_tokenizer

# A folder wins over a hub id, so a tiny model under the id's name lets the commands run as they are written.
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = "Qwen/Qwen2.5-7B-Instruct"
QWEN_SHAPE = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
NO_REPORT = ("--cfg", "train.hooks.report=null")
SHORT_ANSWERS = ("--max-new-tokens", 8)


class Reader:
    """Follows a page from top to bottom."""

    def __init__(self, name, cli):
        self.path = DOCS / "how-to" / name
        self.commands = [command for script in blocks(self.path, "sh") for command in commands(script)]
        self.cli = cli
        write_files(self.path)

    def take(self, start):
        """The words of the next command, which must start so."""
        command = self.commands.pop(0)
        assert shlex.join(command).startswith(start)
        return command

    def run(self, subcommand, *more):
        status, out, err = self.cli(*self.take(f"tunerhub {subcommand}")[1:], *more)
        assert status == 0, err
        return out

    def plan_at_full_size(self):
        """`plan` reads no weights, so it gets the shape of the model that the page names."""
        config = Path(QWEN, "config.json")
        tiny = config.read_text()
        config.write_text(json.dumps(QWEN_SHAPE))
        out = self.run("plan")
        config.write_text(tiny)
        return out

    def quotes(self, text):
        assert text in self.path.read_text()
        return text


@pytest.fixture
def page(request, cli):
    """A test is named after its page, and must leave none of its commands out."""
    reader = Reader(request.node.originalname.removeprefix("test_").replace("_", "-") + ".md", cli)
    yield reader
    assert reader.commands == []


def marked(preview):
    """The texts that have loss."""
    return re.findall("⟦(.*?)⟧", preview.partition("\n")[2], re.DOTALL)


def losses(work_dir):
    return [row["loss"] for row in metrics(work_dir)]


def test_every_page_has_a_test_and_is_in_the_readme():
    for path in (DOCS / "how-to").iterdir():
        assert f"test_{path.stem.replace('-', '_')}" in globals()
        assert f"(docs/how-to/{path.name})" in (ROOT / "README.md").read_text()


@pytest.mark.slow
def test_make_a_base_model_chat(page):
    base = tiny_tokenizer(special=(), eos_token="<|endoftext|>", chat_template=None)
    tiny_model("HuggingFaceTB/SmolLM2-135M", tokenizer=base)
    [shown] = blocks(page.path, "text")
    assert shown in page.run("preview")

    page.run("train", *NO_REPORT)
    assert re.search(r"^loss .* better", page.run("eval"), re.MULTILINE)

    answer = page.run("chat", *SHORT_ANSWERS)
    page.run("export")
    tokenizer = AutoTokenizer.from_pretrained("chat-model")
    question = [{"role": "user", "content": page.quotes("What is the capital of Chile?")}]
    assert answer.strip() == stock_answer(load("chat-model"), tokenizer, question, 8).strip()
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in GenerationConfig.from_pretrained("chat-model").eos_token_id
    assert "from_pretrained" in Path("chat-model/README.md").read_text()


@pytest.mark.slow
def test_learn_from_a_reward(page):
    tiny_model(INSTRUCT)
    runpy.run_path(page.take("python")[1])
    assert "rewards: exact_match 1" in page.run("preview")
    page.run("train", *NO_REPORT, "train.max_steps=2", "trainer.max_new_tokens=4")
    assert [row["step"] for row in metrics("runs/sums", "eval_exact_match")] == [0, 2]
    assert len(Path("runs/sums/rollouts.jsonl").read_text().splitlines()) == 32
    assert re.search(r"^reward +\d\.\d+ +\d\.\d+", page.run("eval"), re.MULTILINE)


@pytest.mark.slow
def test_distil_a_larger_model(page):
    tiny_model(INSTRUCT)
    teacher = tiny_model(page.quotes("HuggingFaceTB/SmolLM2-360M-Instruct"), seed=1)
    assert "Why is the sky blue?" in page.run("preview", "--rows", 4)
    page.run("train", *NO_REPORT, "trainer.max_new_tokens=8")
    assert metrics("runs/distill")[0]["completion_length"] <= 8
    assert re.search(r"^loss +\d\.\d+ +\d\.\d+", page.run("eval"), re.MULTILINE)
    shutil.rmtree(teacher)
    assert page.run("chat", *SHORT_ANSWERS).strip()


@pytest.mark.slow
def test_classify_texts(page):
    encoder(page.quotes("sentence-transformers/all-MiniLM-L6-v2"))
    assert page.quotes("differ only in case or spacing") in " ".join(page.run("preview").split())
    Path("tickets.csv").write_text(Path("tickets.csv").read_text().replace("Billing", "billing"))
    page.run("train")
    assert "Confusion matrix" in Path("runs/tickets/report.html").read_text()
    assert re.search(r"^accuracy .*^label +precision +recall +f1", page.run("eval"), re.MULTILINE | re.DOTALL)
    page.run("predict")
    rows = list(csv.DictReader(Path("predictions.csv").read_text("utf-8-sig").splitlines()))
    names = {}
    exec(blocks("classifiers.md", "python")[0].replace("my-classifier", "runs/tickets/model"), names)
    assert [row["prediction"] for row in rows] == [names["score"](row["text"])[0]["label"] for row in rows]
    assert json.loads(rows[0]["scores"]).keys() == {"billing", "delivery"}


@pytest.mark.slow
def test_train_a_reward_model(page):
    tiny_model(INSTRUCT)
    page.run("train", *NO_REPORT)
    assert page.quotes("reward_accuracy") in page.run("eval")
    page.run("predict")
    row = json.loads(Path("scored.jsonl").read_text().splitlines()[0])
    names = {}
    exec(blocks("classifiers.md", "python")[1].replace("runs/mine", "runs/judge"), names)
    text = names["score"].tokenizer.apply_chat_template(
        chat(row["prompt"], row["completion"])["messages"], tokenize=False
    )
    assert names["score"](text, add_special_tokens=False)[0]["score"] == pytest.approx(row["prediction"], abs=1e-5)
    page.run("train", *NO_REPORT, "trainer.max_new_tokens=4")
    assert metrics("runs/policy")[0]["model"] == metrics("runs/policy")[0]["reward"] != 0


@pytest.mark.slow
def test_learn_from_thumbs_up_and_down(page):
    tiny_model(INSTRUCT)
    preview = " ".join(page.run("preview").split())
    assert page.quotes("4 good answers and 2 bad ones") in preview and page.quotes("undesirable_weight=2") in preview
    page.run("train", *NO_REPORT)
    assert summary("runs/kto")["audit"]["val_examples"] == 2 and "desirable_reward" in page.run("eval")
    assert page.run("chat", *SHORT_ANSWERS).strip()


@pytest.mark.slow
def test_teach_tool_calls(page, capsys):
    tiny_model(INSTRUCT, max_position_embeddings=1024)
    preview = page.run("preview")
    call, *answers = marked(preview)
    assert "<tool_call>" in call and '{"name": "weather", "arguments": {"city": "Oslo"}}' in call
    assert answers == ["No, it is sunny.<|im_end|>", "Good morning.<|im_end|>"]
    assert all(page.quotes(tag) in preview for tag in ("<tools>", "<tool_response>"))

    page.run("train", *NO_REPORT)
    assert summary("runs/tools")["computed_tokens"] < summary("runs/tools")["tokens"]

    assert "exact_match" in page.run("eval", *SHORT_ANSWERS)
    row = json.loads(Path("answers.jsonl").read_text())
    assert row["reference"] == call.replace("Oslo", "Lima").removesuffix("<|im_end|>")
    assert {"prediction", "baseline"} <= row.keys()

    page.run("export")
    [code] = blocks(page.path, "python")
    names = {}
    exec(code, names)
    assert names["prompt"] == row["prompt"]
    assert capsys.readouterr().out.strip()


@pytest.mark.slow
def test_predictions_for_a_spreadsheet(page):
    tiny_model(INSTRUCT)
    page.run("train", *NO_REPORT)
    page.run("predict", *SHORT_ANSWERS)
    [trial] = map(json.loads, Path("trial.jsonl").read_text().splitlines())

    page.run("predict", *SHORT_ANSWERS)
    header, *rows = openpyxl.load_workbook("routed.xlsx").active.values
    assert header == ("ticket", "subject", "body", "prediction", "truncated", "error")
    assert [row[0] for row in rows] == ["0041", "0042", "0043"] and rows[2][1] == page.quotes("=SUM(A1:A9) fails")
    question = [{"role": "user", "content": f"Which team handles this? {rows[0][1]}: {rows[0][2]}"}]
    model, tokenizer = load("runs/tickets/model"), AutoTokenizer.from_pretrained("runs/tickets/model")
    assert trial["prediction"] == stock_answer(model, tokenizer, question, 8)

    [code] = blocks(page.path, "python")
    names = {}
    exec(code, names)
    assert list(names["routed"]["ticket"]) == ["0041", "0042", "0043"] and "prediction" in names["routed"]


@pytest.mark.slow
def test_fit_a_small_gpu(page):
    tiny_model(QWEN, "qwen2")
    plan = page.plan_at_full_size()
    assert plan.startswith(page.quotes("does not fit"))
    assert float(re.search(r"weights +([\d.]+) GB", plan)[1]) > 12
    assert page.quotes("--cfg tuner.type=qlora") in plan
    assert page.plan_at_full_size().startswith("fits")

    two_steps = ("--cfg", "train.max_steps=2")  # The second loss shows the first update.
    page.run("train", *NO_REPORT, *two_steps)
    assert summary("runs/small")["peak_memory_bytes"] > 0
    page.run("train", *NO_REPORT, *two_steps)
    assert losses("runs/smaller") == pytest.approx(losses("runs/small"), rel=1e-5)

    page.run("export")
    assert not hasattr(load("small-model").config, "quantization_config")


@pytest.mark.slow
def test_compare_settings(page):
    tiny_model(INSTRUCT)
    for _ in range(3):
        page.run("train", *NO_REPORT)
    header, *table, _ = (line.split() for line in page.run("report").splitlines())
    assert header == ["run", "eval_loss", "train.optimizer.lr"]
    final = {name: summary(f"runs/{name}")["metrics"]["eval_loss"] for name in ("low", "middle", "high")}
    assert [row[0] for row in table] == sorted(final, key=final.get)
    assert "<svg" in Path("comparison.html").read_text()

    first = metrics("runs/high")
    page.run("train")
    assert metrics("runs/high")[:1] == first
    assert [row["step"] for row in metrics("runs/high", "eval_loss")] == [0, 1, 2, 3]

    winner = load("runs/high/model")
    page.run("train", *NO_REPORT)
    assert losses("runs/dpo") == pytest.approx([math.log(2)])  # DPO's loss while the model is its own reference.
    assert 0 < weight_gap(load("runs/dpo/model"), winner) < 2e-5
    assert weight_gap(load("runs/high/model"), winner) == 0


@pytest.mark.slow
def test_run_on_a_cluster(page, python, cli):
    tiny_model(QWEN, "qwen2")
    assert cli("train", "job.yaml", "--work-dir", "alone", *NO_REPORT)[0] == 0

    status, _, err = completed([python, *TUNERHUB, *page.take("tunerhub train")[1:], *NO_REPORT])
    assert status == 0, err
    assert (summary("runs/trial")["world_size"], summary("runs/trial")["engine"]) == (2, "DDP")
    assert losses("runs/trial") == pytest.approx(losses("alone"), rel=1e-5)

    assert re.match("fits: .* each of 16 GPUs", page.plan_at_full_size())

    # tests/distributed/ trains on two nodes, by these launch flags and by the batch script.
    meeting = ["--nnodes=2", "--nproc-per-node=8", "--master-addr=node0", "--master-port=29500", "--max-restarts=3"]
    first, second = (parse(page.take("tunerhub train")[1:]) for _ in range(2))
    for rank, node in enumerate((first, second)):
        assert (node.handler, set(node.launch)) == ("launch:launch", {*meeting, f"--node-rank={rank}"})
    assert first.for_ranks == second.for_ranks

    status, _, err = completed([python, *TUNERHUB, *first.for_ranks, *NO_REPORT])
    assert status == 0, err
    assert summary("runs/big")["engine"] == "ZeRO-3"
    assert losses("runs/big") == pytest.approx(losses("alone"), rel=1e-5)
    assert load("runs/big/model").peft_config

    job = parse(command_for_srun(*page.take("sbatch")[1:]))
    assert job.for_ranks == first.for_ranks
    assert {"--nnodes=2", "--nproc-per-node=8", "--rdzv-endpoint=127.0.0.1:29500"} <= set(job.launch)


def command_for_srun(script, *arguments):
    """What a batch script has each node run."""
    for name, text in {"scontrol": "echo 127.0.0.1", "srun": 'echo "$@"'}.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    slurm = {"SLURM_NNODES": 2, "SLURM_GPUS_ON_NODE": 8, "SLURM_JOB_ID": 1, "PORT": ""}
    out = completed(["bash", ROOT / script, *arguments], PATH=f"{Path.cwd()}:{os.environ['PATH']}", **slurm)[1]
    return out.split()[1:]


@pytest.mark.slow
def test_publish_a_model_plugin(page, python, monkeypatch):
    site = Path("site").absolute()
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]
    for start, more in {"pip wheel": offline, "pip install": [*offline, "--target", site], "pytest": []}.items():
        status, out, err = completed([python, "-m", *page.take(start), *more], PYTHONPATH=site)
        assert status == 0, out + err
    assert "1 passed" in out

    monkeypatch.syspath_prepend(site)
    assert re.search(r"\bacme +tunerhub-acme", page.run("list"))

    runpy.run_path("tests/test_acme.py")["tiny_acme"]("acme/acme-1b")
    page.run("train", *NO_REPORT)
    assert summary("runs/acme")["versions"]["tunerhub-acme"] == "0.1.0"
    adapted = {name.split(".")[-3] for name in load_file("runs/acme/model/adapter_model.safetensors")}
    assert adapted == {"q_proj", "v_proj"}

    page.run("export")
    assert type(load("acme-tuned")).__name__ == "LlamaForCausalLM"
    tokenizer = AutoTokenizer.from_pretrained("acme-tuned")
    question = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    assert prompt == "[user]\nHi<|im_end|>[assistant]\n"


@pytest.mark.slow
def test_find_out_why_a_result_is_bad(page):
    tiny_model(INSTRUCT)
    preview = page.run("preview")
    assert marked(preview) == ["billing<|im_end|>", "bug<|im_end|>", "bug<|im_end|>"]
    assert re.search(page.quotes("duplicate of an earlier training example") + ".*tickets.jsonl, line 3", preview)

    assert re.search(r"^train.max_epochs +2 +job.yaml", page.run("config"), re.MULTILINE)

    page.run("train", "--cfg", "train.hooks.report.max_new_tokens=4")
    assert summary("runs/tickets")["steps"] == 2
    report = Path("runs/tickets/report.html").read_text()
    assert "<svg" in report and "Where is my invoice?" in report

    page.run("eval")
    row = json.loads(Path("answers.jsonl").read_text())
    assert row["prompt"] == "<|im_start|>user\nWhere is my invoice?<|im_end|>\n<|im_start|>assistant\n"
    assert row["reference"] == "billing" and {"prediction", "baseline"} <= row.keys()

    # A model with random weights needs a higher rate than one that was pre-trained.
    page.run("train", *NO_REPORT, "--cfg", "train.optimizer.lr=1e-2")
    assert page.run("chat", *SHORT_ANSWERS) == "billing\n"

    page.run("train", *NO_REPORT)
    assert summary("runs/tickets")["path"].startswith("packed")
    assert summary("runs/padded")["path"].startswith("plain")
    assert losses("runs/padded") == pytest.approx(losses("runs/tickets"), rel=1e-5)


TICKET = [{"role": "user", "content": "Where is my invoice?"}]
TICKET_PROMPT = "<|im_start|>system\nName the team for this ticket.<|im_end|>\n<|im_start|>user\nWhere is my invoice?"


@pytest.mark.slow
def test_run_a_result_in_ollama(page, ollama):
    tiny_model(INSTRUCT)
    page.run("train", *NO_REPORT, "--cfg", "train.optimizer.lr=1e-2")
    page.run("export")
    ollama.command(*page.take("ollama create")[1:])
    answer = ollama.command(*page.take("ollama run")[1:])
    assert answer.strip() == page.run("chat").strip() == "billing"
    shown = ollama.ask("/api/chat", model="tickets", messages=TICKET, _debug_render_only=True)
    assert shown["_debug_info"]["rendered_template"].startswith(TICKET_PROMPT)


@pytest.mark.slow
def test_serve_a_result_in_vllm(page):
    """vLLM has no build for CPUs, so stock transformers opens what its flags name."""
    tiny_model(INSTRUCT)
    page.run("train", *NO_REPORT, "--cfg", "train.optimizer.lr=1e-2")
    page.run("export")
    folder = page.take("vllm serve")[2]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template(TICKET, tokenize=False).startswith(TICKET_PROMPT)
    assert stock_answer(load(folder), tokenizer, TICKET, 16) == "billing"

    page.run("export")
    words = page.take(f"vllm serve {INSTRUCT}")
    flags = dict(itertools.pairwise(words))
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    assert not tokenizer.apply_chat_template(TICKET, tokenize=False).startswith(TICKET_PROMPT)
    tokenizer.chat_template = Path(flags["--chat-template"]).read_text()
    adapted = load(flags["--lora-modules"].partition("=")[2])
    assert stock_answer(adapted, tokenizer, TICKET, 16) == "billing"
    assert adapted.peft_config["default"].r <= int(flags["--max-lora-rank"])


@pytest.mark.slow
def test_teach_a_model_to_read_pictures(page):
    tiny_seeing_model("HuggingFaceTB/SmolVLM-256M-Instruct", "smolvlm")
    runpy.run_path(page.take("python")[1])
    assert "image 1: 256 × 256 pixels" in page.run("preview")
    page.run("train", "--cfg", "train.hooks.report.max_new_tokens=4")
    assert Path(page.quotes("runs/shapes/report.html")).read_text().count("<img") == 2
    assert "exact_match" in page.run("eval", *SHORT_ANSWERS)
    answer = page.run("chat", *SHORT_ANSWERS)
    page.run("export")
    merged = AutoModelForImageTextToText.from_pretrained("shapes-model")
    asked = row_of("<image>Describe it.", images=["shapes/red-square.png"])
    assert answer.strip() == answer_about_images(merged, stock_processor("shapes-model"), asked, 8).strip()
    assert "AutoProcessor" in Path(page.quotes("shapes-model/README.md")).read_text()
