"""Reading a corpus a buffer at a time: from several files in turn, from any bookmark on, and again after a failure."""

import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

from tunerhub import console
from tunerhub.data import readers
from tunerhub.data.readers.request import Request
from tunerhub.data.rows import Row, check_limits, column_key
from tunerhub.data.shuffling import permutation
from tunerhub.data.sources import Opened
from tunerhub.data.stats import DataStats
from tunerhub.data.stream.corpus import Corpus, Part, Shard
from tunerhub.data.stream.position import Bookmark, Cursor
from tunerhub.errors import RunError, UserError
from tunerhub.textfile import File, reading

FILES_AT_ONCE = 8
CHARACTERS_A_ROW = 2000
"""A number of rows is also a limit on their size: this much for each, on average."""
_FEWEST_CHARACTERS = 2_000_000
_CHARACTERS_AN_ITEM = 16  # Of a list, such as of token ids.
_LONGEST_WAIT = 60


class Buffer(NamedTuple):
    rows: list[tuple[int, Row]]
    """Each after the index of its source, and in the order of their files."""
    stats: DataStats
    """What the readers have had to say."""
    end: Bookmark


def most_size(rows: int) -> int:
    return max(_FEWEST_CHARACTERS, rows * CHARACTERS_A_ROW)


def first_rows(corpus: Corpus, source: int, most: int) -> Opened:
    rows = Reader(corpus, [source], seed=None).read(Bookmark(), most).rows
    return Opened(corpus.sources[source], lambda: (row for _, row in rows), None)


class Reader:
    def __init__(self, corpus: Corpus, sources: Sequence[int], seed: Sequence[int] | None) -> None:
        """With no seed, it reads one file after another. Else several at once, and each pass in another order."""
        self._corpus, self._seed = corpus, seed
        self._parts = [part for source in sources for part in corpus.parts_of(source)]
        self._lanes: deque[_Lane] = deque()
        self._reached: Bookmark | None = None

    def read(self, start: Bookmark, most_rows: int) -> Buffer:
        """A buffer ends with its pass. Files stay open for the one that follows it."""
        if start != self._reached:
            self._lanes = deque(map(self._lane, start.cursors))
        self._reached = None
        lanes, begun, order = self._lanes, start.begun, self._order(start.passes)
        by_part: dict[int, list[Row]] = {}
        stats = DataStats()
        rows = size = 0
        while rows < most_rows and size < most_size(most_rows) and (lanes or begun < len(order)):
            if begun < len(order) and len(lanes) < (1 if self._seed is None else FILES_AT_ONCE):
                lanes.appendleft(self._lane(Cursor(order[begun])))
                begun += 1
            lane = lanes.popleft()
            row = lane.next_row(stats)
            if row is not None:
                lanes.append(lane)
                by_part.setdefault(lane.number, []).append(row)
                rows, size = rows + 1, size + row.size
        is_over = not lanes and begun == len(order)
        cursors = tuple(lane.cursor() for lane in lanes)
        self._reached = Bookmark(start.passes + 1) if is_over else Bookmark(start.passes, begun, cursors)
        in_order = [(self._parts[part].source, row) for part in sorted(by_part) for row in by_part[part]]
        return Buffer(in_order, stats, self._reached)

    def by_count(self, start: Bookmark, edited: Collection[str]) -> Bookmark:
        """The same place, to be found in the shards with these labels by counting rows from their starts."""
        cursors = [
            replace(cursor, mark=(), skip=cursor.in_shard)
            if self._parts[cursor.part].shards[cursor.shard].label in edited
            else cursor
            for cursor in start.cursors
        ]
        return replace(start, cursors=tuple(cursors))

    def _lane(self, cursor: Cursor) -> "_Lane":
        return _Lane(self._corpus, self._parts[cursor.part], cursor)

    def _order(self, passes: int) -> list[int]:
        if self._seed is None:
            return list(range(len(self._parts)))
        return permutation(len(self._parts), [*self._seed, passes]).tolist()


class _Lane:
    """A part that is being read."""

    def __init__(self, corpus: Corpus, part: Part, cursor: Cursor) -> None:
        self._corpus, self._shards, self._source = corpus, part.shards, corpus.sources[part.source]
        self.number, self._shard, self._given = cursor.part, cursor.shard, cursor.rows
        self._mark, self._skip, self._in_shard = cursor.mark, cursor.skip, cursor.in_shard
        self._rows: Iterator[Row] | None = None

    def cursor(self) -> Cursor:
        return Cursor(self.number, self._shard, self._mark, self._skip, self._given, self._in_shard)

    def next_row(self, stats: DataStats) -> Row | None:
        while self._shard < len(self._shards) and self._given != self._source.limit:
            row = self._next_of(self._shards[self._shard], stats)
            if row is not None:
                self._mark, self._skip = (row.mark, 1) if row.mark else (self._mark, self._skip + 1)
                self._given += 1
                self._in_shard += 1
                items = sum(len(value) for value in row.data.values() if isinstance(value, list))
                return row._replace(size=check_limits(row.data, row.place) + items * _CHARACTERS_AN_ITEM)
            self._shard, self._mark, self._skip, self._in_shard, self._rows = self._shard + 1, (), 0, 0, None
        return None

    def _next_of(self, shard: Shard, stats: DataStats) -> Row | None:
        for failures in count():
            try:
                self._rows = self._rows or self._open(shard, stats)
                row = next(self._rows, None)
                if row is None:
                    _check_size(shard)
                return row
            except UserError as error:
                self._rows = None
                if not isinstance(error.__cause__, OSError):  # It is in the file, and would come again.
                    raise
                if failures == self._corpus.retries:
                    raise RunError(
                        f"{error} That was attempt {failures + 1}, and dataset.retries allows no more."
                    ) from error
                seconds = min(2**failures, _LONGEST_WAIT)
                console.warn(f"{error} Trying again in {seconds} s.")
                time.sleep(seconds)
        raise AssertionError

    def _open(self, shard: Shard, stats: DataStats) -> Iterator[Row]:
        request = Request(
            _file_of(shard),
            shard.label,
            self._source.model_copy(update={"subset": shard.subset}),
            "train",
            self._corpus.columns | set(map(column_key, self._source.columns)),
            lambda level, message: stats.count(level, message, first="", rows=0),
            streamed=True,
            start=self._mark,
        )
        return islice(readers.read(request), self._skip, None)


def _file_of(shard: Shard) -> File:
    _check_size(shard)
    try:
        return shard.open()
    except UserError as error:
        raise error from OSError(error.__cause__)  # Whatever stopped a download may pass.


def _check_size(shard: Shard) -> None:
    if shard.size is None:
        return
    file = shard.open()
    with reading(file):
        if file.stat().st_size != shard.size:
            raise RunError(f"{shard.label} has changed while it was being streamed. Restore it, and resume.")
