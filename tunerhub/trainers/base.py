"""The base class of trainers, and the one module whose forward pass computes a loss."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from tunerhub.component import Component
from tunerhub.data.examples import Example
from tunerhub.data.packing import Batch
from tunerhub.forward.scorer import Scorer, Scores
from tunerhub.tuners.base import Tuner

Score = Callable[[Sequence[Example]], Sequence[Tensor]]
"""For each example, the log-probabilities of its target tokens, without dropout or gradients."""


class Trainer(Component):
    """Says what the loss is. An update minimises the sum of `loss` over its micro-batches, divided by `count`."""

    kind = "trainers"
    compares: ClassVar[bool] = False
    """Whether its examples are preference pairs."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """Registered metrics that every evaluation computes."""

    class Options(Component.Options):
        router_loss: NonNegativeFloat = 0.0
        """The weight of a mixture of experts' balancing loss. It depends on how an update is cut into passes."""

    options: Options

    @classmethod
    def learning_rate(cls, tuner: type[Tuner]) -> float:
        """What `lr: auto` comes to."""
        return tuner.learning_rate

    def count(self, examples: Sequence[Example]) -> int:
        """How many terms the loss of these examples has: by default their target tokens."""
        return sum(example.targets for example in examples)

    def loss(self, scores: Scores) -> Tensor:
        """The sum, never the mean, of the loss's terms in one micro-batch."""
        raise NotImplementedError

    def measure(self, scores: Scores) -> dict[str, Tensor]:
        """Other sums over a micro-batch. They are divided by `count` as the loss is, and logged."""
        return {}

    def prepare(self, examples: Iterable[Example], score: Score) -> None:
        """Called on every start, after `load_state_dict`, while the model has the weights that the run began with.

        `examples` are all that the run has still to see. Every rank must make the same calls of `score`.
        """

    def state_dict(self) -> dict[str, Tensor]:
        """What a checkpoint keeps."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state_dict` gave."""


class Output(NamedTuple):
    loss: Tensor
    measures: dict[str, Tensor]


class Objective(nn.Module):
    """An engine wraps this module, so it sees every use of a weight, the head's included."""

    def __init__(self, scorer: Scorer, trainer: Trainer) -> None:
        super().__init__()
        self.scorer, self.trainer = scorer, trainer

    def forward(self, batch: Batch) -> Output:
        return self.judge(self.scorer(batch))

    def judge(self, scores: Scores) -> Output:
        loss = self.trainer.loss(scores)
        if scores.router_loss is not None and self.scorer.training:
            loss = loss + self.trainer.options.router_loss * self.trainer.count(scores.examples) * scores.router_loss
        with torch.no_grad():
            return Output(loss, self.trainer.measure(scores))
