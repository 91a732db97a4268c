"""The base class of trainers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from tunerhub.component import Component
from tunerhub.data.examples import Example
from tunerhub.forward.scorer import Scores
from tunerhub.models.parts import HeadKind
from tunerhub.tuners.base import Tuner

Score = Callable[[Sequence[Example]], Sequence[Tensor]]
"""For each example, the log-probabilities of its target tokens, without dropout or gradients."""


class Trainer(Component):
    """Says what the loss is. An update minimises the sum of `loss` over its micro-batches, divided by `count`."""

    kind = "trainers"
    compares: ClassVar[bool] = False
    """Whether its examples are preference pairs."""
    extras: ClassVar[tuple[str, ...]] = ()
    """The extras that it reads of every example."""
    preprocessor: ClassVar[str | None] = None
    """What `preprocessor.type: auto` comes to. By default that is `preference` for pairs, and else stays `auto`."""
    heads: ClassVar[tuple[HeadKind, ...]] = ("causal", "seq2seq")
    """The kinds of model that it can train."""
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

    @property
    def needs_reference(self) -> bool:
        """Whether its loss depends on the model as the run began. `eval` then opens that too, for `prepare`."""
        return type(self).prepare is not Trainer.prepare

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
