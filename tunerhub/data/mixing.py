"""Holding rows out for validation, and weighting sources. Neither depends on `train.seed`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tunerhub.data.store import Examples
from tunerhub.errors import UserError


def hold_out(
    examples: Examples, size: float, node: str, source: int | None, by_prompt: bool
) -> tuple[Examples, Examples]:
    """Training and validation examples, the latter for one source if named. A row's examples go to one side."""
    _, firsts, row_of = np.unique(examples.records["unit"], return_index=True, return_inverse=True)
    rows = examples.records[firsts]
    own = np.ones(len(rows), bool) if source is None else rows["source"] == source
    total = int(own.sum())
    count = int(size) if size >= 1 else max(1, round(size * total))
    if count >= total:
        raise UserError(f"{node} = {size:g} would hold out all {total} rows, leaving none to train on.")
    keys = rows["prompt" if by_prompt else "unit"]
    if len(np.unique(keys[own])) == 1:
        keys = rows["digest"]  # A prompt that every row has, such as "Write a poem.", tells none apart.
    if len(np.unique(keys[own])) == 1:
        raise UserError(f"{node} = {size:g} can hold nothing out: all {total} rows give the same example. Set it to 0.")
    held = np.isin(keys, _whole_groups(keys[own], count))[row_of]
    return examples.select(~held), examples.select(held)


def _whole_groups(keys: NDArray[np.uint64], count: int) -> NDArray[np.uint64]:
    """The keys of rows in a fixed random order, up to `count` rows with their repeats; or else of the fewest."""
    distinct, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    chosen, left = set(), count
    for group in _shuffled(group_of):
        if group not in chosen and sizes[group] <= left:
            chosen.add(group)
            left -= sizes[group]
        if not left:
            break
    return distinct[list(chosen) or [sizes.argmin()]]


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
    return np.isin(units, _shuffled(np.unique(units))[:count])


def _shuffled(values: NDArray[np.int64]) -> NDArray[np.int64]:
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
    return np.random.RandomState(0).permutation(values)
