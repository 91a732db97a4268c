"""Cutting a packed row's attention into calls, each over a few examples' new tokens and their shared prefixes."""

from collections.abc import Sequence
from functools import cache, partial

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
        """Places in the row. The last `query_count` of them are also the queries."""
        self.query_count = sum(map(_new_tokens, segments))
        self.longest = max(len(segment.path) for segment in segments)

    def positions_and_mask(self) -> tuple[Index, NDArray[np.bool_]]:
        """Each key's position in its own example, and for each query which keys are of its example."""
        positions = np.zeros(len(self.keys), np.int64)
        same_example = np.zeros((len(self.segments), len(self.keys)), bool)
        for number, segment in enumerate(self.segments):
            places = np.searchsorted(self.keys, segment.path)
            positions[places] = np.arange(len(places))
            same_example[number, places] = True
        return positions, same_example.repeat([_new_tokens(segment) for segment in self.segments], axis=0)


class CallPlan:
    def __init__(self, segments: Sequence[Segment], merged: bool) -> None:
        groups = _merged(segments) if merged else [[segment] for segment in segments]
        self.calls = [Call(group) for group in groups]
        self.query_counts = [call.query_count for call in self.calls]
        self.key_counts = [len(call.keys) for call in self.calls]
        keys = np.concatenate([call.keys for call in self.calls])
        self._keys_on = cache(partial(sent, keys))
        self.query_offsets = cache(partial(varlen.offsets, self.query_counts))
        self.key_offsets = cache(partial(varlen.offsets, self.key_counts))

    def gather(self, states: Tensor) -> Tensor:
        """Call after call, the keys or values that it reads. One gather keeps the backward pass cheap."""
        return states if self.key_counts == self.query_counts else states.index_select(1, self._keys_on(states.device))


def _merged(segments: Sequence[Segment]) -> list[list[Segment]]:
    groups: list[list[Segment]] = []
    queries = 0
    for segment in segments:
        queries += _new_tokens(segment)
        if not groups or queries > min(max(segment.shared // 2, FEWEST_QUERIES), MOST_QUERIES):
            groups.append([])
            queries = _new_tokens(segment)
        groups[-1].append(segment)
    return groups


def _new_tokens(segment: Segment) -> int:
    return len(segment.path) - segment.shared
