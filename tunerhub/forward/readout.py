"""What is read from the logits at each target, and the scores that a trainer gets of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tunerhub.data.examples import Example, sequences_of


@dataclass(frozen=True)
class Scores:
    """What a trainer builds its loss from."""

    examples: Sequence[Example]
    log_probs: Tensor
    """The log-probability of each target token, example after example, in fp32."""
    router_loss: Tensor | None = None
    hits: Tensor | None = None
    """In an evaluation, 1 for each target that is the likeliest token, and else 0."""
    divergences: Tensor | None = None
    """With a teacher, the divergence from it at each target. `log_probs` then have no gradient."""
    logits: Tensor | None = None
    """For a classifier, its head's outputs in fp32, a row a sequence. `log_probs` are then empty."""

    def by_example(self) -> Sequence[Tensor]:
        return self.log_probs.split([example.targets for example in self.examples])

    def by_side(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """For preference pairs: each one's chosen tokens, and each one's rejected tokens."""
        parts = self.log_probs.split([side.targets for side in sequences_of(self.examples)])
        return parts[::2], parts[1::2]


@dataclass(frozen=True)
class Readout:
    """Reads each target's log-probability. A subclass reads something else."""

    temperature: float = 1.0
    chunk_share: ClassVar[float] = 1.0
    """Of the usual number of logits in a chunk, for one that makes more tensors of that size."""
    examples_at_once: ClassVar[int] = 1024
    """How many an evaluation gives to `for_examples`."""

    def for_examples(self, examples: Sequence[Example]) -> "Readout":
        """The one that serves this rank's passes over these examples."""
        return self

    def inputs(self, examples: Sequence[Example]) -> tuple[Tensor, ...]:
        """What `read` needs besides the targets: tensors with a row for each."""
        return ()

    def read(self, logits: Tensor, targets: Tensor, inputs: Sequence[Tensor], once: bool) -> Tensor:
        """A row a target, which depends on no other. Only its first column may have a gradient.

        `once` promises that the result is differentiated only once, and that the logits may be overwritten.
        """
        return pick(logits if self.temperature == 1 else logits / self.temperature, targets, once)

    def scores(self, examples: Sequence[Example], rows: Tensor, router_loss: Tensor | None = None) -> Scores:
        log_probs, *hits = rows.T.contiguous()  # A strided column is summed in another order than a reference's.
        return Scores(examples, log_probs, router_loss, *hits)


@dataclass(frozen=True)
class _Pooled(Readout):
    """A classifier's rows are its head's outputs, as they are."""

    def scores(self, examples: Sequence[Example], rows: Tensor, router_loss: Tensor | None = None) -> Scores:
        return Scores(examples, rows.new_empty(0), logits=rows)


LOG_PROBS = Readout()
POOLED_LOGITS = _Pooled()


def pick(logits: Tensor, targets: Tensor, once: bool = False) -> Tensor:
    """A row a target: its log-probability, and outside training also whether it is the likeliest token."""
    targets = targets.to(logits.device)[:, None]
    hits = None if torch.is_grad_enabled() else logits.argmax(1, True) == targets
    log_probs = _PickedOnce.apply(logits, targets) if once else logits.log_softmax(1).gather(1, targets)
    return log_probs if hits is None else torch.cat([log_probs, hits], 1)


class _PickedOnce(torch.autograd.Function):
    """The gradient takes the place of the log-probabilities, and on a CPU those take the place of the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        log_probs = torch.log_softmax(logits, 1, out=logits if logits.is_cpu else None)
        context.save_for_backward(log_probs, targets)
        return log_probs.gather(1, targets)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        log_probs, targets = context.saved_tensors
        return log_probs.exp_().mul_(-gradients[0]).scatter_add_(1, targets, gradients[0]), None
