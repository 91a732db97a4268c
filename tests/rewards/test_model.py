"""The reward `model`, against transformers' pipeline."""

import json
from pathlib import Path

import pytest
from head_support import stock_pipeline, stock_scores, with_head
from pair_support import preference_rows
from sampled_support import prompts, talkative_model
from support import PLAIN_SGD, chat, train, write_rows

from tunerhub.testing import tiny_model, tiny_tokenizer

ROWS = [{"question": row["question"]} for row in prompts(4)]


def rollouts(reward):
    trainer = {"type": "grpo", "rewards": {"model": reward}, "group_size": 3, "max_new_tokens": 6}
    train(talkative_model(Path("policy")), ROWS, PLAIN_SGD, {"trainer": trainer, "train.hooks.rollouts.interval": 1})
    return list(map(json.loads, Path("run/rollouts.jsonl").read_text().splitlines()))


def test_a_trained_reward_model_with_another_tokenizer_judges_the_samples():
    base = tiny_model(
        "base", tokenizer=tiny_tokenizer(bos_token="<s>", special=(), eos_token="</s>", chat_template=None)
    )
    train(base, preference_rows(4), PLAIN_SGD, {"trainer.type": "reward"}, work_dir="judge")
    samples = rollouts({"name": "judge"})
    chats = [chat(ROWS[at // 3]["question"], sample["completion"].strip()) for at, sample in enumerate(samples)]
    expected = [scores["reward"] for scores in stock_scores(stock_pipeline("judge/model"), chats)]
    assert [sample["rewards"]["model"] for sample in samples] == pytest.approx(expected, abs=1e-5)
    assert len(set(expected)) > 4


def test_a_classifiers_score_for_a_label_is_a_reward():
    samples = rollouts({"name": str(with_head("judge", "llama")), "label": "lost card", "reads": "reply"})
    texts = [{"text": sample["completion"].strip() or " "} for sample in samples]
    expected = [scores["lost card"] for scores in stock_scores(stock_pipeline("judge"), texts)]
    assert [sample["rewards"]["model"] for sample in samples] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{name: policy}", "policy is a language model"),
        ("{name: judge}", "needs a `label` to reward. Choose from: Billing, lost card"),
        ("{name: judge, label: biling}", "has no label 'biling'. Did you mean 'Billing'?"),
    ],
)
def test_a_model_that_gives_no_reward_is_refused_before_any_weights_load(cli, options, message):
    for folder in (tiny_model("policy"), with_head("judge", "bert")):
        (folder / "model.safetensors").write_text("")
    nodes = ("trainer.type=grpo", f"trainer.rewards.model={options}")
    status, _, err = cli("train", "--model", "policy", "--data", write_rows("rows.jsonl", ROWS), "--cfg", *nodes)
    assert status == 2 and "trainer.rewards.model: " in err and message in err


def test_plan_counts_its_weights(cli, llama):
    judge, data = with_head("judge", "bert", "number"), write_rows("rows.jsonl", ROWS)
    weights = []
    for reward in ("length={}", "model.name=judge"):
        nodes = ("trainer.type=grpo", f"trainer.rewards.{reward}", "train.device=cpu")
        weights.append(
            json.loads(cli("plan", "--model", llama, "--data", data, "--json", "--cfg", *nodes)[1])["bytes"]["weights"]
        )
    assert weights[1] - weights[0] == sum(weight.nbytes for weight in stock_pipeline(judge).model.parameters())
