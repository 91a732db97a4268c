"""Trainers on each device. A GPU draws other samples than a CPU, so the textbook is given the run's own."""

import pytest
import torch
from head_support import labelled, opened, stock_logits, stock_targets, with_head
from sampled_support import (
    Recording,
    all_log_probs,
    grpo,
    log_probs,
    prompts,
    stock,
    talkative_model,
    textbook_divergence,
    textbook_grpo_loss,
)
from support import PLAIN_SGD, metrics, train

import tunerhub
from tunerhub.testing import tiny_model

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
CASES = [
    ("cpu", "fp32", 1e-4),
    pytest.param("cuda", "fp32", 5e-3, marks=ON_GPU),  # Some containers turn TF32 on.
    pytest.param("cuda", "auto", 0.1, marks=ON_GPU),
]
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.05}


def first_step(student, nodes, device, dtype):
    tunerhub.register("hooks", "recording")(Recording)
    on_device = {"train.device": device, "model.dtype": dtype, "tuner": "full", "train.hooks.recording": {}}
    rows = prompts(8) if "rewards" in nodes["trainer"] else [{"prompt": row["question"]} for row in prompts(8)]
    train(student, rows, PLAIN_SGD, nodes, on_device)
    return Recording.steps[0], metrics()[0]["grad_norm"]


def norm_of_gradient(model, loss):
    loss.backward()
    return torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()


@pytest.mark.parametrize(("device", "dtype", "tolerance"), CASES)
def test_grpos_gradient_is_the_textbooks(device, dtype, tolerance):
    folder, nodes = talkative_model("model", **SHAPE), grpo(beta=0.1, temperature=0.8)
    lines, norm = first_step(folder, nodes, device, dtype)
    model = stock(folder)
    now = [log_probs(model, line["prompt_ids"], line["completion_ids"], 0.8) for line in lines]
    old = [values.detach() for values in now]
    loss = textbook_grpo_loss(now, old, old, [line["advantage"] for line in lines], nodes["trainer"])
    assert norm == pytest.approx(norm_of_gradient(model, loss), rel=tolerance)


@pytest.mark.parametrize(("device", "dtype", "tolerance"), CASES)
def test_distills_gradient_is_the_textbooks(device, dtype, tolerance):
    folder, teacher = talkative_model("model", **SHAPE), tiny_model("teacher", seed=1, **SHAPE)
    nodes = {"trainer": {"type": "distill", "teacher": str(teacher), "max_new_tokens": 8}}
    lines, norm = first_step(folder, nodes, device, dtype)
    model = stock(folder)
    ours, theirs = (
        torch.cat([all_log_probs(either, line["prompt_ids"], line["completion_ids"]) for line in lines])
        for either in (model, stock(teacher))
    )
    loss = textbook_divergence(ours, theirs.detach(), "forward") / len(ours)
    assert norm == pytest.approx(norm_of_gradient(model, loss), rel=tolerance)


@pytest.mark.parametrize(("device", "dtype", "tolerance"), CASES)
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_classifiers_gradient_is_the_textbooks(kind, device, dtype, tolerance):
    folder, rows = with_head("model", kind), labelled(4, form="pair")
    train(folder, rows, PLAIN_SGD, {"train.device": device, "model.dtype": dtype, "tuner": "full"})
    model, tokenizer = opened(folder)
    loss = torch.nn.functional.cross_entropy(stock_logits(model.cpu(), tokenizer, rows), stock_targets(rows, "single"))
    assert metrics()[0]["grad_norm"] == pytest.approx(norm_of_gradient(model, loss), rel=tolerance)
