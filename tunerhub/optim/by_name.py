"""torch's other optimizers and schedulers, by their class names."""

import inspect
import warnings
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn

from tunerhub import console
from tunerhub.component import Mark
from tunerhub.errors import UserError, cause, suggest
from tunerhub.optim.optimizers import Optimizer
from tunerhub.optim.schedules import Schedule, Timeline

_OPTIMIZERS = Literal["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop"]
_SCHEDULERS = Literal[
    "ConstantLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
]

_UNUSABLE = ("capturable", "differentiable", "maximize")


class TorchOptimizer(Optimizer):
    """A class of torch.optim. `type: Adam` is short for `{type: torch, name: Adam}`, with its arguments beside it."""

    class Options(Optimizer.Options):
        name: Annotated[_OPTIMIZERS, Mark.IN_BUNDLE] = "Adam"
        """The class."""
        arguments: Annotated[dict[str, Any], Mark.IN_BUNDLE] = Field(default_factory=dict)
        """Its arguments other than lr and weight_decay."""

        @model_validator(mode="after")
        def _usable(self) -> Self:
            _check_arguments(getattr(torch.optim, self.name), self.arguments, lambda: self.make([_weight()]))
            return self

        def make(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
            decay = {"weight_decay": self.weight_decay} if self.weight_decay or self.name != "Rprop" else {}
            rate = 1.0 if self.lr == "auto" else self.lr
            return getattr(torch.optim, self.name)(parameters, lr=rate, **decay, **self.arguments)

    options: Options

    @property
    def elementwise(self) -> bool:  # type: ignore[override]
        return self.options.name != "Muon"

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        try:
            return self.options.make(parameters)
        except ValueError as error:
            raise UserError(
                f"train.optimizer: {self.options.name} can't train these weights ({cause(error)})."
            ) from None


class TorchSchedule(Schedule):
    """The rates of a class of torch.optim.lr_scheduler. `type: LinearLR` is short for this, at a pace of epoch."""

    class Options(Schedule.Options):
        name: Annotated[_SCHEDULERS, Mark.IN_BUNDLE] = "LinearLR"
        """The class."""
        arguments: Annotated[dict[str, Any], Mark.IN_BUNDLE] = Field(default_factory=dict)
        """Its arguments. Only the rate follows it, never the momentum."""
        pace: Annotated[Literal["epoch"] | Annotated[PositiveInt, Field(le=4096)], Mark.IN_BUNDLE] = 1
        """How many of its steps an update counts for, or epoch for one step an epoch."""

        @model_validator(mode="after")
        def _usable(self) -> Self:
            _check_arguments(getattr(torch.optim.lr_scheduler, self.name), self.arguments, lambda: self.rates(1.0, 2))
            return self

        def rates(self, peak: float, count: int) -> list[float]:
            optimizer = torch.optim.SGD([_weight()], peak, momentum=0.9)
            scheduler = getattr(torch.optim.lr_scheduler, self.name)(optimizer, **self.arguments)
            rates = [float(optimizer.param_groups[0]["lr"])]
            with warnings.catch_warnings(action="ignore"):  # Of stepping a scheduler without its optimizer.
                while len(rates) < min(count, getattr(scheduler, "total_steps", count)):
                    scheduler.step()
                    rates.append(float(optimizer.param_groups[0]["lr"]))
            return rates

    options: Options

    def fit(self, timeline: Timeline) -> None:
        super().fit(timeline)
        count = self._ticks(timeline.decaying - 1) + 1
        self._rates = self.options.rates(timeline.peak_rate, count)
        if len(self._rates) < count:
            console.warn(
                f"train.lr_scheduler: {self.options.name} ends before the run does, and its last rate then holds."
            )

    def after_warmup(self, done: int, total: int) -> float:
        return self._rates[min(self._ticks(done), len(self._rates) - 1)] / self.timeline.peak_rate

    def _ticks(self, done: int) -> int:
        return done // self.timeline.steps_per_epoch if self.options.pace == "epoch" else done * self.options.pace


def _weight() -> nn.Parameter:
    return nn.Parameter(torch.zeros(1, 1))


def _check_arguments(cls: type, arguments: dict[str, Any], make: Callable[[], object]) -> None:
    known = [key for key in list(inspect.signature(cls).parameters)[1:] if key not in _UNUSABLE]
    for key in arguments:
        if key not in known:
            raise ValueError(f"{cls.__name__} has no usable argument {key!r}. {suggest(key, known)}")
    try:
        make()
    except Exception as error:
        raise ValueError(f"{cls.__name__} refuses its arguments ({cause(error)}).") from None
