"""The base class of rewards, and what they are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunerhub.component import Component


@dataclass(frozen=True)
class Completion:
    """One sample, with the row that asked for it."""

    text: str
    """Without the stop token."""
    ids: list[int]
    """As they were sampled, with the stop token."""
    finished: bool
    """False if the limit on new tokens ended it."""
    prompt: list[dict[str, Any]]
    """The messages. A text to continue counts as one message of the user."""
    row: dict[str, Any]
    """All the row's columns."""
    answer: str | None = None
    """The row's own answer, if it has one."""
    place: str = ""
    """Where the row is, such as `sums.jsonl, line 3`."""
    step: int = 0
    """The step that it was sampled for. 0 in an evaluation or a preview."""


class Reward(Component):
    kind = "rewards"

    class Options(Component.Options):
        weight: float = 1.0
        """A sample's reward is the sum of its rewards, each times its weight."""

    options: Options

    def score(self, samples: Sequence[Completion]) -> Sequence[float | None]:
        """A number for each sample, or None where this reward doesn't apply. A prompt's samples are neighbours."""
        raise NotImplementedError
