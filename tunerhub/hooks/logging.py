"""metrics.jsonl, and progress: a bar on a terminal or in a notebook, and plain lines in a pipe."""

import datetime
import time
from typing import Annotated

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from tunerhub import console
from tunerhub.component import Mark
from tunerhub.runs.state import Update
from tunerhub.training.hook import Clock, Hook, Interval
from tunerhub.training.run import Run

_SHARES = ("truncated", "tied_groups", "clipped")


class Logging(Hook):
    """Write metrics.jsonl and show progress."""

    class Options(Hook.Options):
        interval: Annotated[Interval, Mark.IN_BUNDLE] = 1
        """A number of steps, `epoch`, or a time such as 30s. Evaluations are always written."""

    options: Options
    bar: Progress | None = None
    logged = 0
    headline = description = ""

    def before_train(self, run: Run) -> None:
        self.clock = Clock(self.options.interval)
        self.first_step = run.step
        self.started = time.monotonic()
        if run.metrics and not run.state.owes_evaluation:  # That one is followed by after_eval.
            self.after_eval(run)
        if run.is_main and (console.stderr.is_terminal or console.stderr.is_jupyter):
            columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(24), TextColumn("{task.description}")
            self.bar = Progress(*columns, console=console.stderr, redirect_stdout=False, refresh_per_second=2)
            self.task = self.bar.add_task("", total=run.total_steps, completed=run.step)
            self.bar.start()
            console.show_counts_with(self._show_count)

    def after_step(self, run: Run) -> None:
        if self.bar and run.update:
            self.headline = _headline(run, run.update)
            self.description = f"{self.headline}  {self._pace(run)}"
            self.bar.update(self.task, completed=run.step, description=self.description)
        if self.clock.is_due(run) or run.is_over:
            self._log(run)

    def after_last_step(self, run: Run) -> None:
        if self.logged != run.step:
            self._log(run)

    def after_eval(self, run: Run) -> None:
        row = {f"eval_{name}": value for name, value in run.metrics.items()}
        run.folder.append_metrics({"step": run.step} | row)
        if _has_rewards(run):
            row.pop("eval_loss", None)
        numbers = "  ".join(f"{name} {value:.4f}" for name, value in row.items())
        console.say(f"step {run.step}/{run.total_steps}  {numbers}")

    def after_train(self, run: Run) -> None:
        if self.bar:
            console.show_counts_with(None)
            self.bar.stop()

    def _show_count(self, count: str) -> None:
        assert self.bar is not None
        self.bar.update(self.task, description=f"{self.headline}  {count}".strip() if count else self.description)

    def _log(self, run: Run) -> None:
        self.logged = run.step
        update = run.update
        assert update is not None
        run.folder.append_metrics(update.row())
        if not self.bar:
            optimizing = [f"lr {update.lr:.3g}", f"grad_norm {update.grad_norm:.3g}"]
            unsaid = ("reward", "reward_std") if _has_rewards(run) else ()
            measures = [_measure(name, value) for name, value in update.measures.items() if name not in unsaid]
            numbers = measures + optimizing if _has_rewards(run) else optimizing + measures
            step = f"step {run.step}/{run.total_steps}"
            console.say("  ".join([step, _headline(run, update), *numbers, self._pace(run)]))

    def _pace(self, run: Run) -> str:
        assert run.update is not None
        seconds = (time.monotonic() - self.started) / (run.step - self.first_step)
        left = datetime.timedelta(seconds=round(seconds * (run.total_steps - run.step)))
        return f"{run.update.tokens_per_second:,.0f} tokens/s  {left} left"


def _has_rewards(run: Run) -> bool:
    """The loss of such a trainer says nothing about its progress."""
    return "reward" in run.executor.trainer.metrics


def _headline(run: Run, update: Update) -> str:
    if _has_rewards(run) and "reward" in update.measures:
        return f"reward {update.measures['reward']:.4f}"
    return f"loss {update.loss:.4f}"


def _measure(name: str, value: float) -> str:
    if name in _SHARES:
        return f"{name} {value:.0%}"
    if name in ("kl", "sampler_gap"):  # They are often far below 0.001.
        return f"{name} {value:.3g}"
    return f"{name} {value:.1f}" if name == "completion_length" else f"{name} {value:.3f}"
