"""Reading the divergence from a teacher, a chunk of the head at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Protocol

import torch
from torch import Tensor

from tunerhub.data.examples import Example
from tunerhub.forward.readout import Readout, Scores, pick

Kind = Literal["forward", "reverse", "jsd"]


class Teacher(Protocol):
    tokens: int
    """How many the tokenizer has. Either model may have more rows, as padding."""
    rows: int

    def states(self, examples: Sequence[Example]) -> dict[Example, Tensor]:
        """For each example, what the teacher's head reads before each target."""

    def logits(self, states: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Divergence(Readout):
    teacher: Teacher
    kind: Kind
    states: Mapping[Example, Tensor] = field(default_factory=dict)
    chunk_share: ClassVar[float] = 0.5
    examples_at_once: ClassVar[int] = 64

    def for_examples(self, examples: Sequence[Example]) -> Readout:
        """The teacher goes first, in passes of its own, so its activations and the student's never add up."""
        return replace(self, states=self.teacher.states(examples))

    def inputs(self, examples: Sequence[Example]) -> tuple[Tensor, ...]:
        return (torch.cat([self.states[example] for example in examples]),)

    def read(self, logits: Tensor, targets: Tensor, inputs: Sequence[Tensor], once: bool) -> Tensor:
        picked = pick(logits.detach(), targets)
        taught = self.teacher.logits(inputs[0]).to(logits.device)
        width = logits.shape[1] if logits.shape == taught.shape else self.teacher.tokens
        student, teacher = self._log_probs(logits[:, :width]), self._log_probs(taught[:, :width])
        del taught
        return torch.cat([divergence(student, teacher, self.kind)[:, None], picked], 1)

    def scores(self, examples: Sequence[Example], rows: Tensor, router_loss: Tensor | None = None) -> Scores:
        return replace(super().scores(examples, rows[:, 1:].detach(), router_loss), divergences=rows[:, 0])

    def _log_probs(self, logits: Tensor) -> Tensor:
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(1)


def divergence(student: Tensor, teacher: Tensor, kind: Kind) -> Tensor:
    """For each row of two sets of log-probabilities."""
    if kind == "forward":
        return _kl(teacher, student)
    if kind == "reverse":
        return _kl(student, teacher)
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (_kl(teacher, mixture) + _kl(student, mixture)) / 2


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)
