"""metrics.jsonl, and progress: a bar on a terminal or in a notebook, and plain lines in a pipe."""

import datetime
import time
from typing import Annotated

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from tunerhub import console
from tunerhub.component import Mark
from tunerhub.training.hook import Clock, Hook, Interval
from tunerhub.training.run import Run


class Logging(Hook):
    """Write metrics.jsonl and show progress."""

    class Options(Hook.Options):
        interval: Annotated[Interval, Mark.IN_BUNDLE] = 1
        """A number of steps, `epoch`, or a time such as 30s. Evaluations are always written."""

    options: Options
    bar: Progress | None = None
    logged = 0

    def before_train(self, run: Run) -> None:
        self.clock = Clock(self.options.interval)
        self.first_step = run.step
        self.started = time.monotonic()
        if run.metrics:
            self.after_eval(run)
        if run.is_main and (console.stderr.is_terminal or console.stderr.is_jupyter):
            columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(24), TextColumn("{task.description}")
            self.bar = Progress(*columns, console=console.stderr, redirect_stdout=False, refresh_per_second=2)
            self.task = self.bar.add_task("", total=run.total_steps, completed=run.step)
            self.bar.start()

    def after_step(self, run: Run) -> None:
        if self.bar and run.update:
            self.bar.update(self.task, completed=run.step, description=f"loss {run.update.loss:.4f}  {self._pace(run)}")
        if self.clock.is_due(run) or run.is_over:
            self._log(run)

    def after_last_step(self, run: Run) -> None:
        if self.logged != run.step:
            self._log(run)

    def after_eval(self, run: Run) -> None:
        row = {f"eval_{name}": value for name, value in run.metrics.items()}
        run.folder.append_metrics({"step": run.step} | row)
        numbers = "  ".join(f"{name} {value:.4f}" for name, value in row.items())
        console.say(f"step {run.step}/{run.total_steps}  {numbers}")

    def after_train(self, run: Run) -> None:
        if self.bar:
            self.bar.stop()

    def _log(self, run: Run) -> None:
        self.logged = run.step
        update = run.update
        assert update is not None
        run.folder.append_metrics(update.row())
        if not self.bar:
            numbers = f"loss {update.loss:.4f}  lr {update.lr:.3g}  grad_norm {update.grad_norm:.3g}"
            numbers += "".join(f"  {name} {value:.3f}" for name, value in update.measures.items())
            console.say(f"step {run.step}/{run.total_steps}  {numbers}  {self._pace(run)}")

    def _pace(self, run: Run) -> str:
        assert run.update is not None
        seconds = (time.monotonic() - self.started) / (run.step - self.first_step)
        left = datetime.timedelta(seconds=round(seconds * (run.total_steps - run.step)))
        return f"{run.update.tokens_per_second:,.0f} tokens/s  {left} left"
