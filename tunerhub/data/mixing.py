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
    eligible = np.ones(len(rows), bool) if source is None else rows["source"] == source
    total = int(eligible.sum())
    count = int(size) if size >= 1 else max(1, round(size * total))
    if count >= total:
        raise UserError(f"{node} = {size:g} would hold out all {total} rows, leaving none to train on.")
    keys = rows["prompt" if by_prompt else "unit"]
    if len(np.unique(keys[eligible])) == 1:
        keys = rows["digest"]  # A prompt that every row has, such as "Write a poem.", tells none apart.
    if len(np.unique(keys[eligible])) == 1:
        raise UserError(f"{node} = {size:g} can hold nothing out: all {total} rows give the same example. Set it to 0.")
    held = np.isin(keys, _whole_groups(keys[eligible], count))[row_of]
    return examples.select(~held), examples.select(held)


def _whole_groups(keys: NDArray[np.uint64], count: int) -> NDArray[np.uint64]:
    """Keys drawn in a fixed random order, which at most `count` rows have in all. If none fits, the rarest key."""
    distinct, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    chosen = set()
    left = count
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
        indices = np.flatnonzero(examples.records["source"] == source)
        units = examples.records["unit"][indices]
        distinct = _shuffled(np.unique(units))
        repeats, fraction = divmod(weight, 1)
        extra = max(round(fraction * len(distinct)), 0 if repeats else 1)
        picked += [np.tile(indices, int(repeats)), indices[np.isin(units, distinct[:extra])]]
    return examples.select(np.concatenate(picked))


def _shuffled(values: NDArray[np.int64]) -> NDArray[np.int64]:
    # NumPy promises that RandomState, unlike Generator, gives the same numbers in every release.
    return np.random.RandomState(0).permutation(values)
