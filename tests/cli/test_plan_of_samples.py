"""`tunerhub plan` for the trainers that sample, against the same sizes as sft, and against transformers' own counts."""

import json
from pathlib import Path

import pytest
import torch
import tracing
from sampled_support import grpo, prompts
from support import load, train, write_rows
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tunerhub.forward import needs

SMALL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "vocab_size": 32000}
SMALL |= {"max_position_embeddings": 65536}
PROMPTS = [{"prompt": row["question"]} for row in prompts(4)]
GPU = ("--gpu-memory", "80GB")


@pytest.fixture
def plan(cli):
    def run(model, job, *arguments, rows=PROMPTS):
        Path("job.json").write_text(json.dumps(job, default=str))
        data = write_rows("rows.jsonl", rows)
        status, out, err = cli("plan", "job.json", "--model", model, "--data", data, "--json", *arguments)
        assert status == 0, err
        found = json.loads(out)
        assert list(found["bytes"]) == ["weights", "gradients", "optimizer", "activations", "total"]
        assert sum(found["bytes"].values()) == 2 * found["bytes"]["total"]
        return found

    return run


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tracing.without_weights(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return tracing.without_weights(tmp_path_factory.mktemp("large"), **SMALL | {"num_hidden_layers": 64})


def distill(teacher, **options):
    return {"trainer": {"type": "distill", "teacher": teacher} | options}


def weights_of(folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()


def test_the_steps_are_those_of_the_run(plan, llama):
    job = grpo(updates_per_batch=2, max_new_tokens=2) | {"train": {"batch_size": 3}}
    assert plan(llama, job, rows=prompts(4))["steps"] == train(llama, prompts(4), job).steps == 4


def test_a_cached_token_is_what_transformers_caches(llama):
    model = load(llama)
    cache = model(torch.tensor([[5]]), use_cache=True).past_key_values
    assert needs.cached_bytes(model, model.dtype) == sum(part.keys.nbytes + part.values.nbytes for part in cache.layers)


@pytest.mark.slow
def test_an_update_is_that_of_sft_on_a_group_of_whole_samples(plan, small):
    messages = [{"role": "user", "content": "the fox " * 100}]
    found = plan(small, grpo(group_size=8, max_new_tokens=700), *GPU, rows=[{"messages": messages}])
    tokenizer = AutoTokenizer.from_pretrained(small)
    prompt = len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    rows = [{"input_ids": [5] * prompt + [9 + n] * 700, "labels": [-100] * prompt + [9 + n] * 700} for n in range(8)]
    assert found["bytes"] == plan(small, {}, *GPU, rows=rows)["bytes"]


@pytest.mark.slow
def test_the_cache_takes_what_is_free_but_one_sequence_must_fit(plan, large):
    """A token's keys and values are 0.5 MB, so 64 samples would take 34 GB."""
    job = grpo(group_size=16, max_new_tokens=1024) | {"train": {"gradient_checkpointing": True}}
    roomy, tight = (plan(large, job, "--gpu-memory", size) for size in ("141GB", "16GB"))
    assert roomy["fits"] and tight["fits"] and roomy["bytes"]["activations"] > 64 * 1024 * 2**19
    found = plan(large, grpo(max_new_tokens=30000), "--gpu-memory", "24GB")
    assert not found["fits"] and found["bytes"]["activations"] > 30000 * 2**19
    assert "trainer.max_new_tokens=16384" in found["advice"]


@pytest.mark.slow
def test_every_rank_holds_the_whole_teacher(plan, small, large, chats):
    zero = {"train": {"hooks": {"deepspeed": {"stage": 3}}}}
    alone = plan(small, zero, *GPU, "--gpus", 4, rows=chats)["bytes"]
    whole, quantised = (
        plan(small, zero | distill(large, teacher_bits=bits), *GPU, "--gpus", 4, rows=chats)["bytes"]
        for bits in (None, 4)
    )
    assert whole["weights"] - alone["weights"] == 2 * weights_of(large) and whole["optimizer"] == alone["optimizer"]
    assert 0.5 < (quantised["weights"] - alone["weights"]) / weights_of(large) < 0.6


@pytest.mark.slow
def test_advice_quantises_a_teacher_that_does_not_fit(plan, small, large, chats):
    found = plan(small, distill(large), "--gpu-memory", "8GB", rows=chats)
    assert not found["fits"] and found["advice"] == ["trainer.teacher_bits=8", "trainer.teacher_bits=4"]


def test_only_a_cpu_holds_the_weights_that_the_run_began_with(plan, llama):
    for device, copies in (((), 1), (GPU, 0)):
        plain, kept = (plan(llama, grpo(beta=beta), *device)["bytes"] for beta in (0, 0.1))
        assert kept["weights"] - plain["weights"] == copies * plain["gradients"]
