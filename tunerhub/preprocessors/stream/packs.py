"""A stream's examples, a pack at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunerhub.data.packs import Packer
from tunerhub.data.stats import DataStats
from tunerhub.data.store import Examples
from tunerhub.data.stream.position import StrandPosition
from tunerhub.preprocessors.stream.strand import Portion, Strand


class PackedStrand(Strand):
    """A pack is as many of the next examples as fit, so a position needs to know nothing of packs.

    Long examples in a random order would leave a quarter of the room unused. So each portion is packed as a stored
    set is, and its examples then come in the order of those packs.
    """

    def __init__(self, packer: Packer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._packer = packer

    def take_pack(self, at: StrandPosition, stats: DataStats) -> tuple[list[Examples], StrandPosition]:
        """As `take`. The pack goes on into the next portion while it has room."""
        taken: list[Examples] = []
        room = self._packer.length
        while room > 0:
            totals = self._sizes_ahead(at).cumsum()
            count = max(int(np.searchsorted(totals, room, "right")), 0 if taken else 1)
            if not count:
                break
            more, at = self.take(at, count, stats)
            taken += more
            room -= int(totals[count - 1])
        return taken, at

    def _sizes_ahead(self, at: StrandPosition) -> NDArray[np.int64]:
        """Of the rest of the portion. If that is empty, of the next example, wherever it is."""
        sizes = self._packer.sizes(self._portion(at).examples)[at.used :]
        if len(sizes):
            return sizes
        (following,), _ = self.take(at, 1, DataStats())
        return self._packer.sizes(following)

    def _portion(self, at: StrandPosition) -> Portion:
        key = at.buffer, at.portion
        if key not in self._portions:
            portion = super()._portion(at)
            packs = self._packer.pack(portion.examples)
            order = packs.examples_in(self._order(len(packs), at.buffer, at.portion + 1, 1))
            self._portions[key] = portion._replace(examples=portion.examples.select(order))
        return self._portions[key]
