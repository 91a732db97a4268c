"""Sharing an update's examples between ranks, so that the busiest computes as few tokens as it can."""

from bisect import bisect_left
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
        lengths = np.array([len(example) for example in ordered])
        common = np.zeros_like(common)
    common[lengths > budget] = 0  # Such an example gets a pass of its own.

    def loads(owners: Index) -> tuple[int, int]:
        costs = [_cost(np.flatnonzero(owners == rank), lengths, common) for rank in range(ranks)]
        return max(costs), sum(costs)

    # Neighbours share prefixes, which the first plan keeps together; the second balances better.
    owners = min(_in_runs(lengths, common, ranks), _longest_first(lengths, common, ranks), key=loads)
    return [[ordered[index] for index in np.flatnonzero(owners == rank)] for rank in range(ranks)]


def _cost(members: Index, lengths: Index, common: Index) -> int:
    shared = sum(common[first + 1 : second + 1].min() for first, second in pairwise(members))
    return int(lengths[members].sum() - shared)


def _in_runs(lengths: Index, common: Index, ranks: int) -> Index:
    """Each rank takes a run of neighbours, under the lowest limit that needs no more ranks than there are."""

    def assign(limit: int) -> Index:
        owners = np.zeros(len(lengths), np.int64)
        rank = load = 0
        for index, (length, shared) in enumerate(zip(lengths.tolist(), common.tolist(), strict=True)):
            load += length - shared
            if load > limit:
                rank += 1
                load = length
            owners[index] = rank
        return owners

    limits = range(int(lengths.max()), int(lengths.sum()))
    return assign(limits.start + bisect_left(limits, True, key=lambda limit: bool(assign(limit)[-1] < ranks)))


def _longest_first(lengths: Index, common: Index, ranks: int) -> Index:
    """Each example in turn goes where the load ends up lowest, counting the prefix that is there already."""
    owners = np.full(len(lengths), ranks)  # One past the last rank stands for none yet.
    loads = np.zeros(ranks, np.int64)
    for index in np.argsort(-lengths, kind="stable"):
        shared_before = np.minimum.accumulate(common[index:0:-1])[::-1]
        shared_after = np.minimum.accumulate(common[index + 1 :])
        shared_on_rank = np.zeros(ranks + 1, np.int64)
        np.maximum.at(shared_on_rank, owners, np.r_[shared_before, 0, shared_after])
        new_loads = loads + lengths[index] - shared_on_rank[:ranks]
        owners[index] = new_loads.argmin()
        loads[owners[index]] = new_loads.min()
    return owners
