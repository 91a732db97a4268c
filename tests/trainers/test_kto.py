"""KTO against the paper's loss, written out on stock transformers."""

import copy
import json
from pathlib import Path

import pytest
import torch
from head_support import descend
from pair_support import feedback_rows, preference_rows, side_log_probs
from peft import LoraConfig, get_peft_model
from support import LINEAR, PLAIN_SGD, chat, load, metrics, prepared, train, trained_runs, weight_gap, write_rows
from transformers import AutoTokenizer

import tunerhub

ROWS, HELD_OUT = feedback_rows(10), feedback_rows(6, seed=3)
OPTIONS = {"beta": 0.3, "desirable_weight": 1.2, "undesirable_weight": 2.0}
SGD = PLAIN_SGD | {"train.optimizer.lr": 0.02, "train.max_epochs": 2, "trainer": {"type": "kto", **OPTIONS}}


def by_the_paper(model, reference, tokenizer, rows):
    """The mean loss, the point z from which gains are measured, and each row's reward."""

    def log_ratio(row):
        now, then = (side_log_probs(each, tokenizer, row, "completion").sum() for each in (model, reference))
        return now - then

    mismatched = []
    for at, row in enumerate(rows):
        earlier = [rows[at - back] for back in range(1, len(rows)) if rows[at - back]["prompt"] != row["prompt"]]
        mismatched += [row | {"completion": other["completion"]} for other in earlier[:1]]
    z = torch.stack(list(map(log_ratio, mismatched))).mean().clamp(min=0).item() if mismatched else 0.0
    ratios, beta = list(map(log_ratio, rows)), OPTIONS["beta"]
    losses = [
        OPTIONS["desirable_weight"] * (1 - torch.sigmoid(beta * (ratio - z)))
        if row["label"]
        else OPTIONS["undesirable_weight"] * (1 - torch.sigmoid(beta * (z - ratio)))
        for row, ratio in zip(rows, ratios, strict=True)
    ]
    return torch.stack(losses).mean(), z, [beta * ratio.item() for ratio in ratios]


def assert_textbook(folder, rows, lora):
    tokenizer, model, points = AutoTokenizer.from_pretrained(folder), load(folder), []
    reference = copy.deepcopy(model).requires_grad_(False)
    if lora:
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=LINEAR))

    def loss_of(update):
        loss, z, _ = by_the_paper(model, reference, tokenizer, update)
        points.append(z)
        return loss

    history = descend(model, rows, loss_of)
    assert [(row["loss"], row["grad_norm"]) for row in metrics()] == [pytest.approx(step, rel=1e-5) for step in history]
    assert [row["kl"] for row in metrics()] == pytest.approx(points, abs=5e-5)
    assert weight_gap(load("run/model"), model) < 1e-5
    return points


@pytest.mark.parametrize(
    "nodes",
    [
        {},
        {"tuner.type": "full", "train.micro_batch_tokens": 1},
        {"train.packing": "off", "train.micro_batch_tokens": 99},
    ],
)
def test_it_learns_as_in_the_textbook_however_an_update_is_cut(llama, nodes):
    train(llama, ROWS, SGD, nodes)
    assert max(assert_textbook(llama, ROWS, lora="tuner.type" not in nodes)) > 0.05


def test_a_pair_is_a_good_answer_and_a_bad_one(llama):
    pairs = preference_rows(5)
    train(llama, pairs, SGD)
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    assert_textbook(llama, rows, lora=True)


def test_a_resume_keeps_the_first_weights_as_the_reference_and_gives_the_same_bits(llama):
    nodes = SGD | {"tuner.type": "full", "train.optimizer": {"type": "adamw", "lr": 1e-3}, "train.shuffle": True}
    train(llama, ROWS, nodes, {"train.max_steps": 5}, work_dir="whole")
    for steps in (2, 5):
        train(llama, ROWS, nodes, {"train.max_steps": steps}, resume=True)
    assert Path("whole/model/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()


def test_evaluation_in_training_and_afterwards_has_the_papers_numbers(cli, llama):
    result = train(llama, write_rows("rows.jsonl", ROWS), SGD, val=write_rows("held.jsonl", HELD_OUT))
    model, tokenizer = load("run/model"), AutoTokenizer.from_pretrained(llama)
    with torch.no_grad():
        loss, _, rewards = by_the_paper(model, load(llama), tokenizer, HELD_OUT)
        good = torch.cat([side_log_probs(model, tokenizer, row, "completion") for row in HELD_OUT if row["label"]])
    expected = {"loss": loss.item()}
    for name, label in (("desirable_reward", True), ("undesirable_reward", False)):
        own = [reward for reward, row in zip(rewards, HELD_OUT, strict=True) if row["label"] == label]
        expected[name] = sum(own) / len(own)
    assert {name: result.metrics[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)

    found = json.loads(cli("eval", "run", "--json", "--baseline")[1])
    assert {name: found["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert found["metrics"]["perplexity"] == pytest.approx(float(good.mean().neg().exp()), rel=1e-4)
    assert found["baseline"]["metrics"]["desirable_reward"] == pytest.approx(0, abs=1e-5)


def test_its_result_is_used_as_any_language_model(cli, llama, chats):
    data = write_rows("rows.jsonl", ROWS)
    train(llama, data, SGD)
    rows = tunerhub.predict("run", [ROWS[0], {"prompt": ROWS[0]["prompt"]}], max_new_tokens=4)
    assert rows[0]["prediction"] == rows[1]["prediction"]
    assert cli("chat", "run", "--prompt", "Hi", "--max-new-tokens", 2)[0] == 0
    assert cli("export", "run", "--to", "merged", "--merge")[0] == 0
    assert "desirable_reward" not in cli("eval", "run", "--data", write_rows("chats.jsonl", chats))[1]
    assert json.loads(cli("plan", "run/config.yaml", "--json")[1])["steps"] == 6


@pytest.mark.parametrize(
    ("nodes", "note"),
    [
        ([], "weigh 2.33 times as much as the bad ones. trainer.undesirable_weight=2.33"),
        (["trainer.undesirable_weight=2.33"], None),
        (["trainer.undesirable_weight=7"], "trainer.desirable_weight=3 "),
    ],
)
def test_kinds_that_are_out_of_balance_get_a_note(cli, llama, nodes, note):
    flags = [f"--cfg={node}" for node in nodes]
    status, out, err = cli("preview", "--model", llama, "--data", write_rows("rows.jsonl", ROWS), *flags)
    assert status == 0 and "so the trainer is kto" in err and "7 good answers and 3 bad ones" in out
    assert note in " ".join(out.split()) if note else "out of balance" not in out


def test_the_label_is_about_the_last_answer_however_a_table_spells_it(llama):
    Path("rows.csv").write_text(
        "prompt,completion,label\nHi,Hello,TRUE\nWhy?,No,False\nSo?,So,👍\nAnd?,Yes, -1\n", "utf-8"
    )
    data = prepared(llama, "rows.csv")
    assert [example.extras["desirable"] for example in data.train] == [True, False, True, False]
    data = prepared(llama, [chat("Hi", "Hello", "Why?", "No") | {"kto_tag": False}])
    assert trained_runs(data.train[0], data.preprocessor.tokenizer) == ["No<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"prompt": "a", "completion": "b", "label": "maybe"},
            "line 2: label = 'maybe' must be true for a good answer",
        ),
        ({"prompt": "a", "completion": "b", "label": None}, "line 2: label has no value"),
        ({"prompt": "a", "completion": "b"}, "line 2: none of the columns prompt, completion is `label`"),
        (chat("a", "b", "c") | {"label": True}, "does not end with an answer for the label to be about"),
    ],
)
def test_a_row_without_a_clear_verdict_is_named(cli, llama, row, message):
    status, _, err = cli("preview", "--model", llama, "--data", write_rows("rows.jsonl", [ROWS[0], row]))
    assert status == 2 and message in err


def test_zero_and_one_could_be_classes_so_the_user_is_asked(cli, llama):
    data = write_rows("rows.jsonl", [{"prompt": "a", "completion": "b", "label": 1}])
    status, _, err = cli("preview", "--model", llama, "--data", data)
    assert status == 2 and "set trainer.type=kto" in err and "trainer.type=classify" in err
