"""The base class of samplers."""

from collections.abc import Sequence

from tunerhub.component import Component
from tunerhub.config.schema import Settings
from tunerhub.generation.samples import Sample
from tunerhub.preprocessors.pipeline import Data
from tunerhub.samplers.policy import Policy


class RolloutSampler(Component):
    """Draws the samples that a trainer learns from. Evaluations always use the model itself."""

    kind = "samplers"

    def check(self, settings: Settings, data: Data) -> None:
        """Raise `UserError` for what would make it fail later. Called before the model is loaded."""

    def draw(self, samples: Sequence[Sample], policy: Policy) -> None:
        """Take each sample to its end, with the policy's weights as they are now. Every rank gets all of them."""
        raise NotImplementedError
