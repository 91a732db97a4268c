"""Finishing a run that no longer improves."""

from functools import cached_property
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from tunerhub.hooks.best_metric import Best, MetricName
from tunerhub.training.hook import Hook
from tunerhub.training.run import Run


class EarlyStop(Hook):
    """Finish the run when a metric has stopped improving."""

    phase = "decide"

    class Options(Hook.Options):
        metric: MetricName = "loss"
        """The validation metric to follow."""
        patience: PositiveInt = 3
        """How many evaluations in a row may fail to improve before the run finishes."""
        min_delta: NonNegativeFloat = 0.0
        """A gain must be larger than this to count."""

    options: Options
    misses = 0

    @cached_property
    def best(self) -> Best:
        return Best(self.options.metric, self.options.min_delta)

    def watches(self) -> list[str]:
        return [self.options.metric]

    def after_eval(self, run: Run) -> None:
        self.misses = 0 if self.best.improved_by(run.metrics) else self.misses + 1
        if self.misses >= self.options.patience:
            run.stop(f"eval_{self.options.metric} has not improved in {self.misses} evaluations")

    def state_dict(self) -> dict[str, Any]:
        return self.best.state() | {"misses": self.misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.misses = state["misses"] if self.best.restore(state) else 0
