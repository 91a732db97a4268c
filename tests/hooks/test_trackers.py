"""The real libraries, writing to the disk and reading back."""

import json
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from sampled_support import grpo, prompts
from support import metrics, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import tunerhub

STEPS = {"train.max_steps": 5, "train.batch_size": 2, "train.hooks.checkpoint.interval": 2}


class CrashOnce(tunerhub.Hook):
    def after_step(self, run):
        if run.step == 3 and not Path("crashed").exists():
            Path("crashed").touch()
            raise tunerhub.RunError("on purpose")


class StopOnce(tunerhub.Hook):
    def after_step(self, run):
        if run.step == 2:
            signal.raise_signal(signal.SIGTERM)


def crash_and_resume(llama, chats, hook, pause=0):
    tunerhub.register("hooks", "crash")(CrashOnce)
    with pytest.raises(tunerhub.RunError):
        train(llama, chats, STEPS, hook, {"train.hooks.crash": {}}, val=chats)
    time.sleep(pause)
    train(llama, chats, STEPS, hook, val=chats, resume=True)


def test_tensorboard_has_each_step_once_after_a_crash(llama, chats):
    # TensorBoard reads files in the order of their names, which is that of time only to the second.
    crash_and_resume(llama, chats, {"train.hooks.tensorboard": {}}, pause=1)
    events = EventAccumulator("run/tensorboard").Reload()
    for tag, key in (("train/loss", "loss"), ("train/lr", "lr"), ("eval/loss", "eval_loss")):
        rows = metrics(key=key)
        assert [one.step for one in events.Scalars(tag)] == [row["step"] for row in rows]
        assert [one.value for one in events.Scalars(tag)] == pytest.approx([row[key] for row in rows])


def wandb_records(path):
    """The file is a LevelDB log: a header, and then pieces of records in blocks of 32 KB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


@pytest.fixture
def offline_records(monkeypatch, tmp_path):
    """Gives a function that reads all that wandb has kept, start by start."""
    import wandb

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": tmp_path,
        "DATA_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))

    def read():
        wandb.teardown()
        files = sorted(Path("run/wandb").glob("offline-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
        return [one for path in files for one in wandb_records(path)]

    yield read
    wandb.teardown()


def exit_codes(records):
    return [one.exit.exit_code for one in records if one.HasField("exit")]


def assert_each_step_once(rows):
    for tag, key in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        expected = [(row["step"], row[key]) for row in metrics(key=key)]
        assert [(row["step"], row[tag]) for row in rows if tag in row] == expected


@pytest.mark.slow
def test_both_get_the_rewards_and_go_on_after_one_that_is_not_a_number(llama, offline_records):
    @tunerhub.register("rewards", "late")
    class Late(tunerhub.Reward):
        def score(self, samples):
            return [None if sample.step < 2 else 0.5 for sample in samples]

    hooks = {"train.hooks.tensorboard": {}, "train.hooks.wandb.mode": "offline", "train.batch_size": 2}
    train(llama, prompts(4), grpo(max_new_tokens=3), {"trainer.rewards.late": {}}, hooks, val=prompts(3, seed=1))
    assert [row["late"] for row in metrics()] == [None, 0.5]
    events = EventAccumulator("run/tensorboard").Reload()
    items = [item for record in offline_records() if record.HasField("history") for item in record.history.item]
    columns = {f"train/{key}": key for key in ("reward", "ids", "late", "tied_groups", "completion_length")}
    for tag, key in (columns | {"eval/reward": "eval_reward"}).items():
        expected = pytest.approx([row[key] for row in metrics(key=key) if row[key] is not None])
        assert [event.value for event in events.Scalars(tag)] == expected
        assert [json.loads(item.value_json) for item in items if tag in (item.key, *item.nested_key)] == expected


@pytest.mark.slow
def test_wandb_gets_each_step_once_and_the_config_in_one_run(llama, chats, offline_records):
    crash_and_resume(llama, chats, {"train.hooks.wandb": {"project": "p", "mode": "offline"}})
    records = offline_records()
    runs = [one.run for one in records if one.HasField("run")]
    assert len({run.run_id for run in runs}) == 1 and runs[0].project == "p"
    assert json.loads(next(one.value_json for one in runs[0].config.update if one.key == "tuner"))["rank"] == 16
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in one.history.item} for one in records
    ]
    assert_each_step_once(rows)
    assert exit_codes(records) == [1, 0]


@pytest.mark.slow
def test_wandb_takes_its_id_from_the_variable_and_a_stop_is_no_failure(llama, chats, offline_records, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    tunerhub.register("hooks", "stop")(StopOnce)
    with pytest.raises(SystemExit):
        train(llama, chats, STEPS, {"train.hooks.wandb.mode": "offline", "train.hooks.stop": {}})
    records = offline_records()
    assert {one.run.run_id for one in records if one.HasField("run")} == {"chosen"}
    assert exit_codes(records) == [0]


@pytest.mark.parametrize("lost", [0, 1])
def test_wandb_online_gets_again_only_what_never_reached_its_server(llama, chats, monkeypatch, lost):
    import wandb

    rows = []

    def init(**options):
        del rows[len(rows) - lost :]
        calls = {"log": rows.append, "define_metric": lambda *_, **__: None, "finish": lambda exit_code: None}
        return SimpleNamespace(resumed=bool(rows), summary=rows[-1] if rows else {}, **calls)

    monkeypatch.setattr(wandb, "init", init)
    crash_and_resume(llama, chats, {"train.hooks.wandb": {}})
    assert_each_step_once(rows)


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_a_tracker_that_fails_is_one_warning(llama, chats, monkeypatch, capsys, method):
    monkeypatch.setattr(SummaryWriter, method, lambda *_, **__: 1 / 0)
    assert train(llama, chats, STEPS, {"train.hooks.tensorboard": {}}).status == "finished"
    assert capsys.readouterr().err.count("tensorboard failed (ZeroDivisionError") == 1


def test_a_missing_library_is_named_before_training(llama, chats, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(tunerhub.UserError, match="extra `wandb`"):
        train(llama, chats, {"train.hooks.wandb": {}})
