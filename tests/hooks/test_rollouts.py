import json
from pathlib import Path

import pytest
from sampled_support import Recording, grpo, prompts, talkative_model
from support import train

import tunerhub
from tunerhub import testing

ROWS = prompts(6)
FILE = Path("run/rollouts.jsonl")
SMALL = {"train.batch_size": 2, "train.hooks.checkpoint.interval": None}
ODD = "a\u2028b\ud83d\n\x85猫"


class Crash(tunerhub.Hook):
    def after_step(self, run):
        if run.step == 5:
            raise tunerhub.RunError("on purpose")


class OddText(tunerhub.Hook):
    phase = "measure"

    def after_step(self, run):
        run.rollouts[0].completion = ODD


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talkative_model(tmp_path_factory.mktemp("talkative"))


def with_hook(hook):
    tunerhub.register("hooks", hook.__name__)(hook)
    return {f"train.hooks.{hook.__name__}": {}}


def every(interval):
    return SMALL | {"train.hooks.rollouts.interval": interval}


def lines():
    return [json.loads(line) for line in FILE.read_text("utf-8").splitlines()]


@pytest.mark.parametrize(("repeats", "interval", "steps"), [(1, 2, [2, 3]), (2, 1, [1, 3, 5]), (2, 4, [3, 5])])
def test_each_sampling_that_is_due_is_written_once(model, repeats, interval, steps):
    nodes = grpo(updates_per_batch=repeats, max_new_tokens=3)
    train(model, ROWS, nodes, every(interval), with_hook(Recording))
    assert lines() == [line for step in steps for line in Recording.steps[step - 1]]
    assert len(lines()) == 8 * len(steps)
    assert {"step", "row", "prompt_ids", "completion_ids", "rewards", "reward", "advantage"} < lines()[0].keys()


def test_any_text_survives(model):
    train(model, ROWS[:1], grpo(max_new_tokens=2), every(1), with_hook(OddText))
    assert lines()[0]["completion"] == ODD and len(lines()) == 4


@pytest.mark.slow
@pytest.mark.parametrize(("interval", "lost_bytes"), [(1, 0), (1, 40), (2, 400)])
def test_a_resumed_run_has_the_file_of_an_unbroken_one(model, interval, lost_bytes):
    """The checkpoint is of step 3. With an interval of 2, the samples of that step are written after it."""
    nodes = grpo(updates_per_batch=2), every(interval), {"train.hooks.checkpoint.interval": 3}
    train(model, ROWS, *nodes, work_dir="whole")
    with pytest.raises(tunerhub.RunError):
        train(model, ROWS, *nodes, with_hook(Crash))
    FILE.write_bytes(FILE.read_bytes()[: -lost_bytes or None])
    train(model, ROWS, *nodes, {"train.hooks.Crash": None}, resume=True)
    assert FILE.read_bytes() == Path("whole/rollouts.jsonl").read_bytes()


@pytest.mark.slow
def test_a_file_that_the_run_did_not_write_is_never_overwritten(model):
    def assert_refused(reason, steps):
        before = FILE.read_bytes()
        with pytest.raises(tunerhub.UserError, match=f"would overwrite .*rollouts.jsonl, but {reason}"):
            train(model, ROWS, grpo(), every(1), {"train.max_steps": steps}, resume=True)
        assert FILE.read_bytes() == before

    FILE.parent.mkdir()
    FILE.write_text('{"step": 7, "row": "of another run"}\n')
    assert_refused("no run in that folder has the rollouts hook", 1)
    train(model, ROWS, grpo(), {"train.batch_size": 2, "train.max_steps": 1})
    assert_refused("no run in that folder has the rollouts hook", 2)
    FILE.unlink()
    train(model, ROWS, grpo(), every(1), {"train.max_steps": 2, "train.hooks.checkpoint.interval": 1}, resume=True)
    assert {line["step"] for line in lines()} == {2}
    FILE.write_text(FILE.read_text() + "my note")
    assert_refused("its line 9 is not a sample", 3)


@pytest.mark.parametrize("trainer", ["sft", "distill"])
def test_a_trainer_without_samples_is_refused_before_the_weights_load(model, chats, trainer, monkeypatch):
    monkeypatch.delattr("tunerhub.build.builder.Builder.load_model")
    teacher = {"trainer.teacher": str(model)} if trainer == "distill" else {}
    with pytest.raises(tunerhub.UserError, match=f"rollouts needs samples, but trainer.type = '{trainer}' draws none"):
        train(model, chats, {"trainer.type": trainer}, teacher, every(1))


@pytest.mark.slow
def test_it_keeps_the_contract_of_hooks(model):
    testing.check_hook("rollouts", {"interval": 1}, model=model, rows=ROWS, cfg=grpo(max_new_tokens=3))
