"""Holding rows out for validation, and weighting sources. Neither depends on `train.seed`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tunerhub.data.examples import Examples
from tunerhub.errors import UserError


def hold_out(
    examples: Examples, size: float, node: str = "dataset.val_size", source: int | None = None
) -> tuple[Examples, Examples]:
    """Training and validation examples, the latter from one source if named. A row's examples go to one side."""
    units = examples.records["unit"]
    own = np.ones(len(units), bool) if source is None else examples.records["source"] == source
    rows = len(np.unique(units[own]))
    count = int(size) if size >= 1 else max(1, round(size * rows))
    if count >= rows:
        raise UserError(f"{node} = {size:g} would hold out all {rows} rows, leaving none to train on.")
    held = own.copy()
    held[own] = _pick(units[own], count)
    return examples.select(~held), examples.select(held)


def weigh(examples: Examples, weights: Sequence[float]) -> Examples:
    """Repeat or thin each source's rows by its weight."""
    if all(weight == 1 for weight in weights):
        return examples
    picked = []
    for source, weight in enumerate(weights):
        own = np.flatnonzero(examples.records["source"] == source)
        units = examples.records["unit"][own]
        extra = max(round(weight % 1 * len(np.unique(units))), int(weight < 1))
        picked += [np.tile(own, int(weight)), own[_pick(units, extra)]]
    return examples.select(np.concatenate(picked))


def _pick(units: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
    return np.isin(units, np.random.RandomState(0).permutation(np.unique(units))[:count])
