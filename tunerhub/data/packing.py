"""Cutting an update into micro-batches, and laying each one out for the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunerhub.data.examples import IGNORE, Example, Ids

Index = NDArray[np.int64]

# What one more pass costs apart from its tokens, in tokens: every weight is read again.
PASS_TOKENS = 32


class Segment(NamedTuple):
    """The tokens that one example adds to a packed row."""

    shared: int
    """How many of its first tokens are already in the row."""
    path: Index
    """Where all its tokens are, the shared ones first. A trunk's tokens count as standing before the row."""


@dataclass(frozen=True)
class Batch:
    """One forward pass."""

    examples: Sequence[Example]
    input_ids: Index
    """One row when packed; else a row an example or a side, padded on the right."""
    predictors: Index
    """For each target, example by example, the flat position of the token before it."""
    targets: Index
    positions: Index | None = None
    """Packed only: each token's position in its own example."""
    segments: Sequence[Segment] = ()
    source_ids: Index | None = None
    """For an encoder-decoder, the encoder's rows. `input_ids` are then the decoder's."""

    @property
    def size(self) -> int:
        """How many tokens go through the model."""
        return self.input_ids.size + (0 if self.source_ids is None else self.source_ids.size)


class Budget(NamedTuple):
    """Tokens in a pass. An example longer than either goes alone."""

    usual: int
    most: int
    """Allowed where passes of the usual size would compute a shared prefix too often."""

    def halved(self) -> "Budget":
        most = max(1, self.most // 2)
        return Budget(min(self.usual, most), most)

    def beside(self, trunk: int, lanes: int) -> "Budget":
        """What is left for each of several passes at once, while a trunk is held."""
        usual, most = (max(1, (limit - trunk) // lanes) for limit in self)
        return Budget(min(max(usual, self.usual // 3), most), most)


def packed(examples: Sequence[Example], budget: Budget, trunk: int = 0) -> list[Batch]:
    """Prefix trees, less the first `trunk` tokens."""
    ordered, lengths, common = in_order(examples)
    common = np.maximum(common - trunk, 0)
    (tokens, cuts), (fewest, larger) = (_cuts(lengths - trunk - common, common, limit) for limit in budget)
    return [tree(ordered[start:end], trunk) for start, end in pairwise(larger if fewest < 0.9 * tokens else cuts)]


def trunk_of(examples: Sequence[Example]) -> Batch | None:
    """The tokens that all the examples begin with, up to the first that predicts a target."""
    sides = sides_of(examples)
    first = sides[0].input_ids
    size = min(min(common_prefix(first, side.input_ids), _predictors(side)[0]) for side in sides)
    return tree([Example(first[: size + 1])]) if size else None


def in_order(examples: Sequence[Example]) -> tuple[list[Example], Index, Index]:
    """The examples, the tokens that each would compute alone, and how many of them it shares with the one before."""
    # In dictionary order, an example shares its longest prefix with the one just before it.
    keyed = [([needed(side) for side in example.sides], example) for example in examples]
    keyed.sort(key=lambda one: one[0][0].tobytes())
    ids = [sides for sides, _ in keyed]
    lengths = [sum(map(len, sides)) - sum(starmap(common_prefix, pairwise(sides))) for sides in ids]
    common = [0, *(common_prefix(first[-1], second[0]) for first, second in pairwise(ids))][: len(ids)]
    return [example for _, example in keyed], np.array(lengths, np.int64), np.array(common, np.int64)


def _cuts(added: Index, common: Index, limit: int) -> tuple[int, list[int]]:
    """The fewest tokens to compute, and where to cut for that: where little is shared, and then evenly."""
    before = np.r_[0, added.cumsum()]
    costs, starts = np.zeros(len(before)), np.zeros(len(before), np.int64)
    for end in range(1, len(before)):
        first = min(end - 1, int(np.searchsorted(before, before[end] - limit)))
        sizes = before[end] - before[first:end] + common[first:end]
        cost = costs[first:end] + sizes + PASS_TOKENS + (sizes / limit) ** 2
        cost[:-1][sizes[:-1] > limit] = np.inf
        starts[end], costs[end] = first + cost.argmin(), cost.min()
    cuts = [len(added)]
    while cuts[-1]:
        cuts.append(int(starts[cuts[-1]]))
    return int(before[-1] + common[cuts[1:]].sum()), cuts[::-1]


def tree(examples: Sequence[Example], trunk: int = 0) -> Batch:
    """One row in which each example adds only what it doesn't share with the one before, or with the trunk."""
    tokens, positions, segments, predictors = [], [], [], []
    previous, path, size = examples[0].input_ids[:trunk], np.arange(trunk), trunk
    for example in sides_of(examples):
        ids = needed(example)
        shared = common_prefix(previous, ids)
        path = np.concatenate([path[:shared], np.arange(size, size + len(ids) - shared)])
        if shared < len(ids):
            tokens.append(ids[shared:])
            positions.append(np.arange(shared, len(ids)))
            segments.append(Segment(shared, path))
        predictors.append(path[_predictors(example)] - trunk)
        previous, size = ids, size + len(ids) - shared
    row = np.concatenate(tokens).astype(np.int64)[None]
    return Batch(
        examples, row, np.concatenate(predictors), _targets(examples), np.concatenate(positions)[None], segments
    )


def padded(examples: Sequence[Example], budget: int) -> list[Batch]:
    """Rectangles of at most `budget` tokens, padding included, of examples with similar lengths."""
    groups: list[list[Example]] = []
    widths = np.zeros(2, np.int64)
    for example in sorted(examples, key=len, reverse=True):
        own = np.array([example.source, max(len(row_of(side)) for side in example.sides)]) * len(example.sides)
        widths = np.maximum(widths, own)
        if not groups or widths.sum() * (len(groups[-1]) + 1) > budget:
            groups.append([])
            widths = own
        groups[-1].append(example)
    return [rectangle(group) for group in groups]


def rectangle(examples: Sequence[Example]) -> Batch:
    sides = sides_of(examples)
    rows = _stacked([row_of(side) for side in sides])
    predictors = [_predictors(one) - one.source + row * rows.shape[1] for row, one in enumerate(sides)]
    sources = _stacked([one.input_ids[: one.source] for one in examples]) if examples[0].source else None
    return Batch(examples, rows, np.concatenate(predictors), _targets(examples), source_ids=sources)


def sides_of(examples: Sequence[Example]) -> list[Example]:
    return [side for example in examples for side in example.sides]


def row_of(example: Example) -> Ids:
    """What the model reads on the plain path, or an encoder-decoder's decoder."""
    return example.input_ids[example.source : -1] if example.source else example.input_ids


def _stacked(rows: Sequence[Ids]) -> Index:
    width = max(map(len, rows))
    # Padding is masked by position, so any id will do.
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows]).astype(np.int64)


def _predictors(example: Example) -> Index:
    return np.flatnonzero(example.labels[1:] != IGNORE)


def _targets(examples: Sequence[Example]) -> Index:
    return np.concatenate([example.labels[_predictors(example) + 1] for example in examples]).astype(np.int64)


def needed(example: Example) -> Ids:
    """The last target and whatever follows it predict nothing, so they aren't computed."""
    return example.input_ids[: _predictors(example)[-1] + 1]


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
