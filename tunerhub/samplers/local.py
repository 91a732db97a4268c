"""Sampling from the model in training."""

from collections.abc import Sequence

from tunerhub.generation.samples import Sample
from tunerhub.samplers.base import RolloutSampler
from tunerhub.samplers.policy import Policy


class Local(RolloutSampler):
    """The model itself, with each rank drawing its share."""

    def draw(self, samples: Sequence[Sample], policy: Policy) -> None:
        policy.generate(samples)
