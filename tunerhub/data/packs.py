"""Packs: groups of examples of at most so many tokens, which `train.batch_size` may count in place of examples.

A pack only says which examples go into one update. How those are computed is the matter of `packing.py`.
"""

import heapq
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tunerhub.data.shuffling import permutation
from tunerhub.data.store import Examples
from tunerhub.errors import UserError

# As many as ms-swift packs at once, so that the same lengths give the same number of packs.
_WINDOW = 1000


@dataclass(frozen=True)
class Packs:
    members: NDArray[np.int64]
    """The examples' indices, pack after pack."""
    bounds: NDArray[np.int64]
    """Where each pack starts among those, and where the last one ends."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def examples_in(self, packs: NDArray[np.int64]) -> NDArray[np.int64]:
        starts = self.bounds[packs]
        counts = self.bounds[packs + 1] - starts
        return self.members[np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())]


@dataclass(frozen=True)
class Packer:
    length: int
    """The most tokens in a pack. An example that takes more, as a long pair may, is a pack of its own."""
    multiple: int = 1
    """How many times its tokens an example takes."""

    def sizes(self, examples: Examples) -> NDArray[np.int64]:
        return examples.records["length"].astype(np.int64) * self.multiple

    def check(self, examples: Examples) -> None:
        """That no sequence is longer than a pack."""
        if examples.bound > self.length:
            raise UserError(
                f"train.pack_length is {self.length:,}, but a later example of the stream may have {examples.bound:,} "
                f"tokens. Raise that, or set preprocessor.sequence_length={self.length}."
            )
        if examples.longest > self.length:
            positions = examples.records["positions"]
            raise UserError(
                f"{examples.place(int(positions.argmax()))} has {examples.longest:,} tokens, but train.pack_length is "
                f"{self.length:,}. Raise that, or set preprocessor.sequence_length={self.length}."
            )

    def pack(self, examples: Examples, mixed: bool = False) -> Packs:
        """Neighbours share a pack, unless the examples are `mixed` first. No seed changes the number of steps."""
        order = permutation(len(examples), 0) if mixed else np.arange(len(examples))
        packs = packs_of(self.sizes(examples)[order].tolist(), self.length)
        members = np.fromiter(chain.from_iterable(packs), np.int64, len(examples))
        return Packs(order[members], np.cumsum([0, *map(len, packs)]))


def packs_of(sizes: list[int], length: int) -> list[list[int]]:
    """The indices in each pack. A window's last pack is seldom full, so it is packed again with the next window."""
    packs: list[list[int]] = []
    for start in range(0, len(sizes), _WINDOW):
        window = [*(packs.pop() if packs else ()), *range(start, min(start + _WINDOW, len(sizes)))]
        packs += _worst_fit_decreasing(window, sizes, length)
    return packs


def _worst_fit_decreasing(indices: list[int], sizes: list[int], length: int) -> list[list[int]]:
    """From the longest down, each goes into the emptiest pack, or into a new one if it doesn't fit there."""
    packs: list[list[int]] = []
    filled: list[tuple[int, int]] = []  # A heap of each pack's tokens and its number.
    for index in sorted(indices, key=sizes.__getitem__, reverse=True):
        if filled and filled[0][0] + sizes[index] <= length:
            tokens, number = filled[0]
            heapq.heapreplace(filled, (tokens + sizes[index], number))
            packs[number].append(index)
        else:
            heapq.heappush(filled, (sizes[index], len(packs)))
            packs.append([index])
    return packs
