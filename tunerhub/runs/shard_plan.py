"""Which rank writes which tensors to which file, and from which ranks it gets their pieces."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tunerhub.distributed import sharing
from tunerhub.engines.pieces import Piece
from tunerhub.errors import RunError


class Held(NamedTuple):
    """A piece without its values, as the other ranks hear of it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    span: range

    @classmethod
    def of(cls, piece: Piece) -> "Held":
        return cls(tuple(piece.shape), piece.saved_as or piece.values.dtype, piece.span)


class Stretch(NamedTuple):
    """Values that follow each other in a tensor, and so in its file."""

    name: str
    dtype: torch.dtype
    span: range

    @property
    def nbytes(self) -> int:
        return len(self.span) * self.dtype.itemsize


@dataclass(frozen=True)
class Shard:
    file: str
    writer: int
    tensors: dict[str, Tensor]
    """On the meta device."""
    holders: Mapping[str, Mapping[range, Sequence[int]]]
    """The ranks that have each span of each tensor."""

    def stretches_from(self, source: int, spans: Mapping[str, range]) -> Iterator[Stretch]:
        """Which of a rank's spans the writer takes. Of copies it takes the nearest, which is likeliest on its node."""
        for name, tensor in self.tensors.items():
            span = spans.get(name)
            if span and source == min(self.holders[name][span], key=lambda rank: abs(rank - self.writer)):
                yield Stretch(name, tensor.dtype, span)


def plan(stem: str, held: Sequence[Mapping[str, Held]], writers: Sequence[int], shard_bytes: int) -> list[Shard]:
    """`held` is by rank. A tensor that some writers have whole goes to one of those, and so never travels."""
    tensors: dict[str, Tensor] = {}
    holders: dict[str, dict[range, list[int]]] = {}
    for name in dict.fromkeys(name for own in held for name in own):
        pieces = {rank: own[name] for rank, own in enumerate(held) if name in own}
        holders[name] = _holders(name, pieces)
        first = next(iter(pieces.values()))
        tensors[name] = torch.empty(first.shape, dtype=first.dtype, device="meta")

    def among(name: str) -> Sequence[int]:
        return sorted({*holders[name].get(range(tensors[name].numel()), ())}.intersection(writers)) or writers

    dealt = sharing.deal({name: tensor.nbytes for name, tensor in tensors.items()}, among)
    shards: list[Shard] = []
    size = 0
    for name in sorted(tensors, key=lambda name: (dealt[name], name)):
        size += tensors[name].nbytes
        if not shards or shards[-1].writer != dealt[name] or size > shard_bytes:
            shards.append(Shard(f"{stem}-{len(shards) + 1:05}.safetensors", dealt[name], {}, holders))
            size = tensors[name].nbytes
        shards[-1].tensors[name] = tensors[name]
    return shards


def _holders(name: str, pieces: Mapping[int, Held]) -> dict[range, list[int]]:
    """A gap between the pieces would be saved as zeros, with a checksum to vouch for them."""
    holders: dict[range, list[int]] = defaultdict(list)
    for rank, piece in pieces.items():
        if piece.span:
            holders[piece.span].append(rank)
    (shape, _), *other_kinds = {(piece.shape, piece.dtype) for piece in pieces.values()}
    spans = sorted(holders, key=lambda span: span.start)
    if other_kinds or [0, *(span.stop for span in spans)] != [*(span.start for span in spans), math.prod(shape)]:
        raise RunError(f"the ranks' pieces of {name} don't make up one tensor, so it was not saved.")
    return holders
