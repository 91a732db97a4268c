"""Evaluating during training."""

from typing import Annotated

from pydantic import Field, PositiveInt

from tunerhub.component import Mark
from tunerhub.config.schema import Settings
from tunerhub.distributed import ranks
from tunerhub.errors import RunError
from tunerhub.hooks.best_metric import MetricName
from tunerhub.preprocessors.pipeline import Data
from tunerhub.training.evaluation import check_metrics
from tunerhub.training.hook import Clock, Hook, Interval
from tunerhub.training.run import Run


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
        max_new_tokens: PositiveInt | None = None
        """The most tokens in a generated answer; null is twice the longest reference."""

    options: Options

    def check(self, settings: Settings, data: Data) -> None:
        if data.val is not None:
            check_metrics(self.options.metrics, data.val, settings, data.labels)

    def before_train(self, run: Run) -> None:
        self.clock = Clock(self.options.interval)
        if (self.options.at_start and run.step == 0) or run.state.owes_evaluation:
            self._evaluate(run)

    def after_step(self, run: Run) -> None:
        if self.clock.is_due(run):
            self._evaluate_step(run)

    def after_last_step(self, run: Run) -> None:
        self._evaluate_step(run)  # If this step has been evaluated, nothing is computed again.

    def _evaluate(self, run: Run) -> None:
        if run.data.val is not None:
            run.evaluate(self.options.metrics, self.options.max_new_tokens)

    def _evaluate_step(self, run: Run) -> None:
        try:
            if not run.failure:
                self._evaluate(run)
        except RunError as error:  # Such as a reward's. The steps so far need not be made again.
            if not ranks.is_on_all(error):
                raise
            run.failure = error
            run.state.owes_evaluation = True
