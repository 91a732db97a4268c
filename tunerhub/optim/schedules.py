"""Schedules. Each is a pure function of the step, so there is nothing to save and nothing to get out of step."""

import math
import sys
from typing import Annotated

from pydantic import Field, PositiveInt

from tunerhub.component import Component, Mark

Floor = Annotated[float, Field(ge=0, le=1), Mark.IN_BUNDLE]


class Schedule(Component):
    """How the learning rate moves after the warm-up. Override `decay`, or `after_warmup` to count in steps."""

    kind = "lr_schedulers"

    def factor(self, step: int, total: int, warmup: int) -> float:
        """The share of the peak rate for a step, counted from 1. It is never zero."""
        share = step / warmup if step <= warmup else self.after_warmup(step - warmup - 1, total - warmup)
        return max(share, sys.float_info.epsilon)

    def after_warmup(self, done: int, total: int) -> float:
        return self.decay(done / total)

    def decay(self, progress: float) -> float:
        """`progress` is 0 for the first step after the warm-up, and just short of 1 for the last."""
        raise NotImplementedError


class Constant(Schedule):
    """Stay at the peak rate."""

    def decay(self, progress: float) -> float:
        return 1.0


class Linear(Schedule):
    """Decay along a straight line."""

    class Options(Schedule.Options):
        min_ratio: Floor = 0.0
        """The final rate, as a share of the peak rate."""

    options: Options

    def decay(self, progress: float) -> float:
        return 1 - (1 - self.options.min_ratio) * progress


class Cosine(Linear):
    """Decay along half a cosine wave."""

    def decay(self, progress: float) -> float:
        return super().decay((1 - math.cos(math.pi * progress)) / 2)


class WarmupStableDecay(Linear):
    """Stay at the peak rate, and decay along a straight line at the end."""

    class Options(Linear.Options):
        decay_ratio: Annotated[float, Field(gt=0, le=1), Mark.IN_BUNDLE] = 0.2
        """The share of the steps after the warm-up that decay."""

    options: Options

    def decay(self, progress: float) -> float:
        return super().decay(max(0.0, 1 - (1 - progress) / self.options.decay_ratio))


class Step(Schedule):
    """Multiply the rate by a factor at fixed intervals."""

    class Options(Schedule.Options):
        step_size: Annotated[PositiveInt | None, Mark.IN_BUNDLE] = None
        """Steps between drops, counted from the end of the warm-up; null is a third of the steps."""
        gamma: Annotated[float, Field(gt=0, le=1), Mark.IN_BUNDLE] = 0.1
        """The factor."""

    options: Options

    def after_warmup(self, done: int, total: int) -> float:
        return self.options.gamma ** (done // (self.options.step_size or math.ceil(total / 3)))
