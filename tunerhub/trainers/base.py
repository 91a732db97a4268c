"""The base class of trainers, and the one module whose forward pass computes a loss."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from tunerhub.component import Component
from tunerhub.data.examples import Example
from tunerhub.data.packing import Batch
from tunerhub.models.scorer import Scorer, Scores
from tunerhub.tuners.base import Tuner


class Trainer(Component):
    """Says what the loss is. An update minimises the sum of `loss` over its micro-batches, divided by `count`."""

    kind = "trainers"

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


class Output(NamedTuple):
    loss: Tensor
    scores: Scores


class Objective(nn.Module):
    """An engine wraps this module, so it sees every use of a weight, the head's included."""

    def __init__(self, scorer: Scorer, trainer: Trainer) -> None:
        super().__init__()
        self.scorer, self.trainer = scorer, trainer

    def forward(self, batch: Batch) -> Output:
        scores = self.scorer(batch)
        loss = self.trainer.loss(scores)
        if scores.router_loss is not None and self.scorer.training:
            loss = loss + self.trainer.options.router_loss * self.trainer.count(batch.examples) * scores.router_loss
        return Output(loss, scores)
