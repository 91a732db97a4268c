"""The optimizer has this rank's rows as tensors of their own. A checkpoint must know where they lie in the whole."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tunerhub.engines.pieces import Piece, Stored, has_dimensions


def in_whole(state: Iterable[tuple[str, Any]], weights: Mapping[str, Piece]) -> Iterator[tuple[str, Any]]:
    """Each tensor of a weight's state lies where this rank's piece of that weight does."""
    for name, value in state:
        if isinstance(value, Piece) and has_dimensions(value.values):
            yield name, replace(_weight_of(name, weights), values=value.values)
        else:
            yield name, value


class OwnRows:
    """A `Stored` state, as if this rank's rows were all that there is."""

    def __init__(self, saved: Stored, weights: Mapping[str, Piece]) -> None:
        self._saved, self._weights = saved, weights
        self.outline: Mapping[str, Any] = {
            name: value.new_empty(_weight_of(name, weights).values.shape) if has_dimensions(value) else value
            for name, value in saved.outline.items()
        }

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        self._saved.fill(dict(in_whole(pieces.items(), self._weights)))


def _weight_of(state_name: str, weights: Mapping[str, Piece]) -> Piece:
    return weights[state_name.rpartition("/")[0]]
