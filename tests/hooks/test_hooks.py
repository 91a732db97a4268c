import io
from pathlib import Path

import pytest
from rich.console import Console
from support import load, metrics, summary, train, weight_gap

import tunerhub
from tunerhub import UserError, console
from tunerhub.training import hook

STEPS = {"train.batch_size": 3, "train.max_steps": 8, "train.lr_scheduler.type": "constant", "train.warmup_steps": 0}
EVERY_STEP = {"train.hooks.evaluation.interval": 1}


def scripted(*values, higher=True):
    """A metric that gives these values in turn."""
    remaining = iter(values)

    @tunerhub.register("metrics", "score")
    class Score(tunerhub.Metric):
        higher_is_better = higher

        def compute(self, evaluation):
            return next(remaining)


def saved_steps():
    return [int(path.name.removeprefix("step-")) for path in sorted(Path("run/checkpoints").iterdir())]


def test_events_come_in_order_and_phases_beat_the_configs_order(llama, chats):
    calls = []
    for name in ("record", "decide", "measure"):
        methods = {
            event: lambda self, run, event=event: calls.append((run.step, event, self.phase))
            for event in ("before_train", "after_step", "after_epoch", "after_eval", "after_train")
        }
        tunerhub.register("hooks", name)(type(name, (tunerhub.Hook,), {"phase": name, **methods}))
    hooks = {"train.hooks": {"record": {}, "decide": {}, "measure": {}}}
    train(llama, chats[:2], hooks, {"train.batch_size": 1}, val=chats[2:3])
    events = ["before_train", "after_step", "after_step", "after_epoch", "after_eval", "after_train"]
    expected = zip([0, 1, 2, 2, 2, 2], events, strict=True)
    assert calls == [(step, event, phase) for step, event in expected for phase in ("measure", "decide", "record")]


def test_a_hook_hears_of_a_failure(llama, chats):
    heard = []

    @tunerhub.register("hooks", "fragile")
    class Fragile(tunerhub.Hook):
        def after_step(self, run):
            raise ZeroDivisionError

        def after_train(self, run):
            heard.append(run.status)

    with pytest.raises(ZeroDivisionError):
        train(llama, chats, {"train.hooks.fragile": {}})
    assert heard == ["failed"] == [summary()["status"]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"interval": 3}, [6, 8]),
        ({"interval": 2, "keep": 3}, [4, 6, 8]),
        ({"interval": "epoch", "keep": None}, [3, 6, 8]),
    ],
)
def test_the_last_checkpoints_are_kept(llama, chats, options, expected):
    train(llama, chats, STEPS, {"train.hooks.checkpoint": options})
    assert saved_steps() == expected


def test_an_interval_may_be_a_time(llama, chats, monkeypatch):
    class Time:
        now = 0

        def monotonic(self):
            return self.now

    @tunerhub.register("hooks", "tick")
    class Tick(tunerhub.Hook):
        phase = "measure"

        def after_step(self, run):
            Time.now += 11 * 60

    monkeypatch.setattr(hook, "time", Time())
    train(llama, chats, STEPS, {"train.hooks": {"tick": {}, "checkpoint": {"interval": "30m", "keep": None}}})
    assert saved_steps() == [3, 6, 8]


@pytest.mark.parametrize(("higher", "best"), [(True, 3), (False, 5)])
def test_the_best_checkpoint_stays_and_becomes_the_model(llama, chats, higher, best):
    scripted(2, float("nan"), 9, 9, 1, 4, 4, 4, higher=higher)
    cfg = {"train.hooks.checkpoint": {"keep": 1, "best": "score"}}
    result = train(llama, chats, STEPS, EVERY_STEP, cfg, val=chats[:2])
    short = train(llama, chats, STEPS, {"train.max_steps": best}, work_dir="short")
    assert (saved_steps(), result.summary["model_step"]) == ([best, 8], best)
    assert result.metrics["eval_loss"] == metrics(key="eval_loss")[best - 1]["eval_loss"]
    assert metrics(key="eval_loss")[1]["eval_score"] is None
    assert weight_gap(load(result.model_dir), load(short.model_dir)) == 0


def test_the_best_value_and_the_patience_survive_a_resume(llama, chats):
    scripted(1, 5, 3, 4, 2, 9)
    cfg = {"train.hooks.checkpoint.best": "eval_score", "train.hooks.early_stop": {"metric": "score"}}
    train(llama, chats, STEPS, EVERY_STEP, cfg, {"train.max_steps": 3}, val=chats[:2])
    result = train(llama, chats, STEPS, EVERY_STEP, cfg, val=chats[:2], resume=True)
    assert (result.steps, result.summary["model_step"], result.status) == (5, 2, "finished")
    assert train(llama, chats, STEPS, EVERY_STEP, cfg, val=chats[:2], resume=True).steps == 5


def test_early_stop_ignores_gains_below_min_delta(llama, chats):
    scripted(1, 2, 2.05, 2.08, 9)
    cfg = {"train.hooks.early_stop": {"metric": "score", "patience": 2, "min_delta": 0.1}}
    result = train(llama, chats, STEPS, EVERY_STEP, cfg, val=chats[:2])
    assert (result.steps, saved_steps()) == (4, [4])
    assert "eval_score has not improved" in result.summary["stop_reason"]


@pytest.mark.parametrize("cfg", [{"train.hooks.early_stop": {}}, {"train.hooks.checkpoint.best": "loss"}])
def test_following_a_metric_that_is_never_computed_is_refused(llama, chats, cfg):
    with pytest.raises(UserError, match="Set --val-data"):
        train(llama, chats, cfg)
    with pytest.raises(UserError, match="evaluation is removed"):
        train(llama, chats, cfg, {"train.hooks.evaluation": None}, val=chats)
    assert not Path("run").exists()


def test_evaluation_runs_each_epoch_and_at_the_end_and_leaves_training_alone(llama, chats):
    cfg = STEPS | {"tuner.dropout": 0.3}
    watched = train(llama, chats, cfg, {"train.hooks.evaluation.at_start": True}, val=chats[:2])
    assert [row["step"] for row in metrics(key="eval_loss")] == [0, 3, 6, 8]
    assert weight_gap(load(watched.model_dir), load(train(llama, chats, cfg, work_dir="other").model_dir)) == 0
    assert metrics("other", "eval_loss") == []


def test_a_pipe_gets_plain_lines_and_the_file_gets_rows(llama, chats, capsys):
    capsys.readouterr()
    train(llama, chats, STEPS, {"train.hooks.logging.interval": 3})
    out, err = capsys.readouterr()
    assert [line.split()[1] for line in err.splitlines() if line.startswith("step ")] == ["3/8", "6/8", "8/8"]
    assert not out and "\x1b" not in err and "\r" not in err
    assert [list(row) for row in metrics()] == [["step", "epoch", "loss", "lr", "grad_norm", "tokens_per_second"]] * 3


def test_a_terminal_gets_a_bar(llama, chats, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "stderr", Console(file=io.StringIO(), force_terminal=True, width=100))
    train(llama, chats, STEPS)
    last = console.stderr.file.getvalue().splitlines()[-2]
    assert all(part in last for part in ("8/8", "━", f"loss {metrics()[-1]['loss']:.4f}", "tokens/s", "left"))


def test_the_step_at_which_a_hook_stops_the_run_is_logged_evaluated_and_saved(llama, chats):
    @tunerhub.register("hooks", "enough")
    class Enough(tunerhub.Hook):
        def after_step(self, run):
            if run.step == 4:
                run.stop("enough")

    train(llama, chats, STEPS, {"train.hooks": {"enough": {}, "logging": {"interval": 3}}}, val=chats[:2])
    assert [[row["step"] for row in metrics(key=key)] for key in ("loss", "eval_loss")] == [[3, 4], [3, 4]]
    assert saved_steps() == [4]


def test_a_best_that_a_plugin_marked_survives_a_resume(llama, chats):
    @tunerhub.register("hooks", "favourite")
    class Favourite(tunerhub.Hook):
        def after_step(self, run):
            run.save_checkpoint(best=run.step == 2)

    train(llama, chats, STEPS, {"train.hooks.favourite": {}, "train.max_steps": 5})
    assert train(llama, chats, STEPS, {"train.hooks.favourite": {}}, resume=True).summary["model_step"] == 2


def test_a_former_best_is_named_and_kept_when_a_resume_stops_following_its_metric(llama, chats, capsys):
    scripted(1, 5, 3)
    cfg = STEPS | EVERY_STEP | {"train.hooks.checkpoint.keep": 1}
    train(llama, chats, cfg, {"train.hooks.checkpoint.best": "score", "train.max_steps": 3}, val=chats[:2])
    cfg |= {"train.hooks.checkpoint.best": None}
    assert train(llama, chats, cfg, val=chats[:2], resume=True).summary["model_step"] == 8
    assert saved_steps() == [2, 8] and "the best was chosen by score, but no longer is" in capsys.readouterr().err
