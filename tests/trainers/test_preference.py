import json
import shutil
from pathlib import Path

import pytest
import torch
from pair_support import judged, preference_rows, side_log_probs, textbook_on_pairs
from support import NO_REPORT, PLAIN_SGD, load, metrics, summary, train, weight_gap, write_rows
from transformers import AutoTokenizer

import tunerhub
from tunerhub import registry
from tunerhub.forward import probe
from tunerhub.forward.scorer import ForwardPath
from tunerhub.testing import tiny_model
from tunerhub.training import evaluation
from tunerhub.training.executor import Executor

pytestmark = pytest.mark.slow

ROWS, HELD_OUT = preference_rows(7), preference_rows(5, seed=1)
TWICE = PLAIN_SGD | {"train.max_epochs": 2}
TRAINERS = {
    "dpo": {"type": "dpo"},
    "smoothed": {"type": "dpo", "beta": 0.3, "label_smoothing": 0.2, "sft_weight": 0.5},
    "ipo": {"type": "dpo", "loss": "ipo", "beta": 0.5},
    "ipo-per-token": {"type": "dpo", "loss": "ipo", "beta": 0.5, "per_token": True},
    "hinge": {"type": "dpo", "loss": "hinge", "beta": 0.6},
    "orpo": {"type": "orpo", "beta": 0.5},
    "simpo": {"type": "simpo", "beta": 2.5, "gamma": 0.7},
    "cpo-simpo": {"type": "simpo", "sft_weight": 0.8},
}


def assert_textbook(expected, history):
    assert weight_gap(load("run/model"), expected) < 1e-5
    for found, wanted in zip(metrics(), history, strict=True):
        if abs(wanted["reward_margin"]) < 1e-5:  # Still the reference, so every pair is a tie.
            wanted["reward_accuracy"] = 0.5
        assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=2e-4, abs=2e-5)


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("name", TRAINERS)
def test_losses_and_gradients_are_the_papers(llama, name, tuner):
    rate = 2e-4 if name == "ipo" else 0.02
    train(llama, ROWS, TWICE, {"trainer": TRAINERS[name], "tuner.type": tuner, "train.optimizer.lr": rate})
    assert_textbook(*textbook_on_pairs(llama, ROWS, TRAINERS[name], lora=tuner == "lora", lr=rate))


@pytest.mark.parametrize("name", ["dpo", "orpo", "simpo"])
def test_no_cut_or_path_changes_an_update(llama, name, monkeypatch):
    expected, history = textbook_on_pairs(llama, ROWS, TRAINERS[name], lora=True, epochs=1)
    for number, nodes in enumerate([{"micro_batch_tokens": 1}, {"micro_batch_tokens": 150}, {"packing": "off"}, {}]):
        if not nodes:
            monkeypatch.setattr(probe, "choose_path", lambda *_: ForwardPath(unpadded=True))
        train(llama, ROWS, PLAIN_SGD, {"trainer": TRAINERS[name], "train": nodes})
        assert_textbook(expected, history)
        Path("run").rename(f"run-{number}")


def test_a_pairs_prompt_is_computed_once(llama):
    train(llama, [{"prompt": "z" * 100, "chosen": "x", "rejected": "q"}])
    assert summary()["computed_tokens"] == summary()["tokens"] // 2 - 1


def test_the_reference_is_computed_once_for_what_is_used_and_survives_a_longer_resume(llama, monkeypatch):
    scored, own = [], Executor.log_probs
    monkeypatch.setattr(Executor, "log_probs", lambda *given: scored.append(len(given[1])) or own(*given))
    for steps in (1, 2, 4):
        train(
            llama,
            ROWS,
            PLAIN_SGD,
            {"tuner.type": "full", "train.max_steps": steps, "train.optimizer.lr": 0.02},
            resume=True,
        )
    assert scored == [4, 3]
    assert_textbook(*textbook_on_pairs(llama, ROWS, {}, lr=0.02))


def test_the_hand_over_continues_the_adapter_with_the_sft_model_as_the_reference(cli, llama, chats):
    train(llama, chats, {"train.optimizer.lr": 0.02, "train.max_steps": 3, "tuner.rank": 4}, work_dir="sft")
    data = write_rows("pairs.jsonl", ROWS)
    status, out, err = cli("config", "--model", "sft", "--data", data, "--json", "--cfg", "trainer.beta=0.2")
    chosen = json.loads(out)
    assert (status, chosen["trainer"]["type"], chosen["train"]["optimizer"]["lr"]) == (0, "dpo", 1e-5)
    assert "so the trainer is dpo" in err
    train("sft", data, TWICE, {"train.optimizer.lr": 0.02})
    assert_textbook(*textbook_on_pairs("sft/model", ROWS, {}, lr=0.02))
    assert cli("train", "run/config.yaml", "--work-dir", "again", "--cfg", "trainer.type=sft")[0] == 0
    assert "reward_margin" not in metrics("again")[0]


@pytest.mark.parametrize("name", ["smoothed", "orpo", "simpo"])
def test_evaluation_in_training_and_afterwards_has_the_papers_numbers(cli, llama, chats, name):
    val, best = write_rows("held.jsonl", HELD_OUT), {"train.hooks.checkpoint.best": "reward_margin"}
    train(llama, write_rows("pairs.jsonl", ROWS), PLAIN_SGD, best, {"trainer": TRAINERS[name]}, val=val)
    model, tokenizer = load("run/model"), AutoTokenizer.from_pretrained(llama)
    with torch.no_grad():
        losses, margins = judged(model, load(llama), tokenizer, HELD_OUT, **TRAINERS[name])
        sides = [[side_log_probs(model, tokenizer, row, side) for row in HELD_OUT] for side in ("chosen", "rejected")]
    expected = {
        "loss": float(losses.mean()),
        "reward_margin": float(margins.mean()),
        "reward_accuracy": float((margins > 0).float().mean()),
        "preference_accuracy": sum(bool(one.mean() > other.mean()) for one, other in zip(*sides, strict=True)) / 5,
    }
    assert {key: summary()["metrics"][f"eval_{key}"] for key in expected} == pytest.approx(expected, abs=1e-4)
    expected["perplexity"] = float(torch.cat(sides[0]).mean().neg().exp())
    for flags in ([], ["--data", val, "--baseline", "--predictions", "out.jsonl", "--max-new-tokens", 2]):
        found = json.loads(cli("eval", "run", "--json", *flags)[1])["metrics"]
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["reference"] == HELD_OUT[0]["chosen"][0]["content"]
    plain = json.loads(cli("eval", "run", "--json", "--data", write_rows("chats.jsonl", chats))[1])["metrics"]
    assert plain.keys() == {"loss", "perplexity", "token_accuracy"}
    assert cli("export", "run", "--to", "out", "--merge")[0] == cli("report", "run")[0] == 0
    assert "Validation reward margin" in Path("run/report.html").read_text()


@pytest.mark.parametrize("start", ["model", "init_from"])
def test_eval_finds_the_reference_of_training_wherever_it_moved_and_warns_if_it_changed(cli, llama, chats, start):
    base, sft = shutil.copytree(llama, "base"), {"train.optimizer.lr": 0.02, "tuner.type": "qlora"}
    train(base, chats, sft, work_dir="sft")
    nodes = {"tuner": {"type": "lora", "rank": 16, "init_from": "sft" if start == "init_from" else None}}
    result = train(
        "sft" if start == "model" else base, write_rows("pairs.jsonl", ROWS), PLAIN_SGD, nodes, {"dataset.val_size": 3}
    )
    for moved in ([], ["base"], ["sft"]):
        flags = [word for name in moved for word in ("--base", shutil.move(name, "moved"))]
        _, out, err = cli("eval", "run", "--json", *flags)
        assert json.loads(out)["metrics"]["loss"] == pytest.approx(result.metrics["eval_loss"], rel=1e-4)
        assert "warning" not in err and "dropped" not in err
        for name in moved:
            shutil.move("moved", name)
    train(base, chats, sft, {"train.max_steps": 2}, work_dir="sft", resume=True)
    assert "sft has other weights than those that the run began with" in cli("eval", "run")[2]


def test_metrics_that_need_no_reference_are_measured_without_it(cli, llama):
    base, val = shutil.copytree(llama, "base"), write_rows("held.jsonl", HELD_OUT)
    train(base, write_rows("pairs.jsonl", ROWS), PLAIN_SGD, {"tuner.type": "full"}, val=val)
    tokenizer, expected = AutoTokenizer.from_pretrained(llama), []
    for model in map(load, ("run/model", base)):
        with torch.no_grad():
            chosen = torch.cat([side_log_probs(model, tokenizer, row, "chosen") for row in HELD_OUT])
        expected.append(pytest.approx({"perplexity": float(chosen.mean().neg().exp())}, rel=1e-4))
    found = json.loads(cli("eval", "run", "--json", "--baseline", "--metrics", "perplexity")[1])
    assert [found["metrics"], found["baseline"]["metrics"]] == expected

    shutil.rmtree(base)
    of_language_models = [name for name in registry.names("metrics") if not evaluation.metric(name).problems]
    free = [name for name in of_language_models if not evaluation.metric(name).reads_trainer]
    assert set(of_language_models) - set(free) == {"loss", "reward", "reward_margin", "reward_accuracy"}
    found = json.loads(cli("eval", "run", "--json", "--max-new-tokens", 2, "--metrics", *free)[1])["metrics"]
    assert list(found) == free and None not in found.values() and {"perplexity": found["perplexity"]} == expected[0]
    assert "tuned from can't be opened" in cli("eval", "run", "--metrics", "perplexity", "reward_margin")[2]


def test_a_supervised_run_on_pairs_is_evaluated_as_it_was_trained(cli, llama):
    result = train(llama, write_rows("pairs.jsonl", ROWS), {"trainer": "sft", "dataset.val_size": 3})
    assert json.loads(cli("eval", "run", "--json")[1])["metrics"]["loss"] == pytest.approx(result.metrics["eval_loss"])


def test_an_untuned_model_is_its_own_reference(cli, llama):
    status, out, err = cli("eval", llama, "--json", "--data", write_rows("held.jsonl", HELD_OUT))
    found = json.loads(out)["metrics"]
    assert (status, found["reward_margin"], found["reward_accuracy"]) == (0, 0, 0.5) and "the model itself" in err


def test_rows_from_a_generator_are_all_trained(llama):
    result = tunerhub.train(model=llama, data=(row for row in ROWS), cfg=NO_REPORT)
    assert result.summary["examples"] == 7 and "reward_margin" in metrics(result.work_dir)[0]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"trainer": {"type": "dpo", "loss": "ipo", "label_smoothing": 0.1}}, "is for the sigmoid loss"),
        ({"trainer": "sft", "train.hooks.checkpoint.best": "reward_accuracy"}, "needs preference pairs"),
        ({"trainer": "orpo", "preprocessor": {"type": "text", "src_txt": "chosen"}}, "'text' makes none"),
    ],
)
def test_mistakes_are_named(llama, nodes, message):
    rows = [{"prompt": "Q", "chosen": "A", "rejected": "B"}]
    with pytest.raises(tunerhub.UserError, match=message):
        train(llama, rows, nodes, val=rows)


def test_an_encoder_decoder_trains_on_chosen_and_refuses_pairs():
    base, rows = tiny_model("t5", "t5"), [{"prompt": "Q", "chosen": "A", "rejected": "B"}]
    with pytest.raises(tunerhub.UserError, match="causal models only"):
        train(base, rows, {"trainer": "dpo"})
    assert train(base, rows).status == "finished"
