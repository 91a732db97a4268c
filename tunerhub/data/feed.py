"""What the loop asks for the rows of an update. A stored set or a stream is behind it."""

from typing import NamedTuple, Protocol

from tunerhub.data.sampler import Sampler
from tunerhub.data.store import Examples
from tunerhub.data.stream.position import Position


class Served(NamedTuple):
    rows: Examples
    position: Position | None = None
    """Where a stream is after this update."""


class Feed(Protocol):
    """Every rank must make the same calls, and gets the same rows or the same error."""

    steps_per_epoch: int
    total_steps: int

    def update(self, step: int, position: Position | None) -> Served:
        """For a step, counted from 1. `position` is what the step before it was served with."""

    def to_come(self, steps: range) -> Examples:
        """Those of the steps' rows that are known in advance."""


class StoredFeed:
    def __init__(self, examples: Examples, sampler: Sampler) -> None:
        self._examples, self._sampler = examples, sampler
        self.steps_per_epoch, self.total_steps = sampler.steps_per_epoch, sampler.total_steps

    def update(self, step: int, position: Position | None) -> Served:
        return Served(self._examples.select(self._sampler.update(step)))

    def to_come(self, steps: range) -> Examples:
        return self._examples.select(self._sampler.used_in(steps))
