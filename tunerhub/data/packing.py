"""Cutting an update into micro-batches, and laying each one out for the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunerhub.data import images
from tunerhub.data.examples import IGNORE, Example, Ids, TokenSequence, sequences_of
from tunerhub.data.images import Image

Index = NDArray[np.int64]

# What one more pass costs apart from its tokens, in tokens: every weight is read again.
PASS_TOKENS = 32
# The padding that one more pass must save, as a share of the budget, which is large where passes are dear.
_SMALLEST_SAVING = 1 / 8


class Segment(NamedTuple):
    """The tokens that one sequence adds to a packed row."""

    shared: int
    """How many of its first tokens are already in the row."""
    path: Index
    """Where all its tokens are, the shared ones first. A prefix that is computed apart counts as before the row."""


@dataclass(frozen=True)
class Batch:
    """One forward pass."""

    examples: Sequence[Example]
    input_ids: Index
    """One row when packed; else a row a sequence, padded on the right."""
    predictors: Index
    """For each target, example by example, the flat position of the token before it. Or a pooled sequence's last."""
    targets: Index
    positions: Index | None = None
    """Packed only: each token's position in its own sequence."""
    segments: Sequence[Segment] = ()
    encoder_ids: Index | None = None
    """For an encoder-decoder, the encoder's rows. `input_ids` are then the decoder's."""
    images: Sequence[tuple[int, Image]] = ()
    """In order, each with the flat position of its first token."""
    sequences: Sequence[TokenSequence] = ()
    """Packed only: that of each segment."""
    rectangles: Sequence[Sequence[int]] = ()
    """For a packed hybrid, the numbers of the segments that go through a mixer together. With none, all do."""
    unfolded: int = 0
    """How many tokens those rectangles have, in whole chunks."""

    @property
    def size(self) -> int:
        """How many tokens go through the model."""
        return self.input_ids.size + (0 if self.encoder_ids is None else self.encoder_ids.size)

    @property
    def held(self) -> int:
        """The most tokens that any layer keeps activations of."""
        return max(self.size, self.unfolded)


class _Needed(NamedTuple):
    """What is computed of a sequence."""

    ids: Ids
    images: tuple[Image, ...]


class Budget(NamedTuple):
    """Tokens in a pass. An example longer than either goes alone."""

    usual: int
    most: int
    """Allowed where passes of the usual size would compute a shared prefix too often."""

    def halved(self) -> "Budget":
        most = max(1, self.most // 2)
        return Budget(min(self.usual, most), most)

    def beside(self, prefix: int, threads: int) -> "Budget":
        """What is left for each of several passes at once, while a prefix of this many tokens is held."""
        usual, most = (max(1, (limit - prefix) // threads) for limit in self)
        return Budget(min(max(usual, self.usual // 3), most), most)


def packed(
    examples: Sequence[Example],
    budget: Budget,
    prefix: int = 0,
    earliest_starts: Callable[[Sequence[Example]], Index] | None = None,
) -> list[Batch]:
    """Prefix trees, less the first `prefix` tokens.

    `earliest_starts` is a further limit: for each of the examples in order, where a pass that ends with it may start.
    """
    ordered, lengths, common = in_order(examples)
    earliest = earliest_starts(ordered) if earliest_starts else np.zeros_like(lengths)
    common = np.maximum(common - prefix, 0)
    added = lengths - prefix - common
    tokens, cuts = _cuts(added, common, budget.usual, earliest)
    tokens_if_larger, larger_cuts = _cuts(added, common, budget.most, earliest)
    if tokens_if_larger < 0.9 * tokens:
        cuts = larger_cuts
    return [tree(ordered[start:end], prefix) for start, end in pairwise(cuts)]


def shared_prefix(examples: Sequence[Example]) -> Batch | None:
    """The tokens that all the examples begin with, up to an image or the first that predicts a target."""
    sequences = sequences_of(examples)
    first = sequences[0].input_ids
    size = min(min(common_prefix(first, sequence.input_ids), _predictors(sequence)[0]) for sequence in sequences)
    size = min([size, *(sequence.images[0].start for sequence in sequences if sequence.images)])
    ids = first[: size + 1]  # A batch ends before its last target, and needs no other.
    return tree([Example(ids, np.where(np.arange(len(ids)) == size, ids, IGNORE))]) if size else None


def in_order(examples: Sequence[Example]) -> tuple[list[Example], Index, Index]:
    """The examples, the tokens that each would compute alone, and how many of them it shares with the one before."""
    # In dictionary order, an example shares its longest prefix with the one just before it.
    needed_of = {example: list(map(_needed, example.sequences)) for example in examples}
    ordered = sorted(examples, key=lambda example: images.marked(*needed_of[example][0]))
    needed = [needed_of[example] for example in ordered]
    lengths = [sum(len(side.ids) for side in sides) - sum(starmap(_shared, pairwise(sides))) for sides in needed]
    common = np.zeros(len(needed), np.int64)
    common[1:] = [_shared(first[-1], second[0]) for first, second in pairwise(needed)]
    return ordered, np.array(lengths, np.int64), common


def _cuts(added: Index, common: Index, limit: int, earliest: Index) -> tuple[int, list[int]]:
    """The fewest tokens to compute, and where to cut for that: where little is shared, and then evenly."""
    before = np.r_[0, added.cumsum()]
    costs, starts = np.zeros(len(before)), np.zeros(len(before), np.int64)
    for end in range(1, len(before)):
        first = min(end - 1, max(int(earliest[end - 1]), int(np.searchsorted(before, before[end] - limit))))
        sizes = before[end] - before[first:end] + common[first:end]
        cost = costs[first:end] + sizes + PASS_TOKENS + (sizes / limit) ** 2
        cost[:-1][sizes[:-1] > limit] = np.inf
        starts[end], costs[end] = first + cost.argmin(), cost.min()
    cuts = _traced_back(starts)
    return int(before[-1] + common[cuts[:-1]].sum()), cuts


def tree(examples: Sequence[Example], prefix: int = 0) -> Batch:
    """One row in which each sequence adds only what it doesn't share with the one before, or with the prefix."""
    sequences = sequences_of(examples)
    tokens, positions, segments, adding, predictors = [], [], [], [], []
    placed: list[tuple[int, Image]] = []
    previous = _Needed(sequences[0].input_ids[:prefix], ())
    path = np.arange(prefix)
    size = prefix
    for sequence in sequences:
        needed = _needed(sequence)
        ids, shared = needed.ids, _shared(previous, needed)
        path = np.concatenate([path[:shared], np.arange(size, size + len(ids) - shared)])
        if shared < len(ids):
            tokens.append(ids[shared:])
            positions.append(np.arange(shared, len(ids)))
            segments.append(Segment(shared, path))
            adding.append(sequence)
            placed += [(int(path[image.start]) - prefix, image) for image in needed.images if image.start >= shared]
        predictors.append(path[_predictors(sequence)] - prefix)
        previous = needed
        size += len(ids) - shared
    row = np.concatenate(tokens).astype(np.int64)[None]
    return Batch(
        examples,
        row,
        np.concatenate(predictors),
        _targets(sequences),
        np.concatenate(positions)[None],
        segments,
        images=placed,
        sequences=adding,
    )


def padded(examples: Sequence[Example], budget: int) -> list[Batch]:
    """Rectangles of at most `budget` tokens, padding included, of examples with similar lengths."""
    if examples and examples[0].sequences[0].is_pooled:
        return _little_padded(examples, budget)
    groups: list[list[Example]] = []
    widths = np.zeros(2, np.int64)
    for example in sorted(examples, key=len, reverse=True):
        lengths = [(len(sequence.encoder_ids), len(sequence.model_ids)) for sequence in example.sequences]
        own = np.max(lengths, axis=0) * len(lengths)
        widths = np.maximum(widths, own)
        if not groups or widths.sum() * (len(groups[-1]) + 1) > budget:
            groups.append([])
            widths = own
        groups[-1].append(example)
    return [rectangle(group) for group in groups]


def _little_padded(examples: Sequence[Example], budget: int) -> list[Batch]:
    """A classifier's texts are often so short that one pass holds an update, and would be half padding."""
    ordered = sorted(examples, key=lambda example: max(map(len, example.sequences)), reverse=True)
    widths = np.array([max(map(len, example.sequences)) * len(example.sequences) for example in ordered])
    cuts = least_padding(widths, budget, budget * _SMALLEST_SAVING)
    return [rectangle(ordered[start:end]) for start, end in pairwise(cuts)]


def least_padding(widths: Index, budget: int, charge: float) -> list[int]:
    """Where to cut rows, the widest first, into rectangles within the budget. Each costs its tokens and the charge."""
    costs, starts = np.zeros(len(widths) + 1), np.zeros(len(widths) + 1, np.int64)
    for end in range(1, len(costs)):
        sizes = widths[:end] * np.arange(end, 0, -1)
        cost = costs[:end] + sizes + charge
        cost[:-1][sizes[:-1] > budget] = np.inf
        starts[end], costs[end] = cost.argmin(), cost.min()
    return _traced_back(starts)


def _traced_back(starts: Index) -> list[int]:
    """All the cuts, from where the best last pass up to each example starts."""
    cuts = [len(starts) - 1]
    while cuts[-1]:
        cuts.append(int(starts[cuts[-1]]))
    return cuts[::-1]


def rectangle(examples: Sequence[Example]) -> Batch:
    sequences = sequences_of(examples)
    rows = _stacked([sequence.model_ids for sequence in sequences])
    predictors = [_predictors(sequence) + row * rows.shape[1] for row, sequence in enumerate(sequences)]
    encoder_rows = _stacked([sequence.encoder_ids for sequence in sequences]) if len(sequences[0].encoder_ids) else None
    starts = range(0, rows.size, rows.shape[1])
    placed = [
        (start + image.start, image) for start, row in zip(starts, sequences, strict=True) for image in row.images
    ]
    targets = _targets(sequences)
    return Batch(examples, rows, np.concatenate(predictors), targets, encoder_ids=encoder_rows, images=placed)


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _stacked(rows: Sequence[Ids]) -> Index:
    width = max(map(len, rows))
    # Padding is masked by position, so any id will do.
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows]).astype(np.int64)


def _predictors(sequence: TokenSequence) -> Index:
    if sequence.is_pooled:
        return np.array([len(sequence.input_ids) - 1])
    return np.flatnonzero(sequence.labels[1:] != IGNORE)


def _targets(sequences: Sequence[TokenSequence]) -> Index:
    if sequences[0].is_pooled:
        return np.zeros(0, np.int64)
    return np.concatenate([sequence.labels[_predictors(sequence) + 1] for sequence in sequences]).astype(np.int64)


def _needed(sequence: TokenSequence) -> _Needed:
    """The last target and whatever follows it predict nothing, so they aren't computed."""
    end = _predictors(sequence)[-1] + 1
    return _Needed(sequence.input_ids[:end], images.before(sequence.images, end) if sequence.images else ())


def _shared(first: _Needed, second: _Needed) -> int:
    length = common_prefix(first.ids, second.ids)
    return images.agreeing(first.images, second.images, length) if first.images or second.images else length
