"""Whole runs against the textbook loop."""

import math
from collections import Counter

import pytest
import torch
from support import (
    PLAIN_SGD,
    chat,
    load,
    metrics,
    summary,
    textbook,
    textbook_example,
    textbook_loss,
    train,
    weight_gap,
)
from transformers import AutoTokenizer

import tunerhub
from tunerhub.forward import head
from tunerhub.testing import tiny_model


@pytest.fixture(scope="module")
def reference(llama, chats):
    return {tuner: textbook(llama, chats, epochs=2, lora=tuner == "lora") for tuner in ("full", "lora")}


@pytest.mark.parametrize("tuner", ["full", "lora"])
@pytest.mark.parametrize("packing", ["on", "off"])
@pytest.mark.parametrize(
    ("tokens", "recompute"), [(1, False), (120, False), (120, True), ("auto", False), (9999, True)]
)
def test_a_run_equals_the_textbook_loop(llama, chats, reference, tuner, packing, tokens, recompute):
    layout = {"train.packing": packing, "train.micro_batch_tokens": tokens, "train.gradient_checkpointing": recompute}
    result = train(llama, chats, PLAIN_SGD, layout, {"tuner.type": tuner, "train.max_epochs": 2})
    expected, history = reference[tuner]
    assert weight_gap(load(result.model_dir), expected) < 1e-5
    assert [row["loss"] for row in metrics()] == pytest.approx([loss for loss, _ in history], abs=1e-5)
    assert [row["grad_norm"] for row in metrics()] == pytest.approx([norm for _, norm in history], rel=1e-4)


def test_the_textbook_loop_moves_the_weights_far_more_than_the_tolerance(llama, reference):
    assert weight_gap(load(llama), reference["full"][0]) > 1e-2
    assert all(one.abs().max() > 1e-3 for name, one in reference["lora"][0].named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_head_in_many_chunks_gives_the_same_update(llama, chats, reference, monkeypatch, tuner):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 2000)
    result = train(llama, chats, PLAIN_SGD, {"tuner.type": tuner, "train.max_epochs": 2})
    assert weight_gap(load(result.model_dir), reference[tuner][0]) < 1e-5


@pytest.mark.parametrize("tokens", [1, 1000])
def test_rows_with_few_and_many_targets_weigh_by_token(llama, tokens):
    rows = [chat("Hello", "y"), chat("Hello there", "qzj" * 7)]
    result = train(llama, rows, PLAIN_SGD, {"tuner.type": "full", "train.micro_batch_tokens": tokens})
    assert weight_gap(load(result.model_dir), textbook(llama, rows)[0]) < 1e-5


def test_equal_rows_and_rows_that_contain_others_each_count(llama):
    rows = [chat("one", "two"), chat("one", "two", "three", "the dog"), chat("one", "two"), chat("one", "two fox")]
    result = train(llama, rows, PLAIN_SGD, {"tuner.type": "full", "train.packing": "on"})
    assert weight_gap(load(result.model_dir), textbook(llama, rows)[0]) < 1e-5


def test_clipped_adamw_equals_torch(llama, chats):
    cfg = {"train.optimizer": {"type": "adamw", "lr": 1e-3, "weight_decay": 0.1, "eps": 1e-4}}
    result = train(llama, chats, PLAIN_SGD, cfg, {"train.max_grad_norm": 0.5, "tuner.type": "full"})
    expected, history = textbook(
        llama, chats, clip=0.5, optimizer=lambda weights: torch.optim.AdamW(weights, 1e-3, weight_decay=0.1, eps=1e-4)
    )
    assert min(norm for _, norm in history) > 0.5
    assert weight_gap(load(result.model_dir), expected) < 1e-5


def test_nine_rows_in_batches_of_four_for_three_epochs(llama, chats):
    updates = []

    @tunerhub.register("trainers", "spy")
    class Spy(tunerhub.Trainer):
        def loss(self, scores):
            updates.append([tuple(example.input_ids) for example in scores.examples])
            return -scores.log_probs.sum()

    train(llama, chats, {"trainer.type": "spy", "train.batch_size": 4, "train.max_epochs": 3})
    assert [len(update) for update in updates] == [4, 4, 1] * 3
    assert list(Counter(row for update in updates for row in update).values()) == [3] * 9
    assert set(updates[0]) != set(updates[3])
    assert [row["epoch"] for row in metrics()] == pytest.approx([step / 3 for step in range(1, 10)])


@pytest.mark.parametrize("packing", ["on", "off"])
def test_evaluation_equals_the_textbook_loss(llama, chats, packing):
    cfg = {"train.packing": packing, "train.micro_batch_tokens": 150}
    result = train(llama, chats[:4], cfg, {"train.hooks.evaluation.metrics": ["perplexity"]}, val=chats[4:])
    examples = [textbook_example(AutoTokenizer.from_pretrained(llama), row) for row in chats[4:]]
    expected = textbook_loss(load(result.model_dir), examples).item()
    assert result.metrics["eval_loss"] == pytest.approx(expected, abs=1e-5)
    assert result.metrics["eval_perplexity"] == pytest.approx(math.exp(expected), rel=1e-5)


def test_a_custom_loss_gets_each_examples_log_probs(llama, chats):
    @tunerhub.register("trainers", "per_example")
    class PerExample(tunerhub.Trainer):
        def count(self, examples):
            return len(examples)

        def loss(self, scores):
            return sum(one.mean().square() for one in scores.by_example())

    cfg = {"trainer.type": "per_example", "train.max_steps": 1, "train.optimizer.lr": 0.01}
    trainer = tunerhub.build_trainer({**PLAIN_SGD, **cfg}, model=llama, train_dataset=chats)
    model, tokenizer = trainer.model, trainer.tokenizer
    loss = sum(textbook_loss(model, [textbook_example(tokenizer, row)]).square() for row in chats[:4]) / 4
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = [
        one.detach() - 0.01 * slope for one, slope in zip(weights, torch.autograd.grad(loss, weights), strict=True)
    ]
    trainer.train()
    torch.testing.assert_close(weights, expected, atol=1e-6, rtol=0)


def test_the_summary_counts_tokens_and_a_shared_prefix_is_computed_once(llama):
    rows = [chat(question, "yes", system="Tell me a story. " * 10) for question in ("one", "fox", "dog", "42")]
    train(llama, rows, {"train.packing": "on"})
    examples = [textbook_example(AutoTokenizer.from_pretrained(llama), row) for row in rows]
    # The last target, <|im_end|>, and the newline after it predict nothing.
    nodes = {tuple(ids[0, :end].tolist()) for ids, _ in examples for end in range(1, ids.shape[1] - 1)}
    assert summary()["computed_tokens"] == len(nodes)
    assert summary()["tokens"] == sum(ids.numel() for ids, _ in examples) > 2.5 * len(nodes)
    assert summary()["target_tokens"] == sum(int((labels != -100).sum()) for _, labels in examples)


def test_the_same_seed_gives_the_same_adapter_and_another_seed_another(llama, chats):
    results = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        torch.rand(len(results) + 1)
        cfg = {"train.seed": seed, "tuner.dropout": 0.2, "train.batch_size": 4}
        results.append(load(train(llama, chats, cfg, work_dir=name).model_dir))
    assert weight_gap(results[0], results[1]) == 0 < weight_gap(results[0], results[2])


def test_gradient_checkpointing_replays_dropout(chats):
    model, cfg = tiny_model("model", attention_dropout=0.2), {"tuner.dropout": 0.3}
    first, second = (
        load(train(model, chats, PLAIN_SGD, cfg, {"train.gradient_checkpointing": on}, work_dir=f"{on}").model_dir)
        for on in (True, False)
    )
    assert weight_gap(first, second) < 1e-6


def test_a_router_loss_is_off_unless_asked_for(chats):
    model = tiny_model("model", "mixtral", output_router_logits=True, num_local_experts=4)
    train(model, chats[:4], PLAIN_SGD, {"tuner.type": "full"}, work_dir="without")
    train(model, chats[:1], PLAIN_SGD, {"trainer.router_loss": 0.5, "train.packing": "off"}, work_dir="with")
    examples = [textbook_example(AutoTokenizer.from_pretrained(model), row) for row in chats[:4]]
    stock = load(model)
    assert metrics("without")[0]["loss"] == pytest.approx(textbook_loss(stock, examples).item(), abs=1e-5)
    expected = textbook_loss(stock, examples[:1]) + 0.5 * stock(examples[0][0]).aux_loss
    assert metrics("with")[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)
