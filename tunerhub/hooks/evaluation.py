"""Evaluating during training."""

from typing import Annotated

from pydantic import Field

from tunerhub.component import Mark
from tunerhub.hooks.watching import MetricName
from tunerhub.loop.hook import Clock, Hook, Interval
from tunerhub.loop.run import Run


class Evaluating(Hook):
    """Evaluate at an interval and after the last step. Idle without validation data."""

    phase = "measure"

    class Options(Hook.Options):
        interval: Annotated[Interval, Mark.IN_BUNDLE] = "epoch"
        """A number of steps, `epoch`, or a time such as 30m."""
        metrics: list[MetricName] = Field(default=["loss"])
        """Registered metrics. The loss is always among them."""
        at_start: bool = False
        """Also evaluate before the first step, as step 0."""

    options: Options

    def before_train(self, run: Run) -> None:
        self.clock = Clock(self.options.interval)
        if self.options.at_start and run.step == 0:
            self._evaluate(run)

    def after_step(self, run: Run) -> None:
        if self.clock.is_due(run):
            self._evaluate(run)

    def after_last_step(self, run: Run) -> None:
        self._evaluate(run)  # If this step has been evaluated, nothing is computed again.

    def _evaluate(self, run: Run) -> None:
        if run.data.val is not None:
            run.evaluate(self.options.metrics)
