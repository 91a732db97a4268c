"""The real libraries, writing to the disk and reading back."""

import json
import sys
from pathlib import Path

import pytest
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


def crash_and_resume(llama, chats, hook):
    tunerhub.register("hooks", "crash")(CrashOnce)
    with pytest.raises(tunerhub.RunError):
        train(llama, chats, STEPS, hook, {"train.hooks.crash": {}}, val=chats)
    train(llama, chats, STEPS, hook, val=chats, resume=True)


def test_tensorboard_has_each_step_once_after_a_crash(llama, chats):
    crash_and_resume(llama, chats, {"train.hooks.tensorboard": {}})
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


@pytest.mark.slow
def test_wandb_gets_the_numbers_and_the_config_in_one_run(llama, chats, monkeypatch, tmp_path):
    import wandb

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": tmp_path,
        "DATA_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    try:
        crash_and_resume(llama, chats, {"train.hooks.wandb": {"project": "p", "mode": "offline"}})
    finally:
        wandb.teardown()
    records = [one for path in sorted(Path("run/wandb").glob("offline-*/*.wandb")) for one in wandb_records(path)]
    runs = [one.run for one in records if one.HasField("run")]
    assert len({run.run_id for run in runs}) == 1 and runs[0].project == "p"
    assert json.loads(next(one.value_json for one in runs[0].config.update if one.key == "tuner"))["rank"] == 16
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in one.history.item} for one in records
    ]
    for tag, key in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        assert {row["step"]: row[tag] for row in rows if tag in row} == {
            row["step"]: row[key] for row in metrics(key=key)
        }


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_a_tracker_that_fails_is_one_warning(llama, chats, monkeypatch, capsys, method):
    monkeypatch.setattr(SummaryWriter, method, lambda *_, **__: 1 / 0)
    assert train(llama, chats, STEPS, {"train.hooks.tensorboard": {}}).status == "finished"
    assert capsys.readouterr().err.count("tensorboard failed (ZeroDivisionError") == 1


def test_a_missing_library_is_named_before_training(llama, chats, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(tunerhub.UserError, match="extra `wandb`"):
        train(llama, chats, {"train.hooks.wandb": {}})
