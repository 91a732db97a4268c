"""Schedules. Each is a pure function of the step, so there is nothing to save and nothing to get out of step."""

import math
import sys
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat

from tunerhub import console
from tunerhub.component import Component, Mark
from tunerhub.config.schema import TrainOptions, WarmupCurve
from tunerhub.config.spans import Span, in_steps
from tunerhub.errors import UserError

Floor = Annotated[float, Field(ge=0, le=1), Mark.IN_BUNDLE]


@dataclass(frozen=True)
class Timeline:
    """The run that a schedule is for."""

    total: int
    warmup: int = 0
    curve: WarmupCurve | None = None
    steps_per_epoch: int = 1
    peak_rate: float = 1.0
    starts_at_zero: bool = False
    """Whether the warm-up is one step later, as in transformers."""

    @classmethod
    def of(cls, options: TrainOptions, total: int, steps_per_epoch: int) -> Self:
        as_transformers = options.warmup_as_transformers
        if as_transformers and options.warmup_curve:
            raise UserError(
                "train.warmup_as_transformers and train.warmup_curve each say how the rate rises. Set the first to "
                "false, or the second to null."
            )
        # In floats, which transformers uses, 0.07 * 100 rounds up to 8.
        share = math.ceil((options.warmup_ratio if as_transformers else Fraction(str(options.warmup_ratio))) * total)
        warmup = share if options.warmup_steps is None else in_steps(options.warmup_steps, steps_per_epoch)
        if warmup > total:
            console.warn(f"train.warmup_steps is more than the run's {total}, so the rate never peaks.")
        peak_rate = getattr(options.optimizer.options, "lr", 1.0)
        return cls(total, warmup, options.warmup_curve, steps_per_epoch, peak_rate, as_transformers)

    @property
    def decaying(self) -> int:
        """How many steps follow the schedule. Under a warm-up curve, all do."""
        return self.total if self.curve else self.total - self.warmup


class Schedule(Component):
    """How the learning rate moves after the warm-up. Override `decay`, or `after_warmup` to count in steps."""

    kind = "lr_schedulers"

    def fit(self, timeline: Timeline) -> None:
        """Called once, before any weights load."""
        self.timeline = timeline

    def factor(self, step: int) -> float:
        """The share of the peak rate for a step, counted from 1. Only `starts_at_zero` makes it zero."""
        warmup, curve, decaying = self.timeline.warmup, self.timeline.curve, self.timeline.decaying
        if self.timeline.starts_at_zero and step <= warmup:
            return (step - 1) / warmup
        if curve:
            share = self.after_warmup(step - 1, decaying)
            if step <= warmup:
                share *= _rise(curve, (step - 1) / warmup)
        else:
            share = step / warmup if step <= warmup else self.after_warmup(step - warmup - 1, decaying)
        return max(share, sys.float_info.epsilon)

    def after_warmup(self, done: int, total: int) -> float:
        return self.decay(done / total)

    def decay(self, progress: float) -> float:
        """`progress` is 0 for the first step after the warm-up, and just short of 1 for the last."""
        raise NotImplementedError


def _rise(curve: WarmupCurve, progress: float) -> float:
    if curve.shape == "linear":
        return 1 - (1 - progress) * (1 - curve.start)
    return curve.start ** (1 - progress) if curve.shape == "exponential" else curve.start


class Constant(Schedule):
    """Stay at the peak rate."""

    def decay(self, progress: float) -> float:
        return 1.0


class Linear(Schedule):
    """Decay along a straight line."""

    class Options(Schedule.Options):
        min_ratio: Floor = 0.0
        """The final rate, as a share of the peak rate."""
        min_lr: Annotated[NonNegativeFloat | None, Mark.IN_BUNDLE] = None
        """The final rate itself. Wins over min_ratio when set."""

    options: Options

    def decay(self, progress: float) -> float:
        floor = self.options.min_ratio if self.options.min_lr is None else self.options.min_lr / self.timeline.peak_rate
        return 1 - (1 - floor) * progress


class Cosine(Linear):
    """Decay along half a cosine wave."""

    class Options(Linear.Options):
        length: Annotated[Span | None, Mark.IN_BUNDLE] = None
        """The steps or epochs that the half wave takes, if the run is to end before it does."""

    options: Options

    def fit(self, timeline: Timeline) -> None:
        super().fit(timeline)
        self._length = in_steps(self.options.length or 0, timeline.steps_per_epoch)
        if 0 < self._length < timeline.decaying:
            console.note(
                f"the cosine's length (T_max) is {self._length} steps, after which the rate would rise again; "
                f"it is stretched to the run's {timeline.decaying}."
            )

    def after_warmup(self, done: int, total: int) -> float:
        return self.decay(done / max(total, self._length))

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
        step_size: Annotated[Span | None, Mark.IN_BUNDLE] = None
        """Steps or epochs between drops, counted from the end of the warm-up; null is a third of the steps."""
        gamma: Annotated[float, Field(gt=0, le=1), Mark.IN_BUNDLE] = 0.1
        """The factor."""

    options: Options

    def after_warmup(self, done: int, total: int) -> float:
        size = in_steps(self.options.step_size or math.ceil(total / 3), self.timeline.steps_per_epoch)
        return self.options.gamma ** (done // size)
