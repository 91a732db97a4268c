"""A reward for a sample's length."""

from collections.abc import Sequence
from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from tunerhub.rewards.base import Completion, Reward


class Length(Reward):
    """1 for a length within the bounds, and less the further it is from them. 0 for a sample that never ended."""

    class Options(Reward.Options):
        min_tokens: NonNegativeInt = 0
        """A shorter sample gets its length over this."""
        max_tokens: PositiveInt = 256
        """A longer sample gets this over its length. Reasoning counts, and the stop token doesn't."""

        @model_validator(mode="after")
        def _in_order(self) -> Self:
            if self.min_tokens > self.max_tokens:
                raise ValueError(f"min_tokens = {self.min_tokens} is more than max_tokens = {self.max_tokens}.")
            return self

    options: Options

    def score(self, samples: Sequence[Completion]) -> list[float]:
        return [self._of_length(len(sample.ids) - 1) if sample.finished else 0.0 for sample in samples]

    def _of_length(self, length: int) -> float:
        if length < self.options.min_tokens:
            return length / self.options.min_tokens
        return self.options.max_tokens / max(length, self.options.max_tokens)
