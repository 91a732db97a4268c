"""The base class of rewards, and what they are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tunerhub.component import Component
from tunerhub.data.rows import column_key
from tunerhub.generation.reading import without_reasoning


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
    """All the row's columns. One that only other rows have is None."""
    answer: str | None = None
    """The row's own answer, if it has just one."""
    place: str = ""
    """Where the row is, such as `sums.jsonl, line 3`."""
    step: int = 0
    """The step that it was sampled for. 0 in an evaluation or a preview."""
    total_steps: int = 1
    steps_per_epoch: int = 1
    starts_in_reasoning: bool = False
    """Whether the prompt ends with a mark such as `<think>`."""
    tools: Sequence[dict[str, Any]] = ()
    """Those that the prompt offers."""

    @property
    def reply(self) -> str:
        """The text without a thinking model's reasoning, and without white space at either end."""
        return without_reasoning(self.text, self.starts_in_reasoning)

    def column(self, name: str) -> Any:
        """The row's value, whatever the case of its name. None if it has none."""
        if self.row.get(name) is not None:
            return self.row[name]
        values = (value for other, value in self.row.items() if column_key(other) == column_key(name))
        return next((value for value in values if value is not None), None)


class Reward(Component):
    kind = "rewards"

    class Options(Component.Options):
        weight: float = 1.0
        """A sample's reward is the sum of its rewards, each times its weight."""

    options: Options

    def score(self, samples: Sequence[Completion]) -> Sequence[float | None]:
        """A number for each sample, or None where this reward doesn't apply. A prompt's samples are neighbours."""
        raise NotImplementedError

    def check_columns(self, columns: Sequence[str]) -> None:
        """Raise `UserError` if it can't work with these, the columns of all rows. Called before the model is loaded."""

    def check(self, sample: Completion) -> None:
        """Raise `RowError` if it can't judge this row. Called before the model is loaded, with an empty sample."""

    def load(self) -> None:
        """Load any weights that `score` needs. A run calls it before it plans its memory; `preview` doesn't."""

    def weight_bytes(self, device: torch.device) -> int:
        """For `tunerhub plan`: what those take of this device."""
        return 0
