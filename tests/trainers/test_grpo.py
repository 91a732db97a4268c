import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from architectures import CASES as ARCHITECTURES
from launching import ON_RANKS
from peft import PeftModel
from sampled_support import Recording, by_ids, grpo, prompt_ids, prompts, stock, talkative_model, textbook_grpo
from support import PLAIN_SGD, load, metrics, summary, train, weight_gap, write_rows
from transformers import AutoTokenizer

import tunerhub
from tunerhub.build.builder import Builder
from tunerhub.testing import tiny_model
from tunerhub.trainers import advantages
from tunerhub.trainers.rollouts import Rollout

WEIGHTS = "adapter_model.safetensors"
ROWS = prompts(6)
SMALL = PLAIN_SGD | {"train.batch_size": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talkative_model(tmp_path_factory.mktemp("talkative"))


@pytest.fixture
def recorded():
    tunerhub.register("hooks", "recording")(Recording)
    return {"train.hooks.recording": {}}


def textbook(model, nodes, lora=True, rows=ROWS, **others):
    expected = stock(model, lora)
    history = textbook_grpo(expected, AutoTokenizer.from_pretrained(model), rows, nodes["trainer"], 3, **others)
    return expected, history


CASES = {
    "dapo": {},
    "grpo": {"loss": "grpo", "temperature": 0.7, "scale": "batch"},
    "dr_grpo": {"loss": "dr_grpo", "scale": "none", "beta": 0.3},
    "gspo": {"loss": "gspo", "updates_per_batch": 2, "epsilon": 0.05, "beta": 0.1},
    "clipped": {"updates_per_batch": 3, "epsilon": 0.1, "epsilon_high": 0.28},
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_is_the_textbook_loop_on_stock_transformers(model, recorded, case):
    nodes = grpo(**CASES[case])
    result = train(model, ROWS, SMALL, nodes, recorded)
    expected, history = textbook(model, nodes)
    for ours, theirs in zip(Recording.steps, history, strict=True):
        assert [(line["prompt_ids"], line["completion_ids"]) for line in ours] == theirs["samples"]
        assert [line["advantage"] for line in ours] == pytest.approx(theirs["advantages"], abs=1e-9)
    assert [row["loss"] for row in metrics()] == pytest.approx([step["loss"] for step in history], abs=1e-5)
    assert weight_gap(load(result.model_dir), expected) < 1e-5
    assert weight_gap(expected, stock(model, lora=True)) > 1e-3
    assert {line["finished"] for step in Recording.steps for line in step} == {True, False}
    if "updates_per_batch" in CASES[case]:
        first, second, *_ = (row["clipped"] for row in metrics())
        assert first == 0 < second


@pytest.mark.parametrize("loss", ["dapo", "gspo"])
@pytest.mark.parametrize(
    "cut",
    [{"train.micro_batch_tokens": 1}, {"train.micro_batch_tokens": 60, "train.packing": "off"}],
    ids=["a sample a pass", "padded"],
)
def test_the_weights_do_not_depend_on_how_an_update_is_cut(model, loss, cut):
    nodes = grpo(loss=loss, beta=0.2, updates_per_batch=2)
    result = train(model, ROWS[:3], SMALL, nodes, cut, {"tuner.type": "full"})
    expected, _ = textbook(model, nodes, lora=False, rows=ROWS[:3])
    assert weight_gap(load(result.model_dir), expected) < 1e-5


def test_threads_and_a_prefix_that_is_computed_apart_give_the_same_weights(model, divided):
    nodes = grpo(beta=0.2)
    result = train(model, ROWS, SMALL, nodes)
    assert all(len(plan.queues) == 2 and plan.prefix for plan in divided)
    assert weight_gap(load(result.model_dir), textbook(model, nodes)[0]) < 1e-5


def test_a_prompt_is_computed_once_and_a_tied_group_not_at_all(model, recorded):
    """In sampling as well as in training: the embedding layer counts the tokens."""
    cfg = SMALL | grpo() | recorded | {"train.max_steps": 2, "train.work_dir": "run"}
    training = tunerhub.build_trainer(cfg, model=model, train_dataset=ROWS)
    training.answer("one", 1)  # The sampler has now proved itself.
    counts = {True: 0, False: 0}

    def count(layer, arguments):
        counts[layer.training] += arguments[0].numel()

    training.model.get_input_embeddings().register_forward_pre_hook(count)
    training.train()

    def distinct_tokens(lines):
        sequences = [line["prompt_ids"] + line["completion_ids"][:-1] for line in lines]
        return len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})

    taught = [[line for line in step if line["advantage"]] for step in Recording.steps]
    assert all(line["group"] != 0 for step in taught for line in step)
    assert counts[True] == summary()["computed_tokens"] == sum(map(distinct_tokens, taught))
    # Each sample computes its prompt's last token itself, for the logits, and then shares no more.
    shared = sum(distinct_tokens([line | {"completion_ids": []} for line in step]) for step in Recording.steps)
    assert counts[False] <= shared + sum(len(line["completion_ids"]) for step in Recording.steps for line in step)
    assert summary()["target_tokens"] == sum(len(line["completion_ids"]) for step in Recording.steps for line in step)


def test_an_update_of_only_tied_groups_still_moves_adam_as_a_zero_gradient_does(model, capsys):
    rows = [*ROWS[:3], *(row | {"level": 0} for row in ROWS[3:])]
    adam = {"train.optimizer": {"type": "adamw", "lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}}
    result = train(model, rows, SMALL, grpo(), adam)
    optimizer = partial(torch.optim.AdamW, lr=1e-2, eps=1e-3, weight_decay=0.1)
    expected, _ = textbook(model, grpo(), rows=rows, optimizer=optimizer)
    assert weight_gap(load(result.model_dir), expected) < 1e-5
    assert [(row["tied_groups"], row["grad_norm"] > 0) for row in metrics()] == [(1 / 3, True), (1, False)]
    assert "teaches nothing" not in capsys.readouterr().err


def test_the_reference_of_a_continued_adapter_is_that_adapter_and_not_its_base(model, chats):
    start = train(model, chats, PLAIN_SGD, work_dir="sft").model_dir
    nodes = grpo(beta=0.5)
    result = train(start, ROWS, SMALL, nodes)
    expected = PeftModel.from_pretrained(stock(model), start, is_trainable=True)
    textbook_grpo(expected, AutoTokenizer.from_pretrained(model), ROWS, nodes["trainer"], 3)
    assert weight_gap(load(result.model_dir), expected) < 1e-5
    assert metrics()[0]["kl"] < 1e-9 < metrics()[1]["kl"]


def test_the_logged_numbers_are_those_of_the_samples(model, recorded):
    train(model, ROWS, SMALL, grpo(), recorded, {"trainer.rewards.ids.weight": 2})
    for row, lines in zip(metrics(), Recording.steps, strict=True):
        rewards = np.array([by_ids(line["completion_ids"], {"level": line["group"]}) for line in lines])
        assert (row["ids"], row["reward"]) == pytest.approx((rewards.mean(), 2 * rewards.mean()))
        assert row["reward_std"] == pytest.approx(2 * rewards.std(ddof=1))
        assert row["completion_length"] == sum(len(line["completion_ids"]) for line in lines) / 12
        assert row["truncated"] == sum(not line["finished"] for line in lines) / 12


def test_a_sample_that_no_reward_applies_to_is_left_out_of_its_group():
    rollouts = [Rollout(1, "", 0, [1], [2], "", True, reward=reward) for reward in (1.0, None, 3.0)]
    rollouts += [Rollout(1, "", 1, [1], [2], "", True, reward=reward) for reward in (0.1, 0.1, 0.1)]
    rollouts += [Rollout(1, "", 2, [1], [2], "", True, reward=reward) for reward in (None, None, 5.0)]
    advantages.assign(rollouts, "none")
    assert [rollout.advantage for rollout in rollouts] == [-1, 0, 1, *[0] * 6]


def test_warnings_say_once_that_groups_teach_nothing_and_that_samples_hit_the_limit(model, capsys):
    train(model, [row | {"level": 0} for row in prompts(12)], SMALL, grpo(max_new_tokens=1))
    said = capsys.readouterr().err
    assert said.count("in 6 of the last 6 groups all samples got the same reward") == 1
    assert said.count("samples hit the limit on their length") == 1


@pytest.mark.parametrize("stop_at", [2, 3])
def test_a_run_resumes_to_the_same_bits_also_between_two_updates_on_one_batch(model, stop_at):
    nodes = grpo(beta=0.1, updates_per_batch=2) | {"train.batch_size": 2, "tuner.dropout": 0.1}
    nodes |= {"train.optimizer.lr": 1e-2}
    whole = train(model, ROWS, nodes, work_dir="whole")
    stopping = {"train.hooks.stop": {"type": f"{ON_RANKS}:Mishap", "step": stop_at}}
    with pytest.raises(SystemExit):
        train(model, ROWS, nodes, stopping)
    assert summary()["steps"] == stop_at
    resumed = train(model, ROWS, nodes, resume=True)
    assert (resumed.model_dir / WEIGHTS).read_bytes() == (whole.model_dir / WEIGHTS).read_bytes()
    assert [row | {"tokens_per_second": 0} for row in metrics()] == [
        row | {"tokens_per_second": 0} for row in metrics("whole")
    ]
    assert len(metrics()) == 6


def test_the_default_rate_is_a_quarter_of_sfts():
    rates = [
        tunerhub.load_config(cfg=grpo() | {"tuner": tuner})["train"]["optimizer"]["lr"] for tuner in ("lora", "full")
    ]
    assert rates == [5e-5, 5e-6]


def greedy_reward(folder, base, rows):
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(base)
    rewards = []
    for row in rows:
        prompt = torch.tensor([prompt_ids(tokenizer, row)])
        ids = model.generate(input_ids=prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
        rewards.append(by_ids(ids.tolist(), row))
    return sum(rewards) / len(rewards)


def test_eval_gives_each_reward_on_held_out_prompts_beside_the_baselines(model, cli):
    held_out = prompts(12, seed=1)
    data, val = write_rows("rows.jsonl", ROWS), write_rows("val.jsonl", held_out)
    result = train(model, data, SMALL, grpo(), {"trainer.rewards.ids.weight": 2, "train.optimizer.lr": 0.5}, val=val)
    before, after = greedy_reward(model, model, held_out), greedy_reward(result.model_dir, model, held_out)
    assert before != after
    assert result.metrics["eval_ids"] == pytest.approx(after)

    status, _, err = cli("eval", "run", "--baseline")
    assert status == 2 and "never runs a file that it names" in err
    named = f"trainer.rewards.ids.type={grpo()['trainer']['rewards']['ids']['type']}"
    status, out, err = cli("eval", "run", "--baseline", "--json", "--predictions", "out.jsonl", "--cfg", named)
    assert status == 0, err
    shown = json.loads(out)
    assert shown["metrics"] == pytest.approx({"loss": -2 * after, "reward": 2 * after, "ids": after})
    assert shown["baseline"]["metrics"]["ids"] == pytest.approx(before) and shown["trained_examples"] == 0
    assert len(Path("out.jsonl").read_text().splitlines()) == 12

    status, _, err = cli("eval", "run", "--metrics", "perplexity", "--data", val, "--cfg", named)
    assert status == 2 and "--data and --cfg trainer.type=sft" in err


def test_a_reward_that_fails_in_an_evaluation_costs_neither_a_step_nor_that_evaluation(model):
    evaluations = [0.0, None, None, 1.0, 0.0, 1.0]  # Of the broken run, its two resumes, and the whole one.

    @tunerhub.register("rewards", "fragile")
    def fragile(samples):
        return [len(sample.text) for sample in samples] if samples[0].step else [1.0 * evaluations.pop(0)]

    hooks = {"train.hooks.evaluation.interval": 1, "train.hooks.checkpoint.best": "reward"}
    run = partial(train, model, ROWS, SMALL, grpo(rewards={"fragile": {}}), hooks, val=prompts(1, seed=1))
    for resume in (False, True):
        with pytest.raises(tunerhub.RunError, match="val_dataset, row 1: the reward 'fragile' raised TypeError"):
            run(resume=resume)
        assert [row["step"] for row in metrics()] == [1, 2] and Path("run/checkpoints/step-000002").is_dir()
    resumed, whole = run(resume=True), run(work_dir="whole")
    assert (resumed.model_dir / WEIGHTS).read_bytes() == (whole.model_dir / WEIGHTS).read_bytes()
    assert metrics(key="eval_reward") == metrics("whole", "eval_reward") and resumed.metrics == whole.metrics
    assert summary()["model_step"] == 2


@pytest.mark.parametrize(("model_type", "config"), [("llama", {"attention_dropout": 0.2}), ("gpt2", {}), ("opt", {})])
def test_dropout_is_off_so_that_nothing_is_clipped_before_a_weight_has_moved(model_type, config, capsys):
    dropping = talkative_model("dropping", model_type=model_type, **config)
    nodes = grpo(beta=0.1, updates_per_batch=2, epsilon=0.001) | {"tuner.dropout": 0.3, "train.max_steps": 3}
    train(dropping, ROWS, SMALL, nodes)
    first, _, third = metrics()
    assert first["kl"] < 1e-9 and first["clipped"] == third["clipped"] == 0
    assert "trains without dropout" in capsys.readouterr().err


def test_a_trained_prompt_is_known_again_whatever_its_other_columns(model, cli):
    held_out = [ROWS[0] | {"level": 2}, *prompts(2, seed=1)]
    train(model, ROWS, SMALL, grpo(), {"train.max_steps": 1}, val=held_out)
    assert summary()["audit"]["val_examples"] == 2
    answered = write_rows("a.jsonl", [row | {"answer": "one"} for row in held_out])
    _, out, err = cli("eval", "run", "--data", answered, "--json", "--cfg", "trainer.type=sft")
    assert json.loads(out)["trained_examples"] == 1, err


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"trainer.rewards.ids": None}, "grpo needs a reward"),
        ({"trainer.rewards.loss": grpo()["trainer"]["rewards"]["ids"]}, "another use for 'loss'"),
        ({"trainer.group_size": 1}, "trainer.group_size = 1"),
        ({"trainer.temperature": 0}, "trainer.temperature = 0"),
        ({"train.hooks.evaluation.metrics": ["perplexity"]}, "reads val_dataset, row 1 as a prompt alone"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(model, monkeypatch, nodes, message):
    monkeypatch.setattr(Builder, "load_model", None)
    with pytest.raises(tunerhub.UserError, match=message):
        train(model, ROWS, grpo(), nodes, val=prompts(2, seed=1))


def test_an_encoder_decoder_is_refused_by_name():
    with pytest.raises(tunerhub.UserError, match="'grpo' is for causal models only"):
        train(tiny_model("t5", "t5"), ROWS, grpo())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["sliding window", "soft caps", "experts", "recurrent", "long rope"])
def test_other_architectures_match_the_textbook(case):
    model_type, config, _ = ARCHITECTURES[case]
    other = talkative_model("other", model_type=model_type, **config)
    nodes = grpo(temperature=0.8, beta=0.1)
    result = train(other, ROWS, SMALL, nodes, {"tuner.type": "full"})
    assert weight_gap(load(result.model_dir), textbook(other, nodes, lora=False)[0]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "nodes", [{"tuner.type": "qlora"}, {"tuner.type": "freeze"}, {"model.dtype": "bf16"}, {"tuner.dora": True}], ids=str
)
def test_other_tuners_and_precisions_start_at_their_reference_and_leave_it(model, nodes):
    train(model, ROWS, SMALL, grpo(beta=0.1), nodes)
    assert metrics()[0]["kl"] < 1e-4 < metrics()[1]["kl"]
