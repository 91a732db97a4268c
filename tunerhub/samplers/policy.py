"""What a trainer and its sampler may ask of the model in training."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from tunerhub.data.examples import Example
from tunerhub.generation.samples import Sample
from tunerhub.preprocessors.base import Preprocessor


class Policy(Protocol):
    """The model as it is now. Every rank must make the same calls, and gets all the results."""

    preprocessor: Preprocessor
    seed: int

    def generate(self, samples: Sequence[Sample]) -> None:
        """Take each sample to its end, which may be an error."""

    def score(self, examples: Sequence[Example], temperature: float = 1.0) -> list[Tensor]:
        """For each example, the log-probabilities of its target tokens, without dropout or gradients."""

    def as_it_began(self) -> AbstractContextManager[None]:
        """Within the block it has the weights that the run began with. For a trainer that sets `keeps_start`."""
