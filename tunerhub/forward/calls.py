"""Cutting a packed row's attention into calls, each over a few examples' new tokens and their shared prefixes."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tunerhub.data.packing import Index, Segment
from tunerhub.forward import varlen
from tunerhub.models.placement import sent

# Short segments share a call, up to half as many tokens as their prefix has, but at least and at most these.
FEWEST_QUERIES, MOST_QUERIES = 80, 384


class Call:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.keys: Index = np.unique(np.concatenate([segment.path for segment in segments]))
        """Places in the row. The last `own` of them are also the queries."""
        self.own = sum(len(segment.path) - segment.shared for segment in segments)
        self.longest = max(len(segment.path) for segment in segments)

    def ancestry(self) -> tuple[Index, NDArray[np.bool_]]:
        """Each key's position in its own example, and for each query which keys are of its example."""
        positions, kin = np.zeros(len(self.keys), np.int64), np.zeros((len(self.segments), len(self.keys)), bool)
        for number, segment in enumerate(self.segments):
            where = np.searchsorted(self.keys, segment.path)
            positions[where], kin[number, where] = np.arange(len(where)), True
        return positions, kin.repeat([len(segment.path) - segment.shared for segment in self.segments], axis=0)


class Calls:
    def __init__(self, segments: Sequence[Segment], merged: bool) -> None:
        groups: list[list[Segment]] = []
        queries = 0
        for segment in segments:
            queries += (own := len(segment.path) - segment.shared)
            if not (merged and groups and queries <= min(max(segment.shared // 2, FEWEST_QUERIES), MOST_QUERIES)):
                groups, queries = [*groups, []], own
            groups[-1].append(segment)
        self.each = [Call(group) for group in groups]
        owns, totals = [call.own for call in self.each], [len(call.keys) for call in self.each]
        keys = np.concatenate([call.keys for call in self.each])
        self.owns, self.totals = owns, totals
        self._keys_on = cache(lambda device: sent(keys, device))
        self.offsets = cache(lambda device: (varlen.offsets(owns, device), varlen.offsets(totals, device)))

    def contexts(self, states: Tensor) -> Tensor:
        """Call after call, the keys or values that it reads. One gather keeps the backward pass cheap."""
        return states if self.totals == self.owns else states.index_select(1, self._keys_on(states.device))
