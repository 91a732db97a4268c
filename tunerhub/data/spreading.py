"""Sharing an update's examples between ranks, so that the busiest computes as few tokens as it can."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.data.packing import Index


def shares(examples: Sequence[Example], ranks: int, packed: bool, budget: int) -> list[list[Example]]:
    """The same on every rank. A share may be empty."""
    if ranks == 1:
        return [list(examples)]
    ordered, lengths, common = packing.in_order(examples)
    if not packed:
        lengths, common = np.array([len(example) for example in ordered]), np.zeros_like(common)
    common[lengths > budget] = 0  # Such an example gets a pass of its own.

    def loads(owners: Index) -> tuple[int, int]:
        each = [_cost(np.flatnonzero(owners == rank), lengths, common) for rank in range(ranks)]
        return max(each), sum(each)

    # Neighbours share prefixes, which the first plan keeps together; the second balances better.
    owners = min(_in_runs(lengths, common, ranks), _longest_first(lengths, common, ranks), key=loads)
    return [[ordered[at] for at in np.flatnonzero(owners == rank)] for rank in range(ranks)]


def _cost(members: Index, lengths: Index, common: Index) -> int:
    shared = sum(common[first + 1 : second + 1].min() for first, second in pairwise(members))
    return int(lengths[members].sum() - shared)


def _in_runs(lengths: Index, common: Index, ranks: int) -> Index:
    """Each rank takes a run of neighbours, under the lowest limit that needs no more ranks than there are."""

    def under(limit: int) -> Index:
        owners, rank, load = np.zeros(len(lengths), np.int64), 0, 0
        for at, (length, shared) in enumerate(zip(lengths.tolist(), common.tolist(), strict=True)):
            load += length - shared
            if load > limit:
                rank, load = rank + 1, length
            owners[at] = rank
        return owners

    low, high = int(lengths.max()), int(lengths.sum())
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if under(middle)[-1] < ranks else (middle + 1, high)
    return under(low)


def _longest_first(lengths: Index, common: Index, ranks: int) -> Index:
    """Each example in turn goes where the load ends up lowest, counting the prefix that is there already."""
    owners, loads = np.full(len(lengths), ranks), np.zeros(ranks, np.int64)
    for at in np.argsort(-lengths, kind="stable"):
        before, after = np.minimum.accumulate(common[at:0:-1])[::-1], np.minimum.accumulate(common[at + 1 :])
        there = np.zeros(ranks + 1, np.int64)
        np.maximum.at(there, owners, np.r_[before, 0, after])
        with_it = loads + lengths[at] - there[:ranks]
        owners[at] = with_it.argmin()
        loads[owners[at]] = with_it.min()
    return owners
