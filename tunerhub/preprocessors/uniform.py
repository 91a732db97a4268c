"""Holding each file to one kind of row, so that a row with a missing column isn't trained as something else."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice
from typing import Any

from tunerhub.data.rows import Row
from tunerhub.errors import RowError

_ROWS_THAT_DECIDE = 64

Sourced = tuple[int, Row]


def of_one_kind(rows: Iterator[Sourced], kind_of: Callable[[dict[str, Any]], str | None]) -> Iterator[Sourced]:
    """A row of another kind than most of its file's first rows gets a problem."""
    for (source, _), group in groupby(rows, lambda sourced: (sourced[0], sourced[1].place.origin)):
        judged = ((row, _kind(row, kind_of)) for _, row in group)
        first = list(islice(judged, _ROWS_THAT_DECIDE))
        counts = Counter(kind for _, kind in first if kind)
        usual = max(counts, key=counts.__getitem__, default=None)
        for row, kind in chain(first, judged):
            if usual and kind and kind != usual:
                problem = (
                    f"the row is {kind}, with the columns {', '.join(map(str, row.data))}, but the rows around it are "
                    f"{usual}. Mend its columns, or put each kind of row in a file of its own"
                )
                yield source, row._replace(problem=problem)
            else:
                yield source, row


def _kind(row: Row, kind_of: Callable[[dict[str, Any]], str | None]) -> str | None:
    try:
        return None if row.problem else kind_of(row.data)
    except RowError:
        return None  # Encoding the row raises it again, with its place.
