"""What a trainer and its sampler may ask of the model in training."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, runtime_checkable

from torch import Tensor

from tunerhub.data.examples import Example
from tunerhub.generation.samples import Sample
from tunerhub.preprocessors.base import Preprocessor


@runtime_checkable
class Policy(Protocol):
    """The model as it is now. Every rank must make the same calls, and gets all the results."""

    preprocessor: Preprocessor
    seed: int
    work_dir: Path
    """The run's folder."""

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a sample."""

    def is_stopping(self) -> bool:
        """Whether this rank has had a signal to stop. A `RunError` then ends the run as the signal would."""

    def save_adapter(self, folder: Path) -> None:
        """Write the tuner's weights as they are now into a new folder, which `owned.remove` can delete."""

    def generate(self, samples: Sequence[Sample]) -> None:
        """Take each sample to its end, which may be an error."""

    def score(self, examples: Sequence[Example], temperature: float = 1.0) -> list[Tensor]:
        """For each example, the log-probabilities of its target tokens, without dropout or gradients."""

    def as_it_began(self) -> AbstractContextManager[None]:
        """Within the block it has the weights that the run began with. For a trainer that sets `keeps_start`."""
