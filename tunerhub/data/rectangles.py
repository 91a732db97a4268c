"""Cutting an update into passes for a hybrid, whose mixers read each sequence whole, in rectangles of like lengths.

A mixer computes a shared prefix for each sequence, and in whole chunks. So the budget must bound its rectangles too.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.data.packing import Batch, Budget, Index

# The share of the budget that sequences may fill. The rest is room for padding, without which few could share a call.
_FILLED = 0.8
# What one more call of a mixer, or pass, must save, as a share of the budget, which is large where they are dear.
_SMALLEST_SAVING = 1 / 4
# A token's time in a rectangle, against its time in the row.
_MIXING_COST = 0.25


def packed(examples: Sequence[Example], budget: Budget, chunk: int, prefix: int = 0) -> list[Batch]:
    """As `packing.packed`, with the rectangles that cost each pass least."""
    starts = partial(_starts_by_length, chunk, budget.most * _FILLED)
    return [_divided(batch, budget, chunk) for batch in packing.packed(examples, budget, prefix, starts)]


def one_a_pass(examples: Sequence[Example], budget: Budget, chunk: int) -> list[Batch]:
    """Each pass is one rectangle, so it calls each module once. Its examples share a prefix, or else a length."""
    charge = budget.usual * _SMALLEST_SAVING
    widths = _widths(examples, chunk)
    order = np.argsort(-widths, kind="stable")
    cuts = packing.least_padding(widths[order], budget.most, charge / _MIXING_COST)
    groups = ([examples[number] for number in order[start:end]] for start, end in pairwise(cuts))
    by_length = [packing.tree(packing.in_order(group)[0]) for group in groups]
    by_prefix = packing.packed(examples, budget, 0, partial(_starts_by_area, chunk, budget.most))
    plans = [[_whole(batch, chunk) for batch in plan] for plan in (by_prefix, by_length)]
    return min(plans, key=lambda plan: sum(batch.size + batch.unfolded * _MIXING_COST + charge for batch in plan))


def in_chunks(lengths: Sequence[int], chunk: int) -> Index:
    return np.array([math.ceil(length / chunk) * chunk for length in lengths], np.int64)


def _widths(examples: Sequence[Example], chunk: int) -> Index:
    """The tokens of each example's own rectangle."""
    longest = [max(len(sequence.model_ids) for sequence in example.sequences) for example in examples]
    return in_chunks(longest, chunk) * np.array([len(example.sequences) for example in examples], np.int64)


def _starts_by_length(chunk: int, limit: float, ordered: Sequence[Example]) -> Index:
    before = np.r_[0, _widths(ordered, chunk).cumsum()]
    return np.searchsorted(before, before[1:] - limit)


def _starts_by_area(chunk: int, limit: int, ordered: Sequence[Example]) -> Index:
    widths, starts = _widths(ordered, chunk), [0]
    for end in range(1, len(ordered) + 1):
        start = starts[-1]
        while start < end - 1 and widths[start:end].max() * (end - start) > limit:
            start += 1
        starts.append(start)
    return np.array(starts[1:], np.int64)


def _whole(batch: Batch, chunk: int) -> Batch:
    widths = in_chunks([len(segment.path) for segment in batch.segments], chunk)
    return replace(batch, unfolded=int(widths.max()) * len(widths))


def _divided(batch: Batch, budget: Budget, chunk: int) -> Batch:
    widths = in_chunks([len(segment.path) for segment in batch.segments], chunk)
    order = np.argsort(-widths, kind="stable")
    charge = budget.usual * _SMALLEST_SAVING
    while True:
        cuts = packing.least_padding(widths[order], budget.most, charge)
        unfolded = int(widths[order[cuts[:-1]]] @ np.diff(cuts))
        if unfolded <= max(budget.most, widths.sum()):
            groups = [sorted(order[start:end].tolist()) for start, end in pairwise(cuts)]
            return replace(batch, rectangles=groups, unfolded=unfolded)
        charge /= 2
