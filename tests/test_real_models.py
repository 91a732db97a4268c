"""Small real models, downloaded by name."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from gguf_support import LlamaCpp
from support import chat, load, metrics, prepared, summary, train, trained_runs
from transformers import AutoTokenizer, pipeline

import tunerhub
from tunerhub import quickstart
from tunerhub.build.saved_model import SavedModel

pytestmark = pytest.mark.slow

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def quickstart_run(tmp_path_factory):
    """The run's folder, and what the command said."""
    folder = tmp_path_factory.mktemp("quickstart")
    command = [Path(sys.executable).with_name("tunerhub"), "train", "--cfg", "train.lr_scheduler.type=cosine"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    [run] = (folder / "runs").iterdir()
    return run, done


@pytest.mark.xdist_group("quickstart")
def test_the_quickstart_runs_as_typed_in_an_empty_folder(quickstart_run):
    run, done = quickstart_run
    assert "this is the quickstart" in done.stderr and "warning" not in done.stderr.lower()
    rows, peak = metrics(run), tunerhub.load_config(run / "config.yaml").train.optimizer.lr
    warmup = math.ceil(0.03 * len(rows))
    cosine = [peak * (1 + math.cos(math.pi * k / (len(rows) - warmup))) / 2 for k in range(len(rows) - warmup)]
    assert [row["lr"] for row in rows[warmup:]] == pytest.approx(cosine)
    assert rows[-1]["loss"] < rows[0]["loss"] / 2
    before, after = (line.split(": ", 1)[1] for line in done.stdout.splitlines()[-2:])
    assert "{" not in before and json.loads(after).keys() == {"item", "quantity", "city", "day"}
    assert not any(word in quickstart.DATA.read_text() for word in ("umbrella", "Porto"))


def test_held_out_loss_falls_on_real_instructions_in_four_bits(public_data):
    data = {"name": str(public_data / "bench" / "instruct.jsonl"), "limit": 80}
    cfg = {"tuner": "qlora", "dataset.val_size": 16, "train.packing": "on", "train.hooks.evaluation.at_start": True}
    train(INSTRUCT, [data], cfg)
    before, after = (row["eval_loss"] for row in metrics(key="eval_loss"))
    assert after < 0.95 * before
    assert summary()["computed_tokens"] < 0.65 * summary()["tokens"]


@pytest.mark.xdist_group("quickstart")
def test_from_training_to_a_stock_pipeline_the_answer_stays_that_of_chat(cli, quickstart_run):
    run, question = quickstart_run[0], "Send two red chairs to Oslo on Monday."
    found = json.loads(cli("eval", run, "--baseline", "--metrics", "valid_json", "--max-new-tokens", 40, "--json")[1])
    assert (found["baseline"]["metrics"]["valid_json"], found["metrics"]["valid_json"]) == (0, 1)
    assert found["metrics"]["loss"] < found["baseline"]["metrics"]["loss"] / 2
    assert cli("export", run, "--to", "out", "--merge")[0] == 0
    [reply] = pipeline("text-generation", "out")(chat(question)["messages"], do_sample=False, max_new_tokens=64)
    answer = reply["generated_text"][-1]["content"]
    assert cli("chat", run, "--prompt", question)[1] == answer + "\n" and json.loads(answer)["city"] == "Oslo"


@pytest.mark.xdist_group("quickstart")
def test_as_gguf_the_quickstart_has_the_prompt_and_answer_of_chat_and_stops(cli, quickstart_run, request):
    run, messages = quickstart_run[0], chat(quickstart.PROMPT)["messages"]
    assert cli("export", run, "--to", "out", "--format", "gguf")[0] == 0
    answer = cli("chat", run, "--prompt", quickstart.PROMPT)[1].removesuffix("\n")
    ids = SavedModel(run).prompter().prompt_ids(messages)
    assert json.loads(answer)["city"] == "Porto"
    with LlamaCpp().on("out") as server:
        assert server.prompt_ids(messages) == ids
        reply = server.chat(messages, max_tokens=64)
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (answer, "stop")
    ollama = request.getfixturevalue("ollama")
    ollama.create("out")
    reply = ollama.generate(quickstart.PROMPT)
    assert reply["context"][: reply["prompt_eval_count"]] == ids
    assert (reply["response"], reply["done_reason"]) == (answer, "stop")


@pytest.mark.parametrize(("model", "rows"), [(BASE, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]), (INSTRUCT, [])])
def test_chatml_rows_train_only_where_the_model_never_learnt_them(model, rows):
    trainer = tunerhub.build_trainer(
        {"preprocessor.chat_template": "chatml"}, model=model, train_dataset=[chat("Q", "A")]
    )
    trained = trainer.model.peft_config["default"].trainable_token_indices or {}
    assert trainer.tokenizer.convert_ids_to_tokens(trained.get("model.embed_tokens", [])) == rows


def test_on_gpt2_the_answers_token_is_trained_where_it_merges_with_the_prompt():
    cfg = {"preprocessor": {"type": "text", "src_txt": "p", "tgt_txt": "a"}}
    data = prepared("distilbert/distilgpt2", [{"p": "Answer: ", "a": "yes"}], cfg)
    assert trained_runs(data.train[0], data.preprocessor.tokenizer) == [" yes<|endoftext|>"]


def test_a_base_tuned_in_chatml_for_even_one_step_ends_its_answers_in_stock_peft(public_data):
    rows = str(public_data / "real" / "dolly_sample.jsonl")
    cfg = {"preprocessor.chat_template": "chatml", "dataset.limit": 12, "train.max_steps": 1, "train.batch_size": 4}
    saved = train(BASE, rows, cfg).model_dir
    model, tokenizer = load(saved), AutoTokenizer.from_pretrained(saved)
    for question in ("What is the capital of France?", "Name a fruit.", "Who wrote Hamlet?"):
        prompt = tokenizer.apply_chat_template(
            chat(question)["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**prompt, max_new_tokens=200, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert 2 < len(answer) < 200 and tokenizer.decode(answer).endswith("<|im_end|><|endoftext|>")
