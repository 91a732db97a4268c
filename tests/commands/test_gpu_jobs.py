"""Whole jobs with a GPU's defaults: each starts as it does on the CPU, and its result can be used."""

import json
from pathlib import Path

import pytest
import torch
from architectures import CASES
from head_support import labelled
from pair_support import feedback_rows, preference_rows
from sampled_support import grpo, prompts
from support import PLAIN_SGD, SHORT_REPORT, conversations, load, metrics, summary, train, weight_gap, write_rows

import tunerhub
from tunerhub.testing import tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.05}
ON_CPU = {"train.device": "cpu"}
ZERO = "train.hooks.deepspeed"
JOBS = {
    "lora": (conversations, {}),
    "dora": (conversations, {"tuner.dora": True}),
    "4 bits": (conversations, {"tuner": "qlora"}),
    "8 bits": (conversations, {"tuner": {"type": "qlora", "bits": 8}}),
    "full": (conversations, {"tuner": "full"}),
    "new tokens": (conversations, {"preprocessor.plugins.special_tokens.words": ["lazy dog"]}),
    "device map": (conversations, {"model.device_map": "auto"}),
    "dpo": (preference_rows, {}),
    "dpo in full": (preference_rows, {"tuner": "full"}),
    "orpo": (preference_rows, {"trainer": "orpo"}),
    "kto": (feedback_rows, {}),
    "reward": (preference_rows, {"trainer": "reward"}),
    "classify": (labelled, {}),
}
SETTINGS = {
    **{
        name: {"train.optimizer": {"type": name, "lr": 1e-3}, "tuner": "full"}
        for name in ("adafactor", "adamw_bf16", "adamw_8bit", "paged_adamw_8bit")
    },
    **{f"zero-{stage}": {ZERO: {"stage": stage}, "tuner": "full"} for stage in (1, 2, 3)},
    "zero-2, offload": {ZERO: {"stage": 2, "offload_optimizer": True}, "tuner": "full"},
    "zero-3, offload": {ZERO: {"stage": 3, "offload_optimizer": True, "offload_param": True}},
    "zero-3, fp16": {ZERO: {"stage": 3}, "model.dtype": "fp16"},
    "zero-3, qlora": {ZERO: {"stage": 3}, "tuner": "qlora"},
    "compiled": {"train.compile": True},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), **SHAPE)


def needs_for(nodes):
    for word, library in (("deepspeed", "deepspeed"), ("qlora", "bitsandbytes"), ("8bit", "bitsandbytes")):
        if word in str(nodes):
            pytest.importorskip(library)


@pytest.mark.parametrize("case", CASES)
def test_an_architecture_keeps_its_path_and_has_the_gradient_that_it_has_on_the_cpu(chats, case):
    model_type, config, path = CASES[case]
    model, cfg = tiny_model("model", model_type, **config), {"tuner": "full", "train.max_steps": 1}
    train(model, chats, PLAIN_SGD, cfg)
    train(model, chats, PLAIN_SGD, cfg, ON_CPU, work_dir="cpu")
    assert summary()["path"] == path
    assert metrics()[0]["grad_norm"] == pytest.approx(metrics("cpu")[0]["grad_norm"], rel=0.1)


@pytest.mark.parametrize("job", JOBS)
def test_a_result_is_evaluated_used_and_exported(llama, cli, job):
    make_rows, nodes = JOBS[job]
    needs_for(nodes)
    rows = write_rows("rows.jsonl", make_rows(12))
    train(llama, rows, SHORT_REPORT, nodes, {"train.batch_size": 4}, val=rows)
    for command in (
        ["eval", "run", "--data", rows],
        ["predict", "run", "--data", rows, "--to", "answers.jsonl", "--max-new-tokens", 4],
        ["export", "run", "--to", "as-trained"],
        ["export", "run", "--to", "merged", "--merge"],
    ):
        status, _, said = cli(*command)
        assert status == 0, said
    answers = Path("answers.jsonl").read_text("utf-8").splitlines()
    assert ["prediction" in json.loads(line) for line in answers] == [True] * 12


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_learns_and_resumes_to_the_same_weights(llama, chats, name):
    needs_for(SETTINGS[name])
    cfg = PLAIN_SGD | {"train.optimizer": {"type": "adamw", "lr": 1e-3}} | SETTINGS[name]
    whole = train(llama, chats[:4], cfg, {"train.max_steps": 4}, work_dir="whole")
    assert metrics("whole")[-1]["loss"] < metrics("whole")[0]["loss"]
    train(llama, chats[:4], cfg, {"train.max_steps": 2})
    resumed = train(llama, chats[:4], cfg, {"train.max_steps": 4}, resume=True)
    assert weight_gap(load(resumed.model_dir), load(whole.model_dir)) < 1e-4


@pytest.mark.parametrize("nodes", [{}, {"tuner": "qlora"}, {ZERO: {"stage": 3}}], ids=["lora", "qlora", "zero-3"])
def test_a_model_trained_on_its_samples_answers(llama, nodes):
    needs_for(nodes)
    result = train(llama, prompts(8), SHORT_REPORT, grpo(beta=0.1), nodes, {"train.batch_size": 4})
    assert any(row["grad_norm"] for row in metrics())
    assert "prediction" in next(iter(tunerhub.predict(result.model_dir, prompts(1), max_new_tokens=4)))
