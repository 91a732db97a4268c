"""Deciding when a checkpoint is saved, and which ones stay."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import PositiveInt

from tunerhub import console
from tunerhub.component import Mark
from tunerhub.hooks.best_metric import Best, MetricName
from tunerhub.training.hook import Clock, Hook, Interval
from tunerhub.training.run import Run


class Checkpointing(Hook):
    """Save a checkpoint at an interval and after the last step, keeping the latest few and the best."""

    class Options(Hook.Options):
        interval: Annotated[Interval | None, Mark.IN_BUNDLE] = 200
        """A number of steps, `epoch`, or a time such as 30m. null saves only the last and the best."""
        keep: PositiveInt | None = 2
        """How many of the latest checkpoints stay; null keeps all."""
        best: MetricName | None = None
        """A metric. The checkpoint that is best by it stays too, and its weights become model/."""

    options: Options
    outdated: str | None = None
    """The metric that chose the best before this resume, if it is another now."""

    @cached_property
    def best(self) -> Best | None:
        return Best(self.options.best) if self.options.best else None

    def watches(self) -> list[str]:
        return [self.best.name] if self.best else []

    def before_train(self, run: Run) -> None:
        self.clock = Clock(self.options.interval or run.total_steps)
        run.keep_checkpoints = self.options.keep
        step = run.state.best_step
        if self.outdated and step:
            console.warn(f"the best was chosen by {self.outdated}, but no longer is. Step {step}'s checkpoint stays.")
            run.state.former_bests.append(step)
            run.state.best_step = None

    def after_step(self, run: Run) -> None:
        if self.clock.is_due(run):
            run.save_checkpoint()

    def after_eval(self, run: Run) -> None:
        if self.best and self.best.improved_by(run.metrics):
            run.save_checkpoint(best=True)

    def after_last_step(self, run: Run) -> None:
        run.save_checkpoint()

    def state_dict(self) -> dict[str, Any]:
        return self.best.state() if self.best else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.outdated = None if self.best and self.best.restore(state) else state.get("metric")
