"""The base class of metrics, and what they are computed from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from torch import Tensor

from tunerhub.component import Component
from tunerhub.data.examples import Example
from tunerhub.models.labels import Labels, Problem


class Answer(NamedTuple):
    """What the model said when asked for an example's last answer. Texts have no stop token or outer white space."""

    example: int
    """The index among the examples."""
    prompt: str
    """As the model read it, in its template."""
    reference: str
    prediction: str
    finished: bool
    """False if the limit on new tokens ended it."""


@dataclass(frozen=True)
class Evaluation:
    """One pass over the validation data."""

    loss: float
    """The trainer's loss, as a mean over the whole set. It may be NaN if no metric sets `reads_trainer`."""
    examples: Sequence[Example]
    """Of preference pairs, the chosen sides."""
    log_probs: Sequence[Tensor]
    """For each example, the log-probability of each of its target tokens."""
    hits: Sequence[Tensor] = ()
    """For each example, whether each of its target tokens was the likeliest."""
    answers: Sequence[Answer] = ()
    """For metrics that set `generates`."""
    rejected_log_probs: Sequence[Tensor] = ()
    measures: Mapping[str, float] = field(default_factory=dict)
    """What else the trainer measures, as means over the whole set."""
    logits: Sequence[Tensor] = ()
    """For a classifier, each example's outputs. It has no `log_probs`."""
    labels: Labels | None = None
    """What those stand for. An example's own label is in its `extras`."""


class Metric(Component):
    kind = "metrics"
    higher_is_better: ClassVar[bool] = True
    generates: ClassVar[bool] = False
    """Whether it reads `Evaluation.answers`. They are generated once for all such metrics."""
    compares: ClassVar[bool] = False
    """Whether it needs preference pairs."""
    reads_trainer: ClassVar[bool] = True
    """Whether it reads `Evaluation.loss` or `measures`. If no metric does, `eval` loads no reference for DPO."""
    problems: ClassVar[tuple[Problem, ...]] = ()
    """For a metric of classifiers, which reads `Evaluation.logits`: those that it can measure."""

    def compute(self, evaluation: Evaluation) -> float:
        raise NotImplementedError
