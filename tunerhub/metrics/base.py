"""The base class of metrics, and what they are computed from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tunerhub.component import Component
from tunerhub.data.examples import Example


@dataclass(frozen=True)
class Evaluation:
    """One pass over the validation data."""

    loss: float
    """The trainer's loss, as a mean over the whole set."""
    examples: Sequence[Example]
    log_probs: Sequence[Tensor]
    """For each example, the log-probability of each of its target tokens."""


class Metric(Component):
    kind = "metrics"
    higher_is_better: ClassVar[bool] = True

    def compute(self, evaluation: Evaluation) -> float:
        raise NotImplementedError
