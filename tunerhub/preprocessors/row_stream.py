"""The rows on their way to being encoded: through plugins, held to one kind for each file, and in batches."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import Any

from tunerhub.data.rows import Place, Row
from tunerhub.data.stats import DataStats
from tunerhub.errors import RowError
from tunerhub.preprocessors.base import Preprocessor, PreprocessorPlugin

BATCH_ROWS = 256
BATCH_BYTES = 8 * 2**20
"""Each worker has a few batches on their way, and rows may hold images."""
_ROWS_THAT_DECIDE = 64

Sourced = tuple[int, Row]
"""A row, after the index of its source."""


def edited(name: str, plugin: PreprocessorPlugin, rows: Iterator[Sourced], stats: DataStats) -> Iterator[Sourced]:
    """A plugin sees plain dicts. What it yields takes the place of the row that it saw last."""
    unreadable: list[Sourced] = []
    last_source, last_row = 0, Row(Place(name, 0), {})
    taken = yielded = 0
    first_removed = None

    def feed() -> Iterator[dict[str, Any]]:
        nonlocal last_source, last_row, taken, first_removed
        for source, row in rows:
            if row.problem:
                unreadable.append((source, row))
                continue
            last_source, last_row = source, row
            taken += 1
            plugin.folder = row.folder
            yield row.data
            if first_removed is None and yielded < taken:
                first_removed = row.place

    for data in plugin.edit_rows(feed()):
        yield from unreadable
        unreadable.clear()
        yielded += 1
        yield last_source, last_row._replace(data=data)
    yield from unreadable
    if yielded < taken:
        stats.count("removed", f"removed by {name}", first_removed or last_row.place, taken - yielded)


def batches(rows: Iterator[Sourced], most_rows: int, most_size: int) -> Iterator[list[Sourced]]:
    batch: list[Sourced] = []
    size = 0
    for source, row in rows:
        batch.append((source, row))
        size += row.size
        if len(batch) == most_rows or size >= most_size:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def of_one_kind(rows: Iterator[Sourced], preprocessor: Preprocessor, known: dict[str, str] | None) -> Iterator[Sourced]:
    """A row that lacks a column must not train as something else, so it must be of its file's usual kind.

    For files that come a piece at a time, `known` keeps their kinds from one call to the next.
    """
    for (source, origin), file_rows in groupby(rows, lambda sourced: (sourced[0], sourced[1].place.origin)):
        judged = ((row, _kind(row, preprocessor)) for _, row in file_rows)
        first = list(islice(judged, _ROWS_THAT_DECIDE))
        counts = Counter(kind for _, kind in first if kind)
        usual = max(counts, key=counts.__getitem__, default=None)
        if known is not None and usual:
            usual = known.setdefault(origin, usual)
        for row, kind in chain(first, judged):
            if usual and kind and kind != usual:
                problem = (
                    f"the row is {kind}, with the columns {', '.join(map(str, row.data))}, but the rows around it are "
                    f"{usual}. Mend its columns, or put each kind of row in a file of its own"
                )
                row = row._replace(problem=problem)
            yield source, row


def _kind(row: Row, preprocessor: Preprocessor) -> str | None:
    try:
        return None if row.problem else preprocessor.kind_of(row.data)
    except RowError:
        return None  # Encoding the row raises it again, with its place.
