"""All ranks writing a checkpoint's shards at once, from the pieces that they hold.

Each file has one writer, since network disks may lose writes that several nodes make to a file, and whole tensors,
so that transformers can open it. The pieces that a writer lacks come from the other ranks, a buffer at a time.
torch.distributed.checkpoint stores the pieces themselves, which open as a model only after all is written once more.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from tunerhub import disk, owned
from tunerhub.distributed import agreement, ranks, sharing
from tunerhub.engines.pieces import Piece
from tunerhub.errors import RunError
from tunerhub.runs import shard_plan, shards
from tunerhub.runs.shard_plan import Held, Shard, Stretch

# A stretch starts at a multiple of this in the buffer, so that it can be viewed as any type.
_ALIGNMENT = 16


@dataclass
class Written:
    files: dict[str, str] = field(default_factory=dict)
    """Each tensor's."""
    plain: dict[str, Any] = field(default_factory=dict)
    """The values that are not tensors."""


class ShardWriter:
    """Every rank makes one and calls it alike. `folder` is the scratch folder that will become `path`."""

    def __init__(self, folder: Path, path: Path) -> None:
        self.folder, self.path = folder, path
        self.checksums: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        # A node that may only read the folder leaves its share to the others.
        able = ranks.gather(ranks.is_main() or (agreement.appears(folder) and os.access(folder, os.W_OK)))
        self._writers = [rank for rank, is_able in enumerate(able) if is_able]
        self._buffer = shards.new_buffer()

    def write(self, stem: str, items: Iterable[tuple[str, Any]]) -> Written:
        """Of pieces, and of JSON values, which are left to the caller."""
        values = dict(items)
        pieces = {name: value for name, value in values.items() if isinstance(value, Piece)}
        held = sharing.on_each(lambda: _checked(pieces))
        planned = shard_plan.plan(stem, held, self._writers, shards.SHARD_BYTES)
        spans = [{name: piece.span for name, piece in own.items()} for own in held]
        by_writer = [[shard for shard in planned if shard.writer == rank] for rank in range(ranks.size())]
        for at_once in itertools.zip_longest(*by_writer):
            self._write_one_each(at_once, spans, pieces)
        files = {name: shard.file for shard in planned for name in shard.tensors}
        return Written(files, {name: value for name, value in values.items() if name not in pieces})

    def check_arrived(self) -> None:
        """On rank 0, whose view of the folder is what gets renamed."""
        for name, size in self._sizes.items():
            if not agreement.appears(self.folder / name) or (self.folder / name).stat().st_size != size:
                raise RunError(
                    f"could not write {self.path}: rank 0 can't see all of {name}, which another rank wrote. "
                    "What was saved before is untouched."
                )

    def _write_one_each(
        self, at_once: tuple[Shard | None, ...], spans: list[dict[str, range]], pieces: Mapping[str, Piece]
    ) -> None:
        """In each turn a rank gives to one other and takes from one other, so that none is asked by all at once."""
        rank, size = ranks.rank(), ranks.size()

        def batches(writer: int, source: int, room: Tensor) -> Iterator[list[Stretch]]:
            shard = at_once[writer]
            return _batches(shard.stretches_from(source, spans[source]) if shard else (), len(room))

        with _File(self.folder, at_once[rank], self.path) as file:
            for batch in batches(rank, rank, self._buffer):
                file.put(batch, _packed(batch, pieces, self._buffer))
            outgoing, incoming = self._buffer.chunk(2)
            for turn in range(1, size):
                to, source = (rank - turn) % size, (rank + turn) % size
                both = batches(to, rank, outgoing), batches(rank, source, incoming)
                for given, taken in itertools.zip_longest(*both, fillvalue=list[Stretch]()):
                    arrived = incoming[: sum(map(_room_for, taken))]
                    sharing.swap(_packed(given, pieces, outgoing), to, arrived, source)
                    file.put(taken, arrived)
            for finished in sharing.on_each(file.finish):
                for name, (length, checksum) in finished.items():
                    self._sizes[name], self.checksums[name] = length, checksum


class _File(ExitStack):
    """The shard that a rank is writing, if any. An error waits for `finish`, as the others still need its pieces."""

    def __init__(self, folder: Path, shard: Shard | None, path: Path) -> None:
        super().__init__()
        self._checkpoint = path
        self._error: RunError | None = None
        self._path = folder / shard.file if shard else None
        if shard:
            header, self._starts = shards.header(shard.tensors, {"format": "pt"})
            self._try(lambda: self._open(folder / shard.file, header))

    def put(self, batch: list[Stretch], buffer: Tensor) -> None:
        def write() -> None:
            for stretch, place in _places(batch, buffer):
                offset = self._starts[stretch.name] + stretch.span.start * stretch.dtype.itemsize
                self._write(offset, place.numpy().data)

        self._try(write)

    def finish(self) -> dict[str, tuple[int, int]]:
        """Its size and checksum, by its name, once it is on the disk."""
        with disk.writing(self._checkpoint):
            with self:
                if self._error:
                    raise self._error
                if not self._path:
                    return {}
                os.fsync(self._stream.fileno())
            return {self._path.name: (self._path.stat().st_size, owned.checksum(self._path))}

    def _open(self, path: Path, header: bytes) -> None:
        self._stream = self.enter_context(path.open("xb", buffering=0))
        self._write(0, memoryview(header))

    def _write(self, offset: int, content: memoryview) -> None:
        self._stream.seek(offset)
        while content:
            content = content[self._stream.write(content) :]

    def _try(self, work: Callable[[], None]) -> None:
        if self._error:
            return
        try:
            with disk.writing(self._checkpoint):
                work()
        except RunError as error:
            self._error = error


def _checked(pieces: Mapping[str, Piece]) -> dict[str, Held]:
    for name, piece in pieces.items():
        shards.check_finite(name, piece.values)
    return {name: Held.of(piece) for name, piece in pieces.items()}


def _room_for(stretch: Stretch) -> int:
    return stretch.nbytes + -stretch.nbytes % _ALIGNMENT


def _batches(stretches: Iterable[Stretch], capacity: int) -> Iterator[list[Stretch]]:
    """Cut and grouped so that each batch fits a buffer. The giver and the taker work out the same ones."""
    batch: list[Stretch] = []
    free = capacity
    for name, dtype, span in stretches:
        while span:
            count = free // dtype.itemsize
            batch.append(Stretch(name, dtype, span[:count]))
            span, free = span[count:], free - _room_for(batch[-1])
            if not free:
                yield batch
                batch, free = [], capacity
    if batch:
        yield batch


def _places(batch: list[Stretch], buffer: Tensor) -> Iterator[tuple[Stretch, Tensor]]:
    start = 0
    for stretch in batch:
        yield stretch, buffer[start : start + stretch.nbytes]
        start += _room_for(stretch)


def _packed(batch: list[Stretch], pieces: Mapping[str, Piece], buffer: Tensor) -> Tensor:
    for stretch, place in _places(batch, buffer):
        piece = pieces[stretch.name]
        values = piece.values.reshape(-1).narrow(0, stretch.span.start - piece.start, len(stretch.span))
        place.view(stretch.dtype).copy_(values)
    return buffer[: sum(map(_room_for, batch))]
