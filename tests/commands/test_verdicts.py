"""A verdict or a ranking comes only from numbers that compare."""

import json
import re
from pathlib import Path

import pytest
from pair_support import preference_rows
from support import conversations, train, write_rows

import tunerhub

VERDICT = re.compile(r"\b(better|worse|same)\b")
FAST = {"train.optimizer.lr": 0.01, "train.batch_size": 4}
HELD_OUT = conversations(3, seed=3)
DOUBLED = """
from tunerhub import registry
class Doubled(registry.resolve("trainers", "sft")):
    def loss(self, *arguments):
        return 2 * super().loss(*arguments)
"""


@pytest.mark.parametrize(("val", "verdicts"), [(None, 0), ("held.jsonl", 1), ("a.jsonl", 0)])
def test_a_run_gives_a_verdict_only_from_the_same_held_out_rows(cli, llama, chats, val, verdicts):
    write_rows("held.jsonl", HELD_OUT)
    data = ["--data", write_rows("a.jsonl", chats), *(["--val-data", val] if val else [])]
    nodes = ["train.batch_size=4", "train.hooks.evaluation.at_start=true", "train.hooks.report=null"]
    status, out, _ = cli("train", "--model", llama, *data, "--work-dir", "run", "--cfg", *nodes)
    assert (status, len(VERDICT.findall(out))) == (0, verdicts)


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "format 1"])
def test_eval_counts_the_rows_that_were_trained_on_and_gives_no_verdict_from_them(cli, llama, chats, has_record):
    train(llama, write_rows("a.jsonl", chats), FAST)
    Path("a.jsonl" if has_record else "run/trained_examples.bin").unlink()
    mixed, held = write_rows("mixed.jsonl", [*chats[:2], *HELD_OUT]), write_rows("held.jsonl", HELD_OUT)
    out = cli("eval", "run", "--data", mixed, "--baseline")[1]
    assert "the run trained on 2 of them" in out and not VERDICT.search(out)
    assert json.loads(cli("eval", "run", "--data", mixed, "--json")[1])["trained_examples"] == 2
    assert VERDICT.search(cli("eval", "run", "--data", held, "--baseline")[1])
    Path("a.jsonl").unlink(missing_ok=True)
    assert bool(VERDICT.search(cli("eval", "run", "--data", held, "--baseline")[1])) == has_record


@pytest.mark.parametrize("name", ["doubled", "own.py:Doubled"])
def test_eval_gives_the_loss_of_the_runs_own_trainer(cli, llama, chats, name):
    Path("own.py").write_text(DOUBLED)
    tunerhub.register("trainers", "doubled")(tunerhub.registry.resolve("trainers", "own.py:Doubled"))
    result = train(llama, write_rows("a.jsonl", chats), {"trainer.type": name}, val=write_rows("held.jsonl", HELD_OUT))

    def measured(*flags):
        return json.loads(cli("eval", "run", "--json", *flags)[1])["metrics"]

    if is_file := name.endswith(":Doubled"):
        status, _, err = cli("eval", "run")
        assert status == 2 and re.search(r"add --cfg trainer.type=\S+own.py:Doubled", err)
        assert list(measured("--metrics", "perplexity")) == ["perplexity"]
    own = measured(*(["--cfg", f"trainer.type={name}"] if is_file else []))["loss"]
    assert own == pytest.approx(result.metrics["eval_loss"], rel=1e-5)
    assert own == pytest.approx(2 * measured("--cfg", "trainer.type=sft")["loss"], rel=1e-5)


def test_runs_are_not_ranked_by_a_number_that_their_settings_rescale(cli, llama):
    rows = preference_rows(12)
    for beta in (0.01, 5):
        train(llama, rows[:8], FAST, {"trainer": {"type": "dpo", "beta": beta}}, val=rows[8:], work_dir=f"b{beta}")

    def report(*flags):
        return json.loads(cli("report", "b0.01", "b5", "--json", *flags)[1])

    assert report()["ranked_by"] == "eval_reward_accuracy"
    assert [report("--metric", metric)["ranked_by"] for metric in ("loss", "reward_margin")] == [None, None]
    assert "differ in trainer.beta" in Path("comparison.html").read_text()


def test_no_verdict_comes_from_rows_that_may_have_been_trained_on(cli, llama, chats):
    trained = write_rows("a.jsonl", chats)
    train(llama, trained, FAST)
    train("run", HELD_OUT, FAST, work_dir="next")
    assert cli("export", "run", "--to", "out")[0] == 0
    for model, *flags in (["next"], ["out"], ["run", "--cfg", "preprocessor.system=Hi"]):
        status, out, _ = cli("eval", model, "--data", trained, "--baseline", *flags)
        assert status == 0 and not VERDICT.search(out)


def test_a_run_that_was_validated_on_its_training_rows_is_not_ranked(cli, llama, chats):
    train(llama, chats, FAST, val=HELD_OUT, work_dir="a")
    train(llama, chats + HELD_OUT, FAST, val=HELD_OUT, work_dir="leak")
    status, out, err = cli("report", "a", "leak", "--json")
    assert (status, json.loads(out)["ranked_by"]) == (0, None) and "leak was validated on rows that it trained" in err
