"""Holding rows out for validation, and weighting sources. Neither depends on `train.seed`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tunerhub.data.examples import Examples
from tunerhub.errors import UserError


def hold_out(examples: Examples, size: float) -> tuple[Examples, Examples]:
    """Training and validation examples. All the examples of one row go to one side."""
    rows = len(np.unique(examples.records["unit"]))
    count = int(size) if size >= 1 else max(1, round(size * rows))
    if count >= rows:
        raise UserError(f"dataset.val_size = {size:g} would hold out all {rows} rows, leaving none to train on.")
    held = _pick(examples.records["unit"], count)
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
