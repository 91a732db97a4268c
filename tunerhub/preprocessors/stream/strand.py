"""The examples of one source of a stream, or of several that are read as one, pass after pass."""

import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunerhub.config.schema import Settings
from tunerhub.data.shuffling import permutation
from tunerhub.data.sources import adapted
from tunerhub.data.stats import DataStats
from tunerhub.data.store import Examples
from tunerhub.data.stream.corpus import ACCEPT_CHANGES, Corpus
from tunerhub.data.stream.position import StrandPosition
from tunerhub.data.stream.reader import Reader, most_size
from tunerhub.distributed import ranks
from tunerhub.errors import UserError, some
from tunerhub.preprocessors import placeholders, row_stream
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.preprocessors.row_stream import Sourced
from tunerhub.preprocessors.stream.portions import PORTION_ROWS, faults_as_run_errors

Encode = Callable[[list[Sourced]], tuple[Examples, DataStats]]
_UPDATES_A_PORTION = 4
"""At least. With many ranks, each then has rows to encode."""


@dataclass(frozen=True)
class _Buffer:
    number: int
    portions: list[list[Sourced]]
    stats: DataStats
    checksum: int
    after: StrandPosition


class Portion(NamedTuple):
    examples: Examples
    stats: DataStats
    checksum: int
    after: StrandPosition
    """Where the next one is."""


class Strand:
    """Rank 0 alone reads the files and holds the buffer. It sends the others a portion at a time."""

    def __init__(
        self,
        settings: Settings,
        corpus: Corpus,
        sources: Sequence[int],
        share: float,
        encoder: DataEncoder,
        encode: Encode,
    ) -> None:
        self.share = share
        self.name = some(corpus.sources[index].name for index in sources)
        self._corpus, self._encoder, self._encode = corpus, encoder, encode
        self._seed = [settings.train.seed, sources[0]] if settings.train.shuffle else None
        self._reader = Reader(corpus, sources, self._seed)
        self._buffer_rows = max(1, round(settings.dataset.shuffle_buffer * share))
        self._portion_rows = max(PORTION_ROWS, _UPDATES_A_PORTION * settings.train.batch_size)
        self._accepts_changes = settings.dataset.changed_files == "accept"
        self._buffer: _Buffer | None = None
        self._portions: dict[tuple[int, int], Portion] = {}

    def take(self, at: StrandPosition, count: int, stats: DataStats) -> tuple[list[Examples], StrandPosition]:
        """The next examples, and the position after them. `stats` gets what is found in rows that are new."""
        taken = []
        total = at.examples + count
        last_fruitful = at.bookmark.passes
        while count:
            if at.bookmark.passes > last_fruitful + 1:
                raise ranks.on_all(UserError(f"dataset.train: no row of {self.name} is left to train on."))
            portion = self._portion(at)
            if at.bookmark.passes:
                stats.count("note", f"{self.name} has come to its end, and is read again.", "", 0)
            elif not at.used:
                stats.add(portion.stats)
            rows = portion.examples.select(np.arange(at.used, min(at.used + count, len(portion.examples))))
            if len(rows):
                taken.append(rows)
                count -= len(rows)
                last_fruitful = at.bookmark.passes
            at = replace(at, used=at.used + len(rows), checksum=portion.checksum)
            if at.used >= len(portion.examples):
                at = portion.after
        return taken, replace(at, examples=total)

    def after_edits(self, at: StrandPosition, edited: Collection[str]) -> StrandPosition:
        """Without the marks in these files. Unless changes are accepted, they only have new dates, as copies do."""
        return replace(at, bookmark=self._reader.by_count(at.bookmark, edited)) if self._accepts_changes else at

    def _portion(self, at: StrandPosition) -> Portion:
        key = at.buffer, at.portion
        if key not in self._portions:
            rows, read_stats, checksum, after = ranks.on_main(lambda: self._rows(at))
            examples, stats = self._encode(rows)
            stats.add(read_stats)
            shuffled = examples.select(self._order(len(examples), at.buffer, at.portion + 1))
            self._portions = {key: Portion(shuffled, stats, checksum, after)}
        return self._portions[key]

    def _rows(self, at: StrandPosition) -> tuple[list[Sourced], DataStats, int, StrandPosition]:
        if self._buffer is None or self._buffer.number != at.buffer:
            self._buffer = None  # Two are never held at once.
            with faults_as_run_errors():
                self._buffer = self._filled(at)
        buffer = self._buffer
        rows = buffer.portions[at.portion] if at.portion < len(buffer.portions) else []
        after = replace(at, portion=at.portion + 1, used=0, checksum=buffer.checksum)
        if after.portion >= len(buffer.portions):
            after = buffer.after
        return rows, DataStats() if at.portion else buffer.stats, buffer.checksum, after

    def _filled(self, at: StrandPosition) -> _Buffer:
        rows, stats, end = self._reader.read(at.bookmark, self._buffer_rows)
        checksum = 0
        for _, row in rows:
            checksum = zlib.crc32(repr(row.data).encode(), checksum)
        if at.checksum not in (None, checksum) and not self._accepts_changes:
            raise UserError(
                f"dataset.train has changed: the rows of {self.name} that were being trained on are not as they were "
                f"in the checkpoint. Restore them, or {ACCEPT_CHANGES}."
            )
        kinds = dict(at.kinds)
        renamed = (adapted(row, self._corpus.sources[source]) for source, row in rows)
        watched = zip((source for source, _ in rows), placeholders.watched(renamed, self._encoder, stats), strict=True)
        screened = list(self._encoder.screened(watched, stats, kinds))
        stats.rows -= len(screened)  # Those count with their portions.
        shuffled = (screened[index] for index in self._order(len(screened), at.buffer, 0))
        portions = list(row_stream.batches(shuffled, self._portion_rows, most_size(self._portion_rows)))
        origins = {row.place.origin for _, row in rows}
        after = StrandPosition(end, at.buffer + 1, {origin: kinds[origin] for origin in sorted(origins & set(kinds))})
        return _Buffer(at.buffer, portions, stats, checksum, after)

    def _order(self, size: int, *numbers: int) -> NDArray[np.int64]:
        if self._seed is None:
            return np.arange(size)
        return permutation(size, [*self._seed, *numbers])
