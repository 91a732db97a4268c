"""Records of cells to rows: finding the header under any title, and naming the cells."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat

from tunerhub.data.readers.request import Request
from tunerhub.data.rows import Place, Row, column_key, from_table
from tunerhub.errors import UserError, brief

HEADER_SEARCH = 50
Record = tuple[Place, Sequence[str]]


def known_cells(cells: Sequence[str], columns: frozenset[str]) -> int:
    return len(columns.intersection(map(column_key, cells)))


def header_index(records: Sequence[Sequence[str]], columns: frozenset[str]) -> int:
    """The first record that is as full as most, unless it has no known name and a later one clearly is the header."""
    usual = Counter(map(_filled, records)).most_common(1)[0][0]
    first = next(index for index, cells in enumerate(records) if _filled(cells) >= usual)
    if known_cells(records[first], columns):
        # A table whose rows are mostly fuller than its header still has its names at the top.
        return next((index for index in range(first) if known_cells(records[index], columns) >= 2), first)
    known = (index for index, cells in enumerate(records) if known_cells(cells, columns) >= (2 if index > 1 else 1))
    return next(known, first)


def header_candidates(records: Iterable[Record]) -> list[Record]:
    return list(islice((record for record in records if _filled(record[1])), HEADER_SEARCH))


def rows(records: Iterable[Record], request: Request, pad: bool = False) -> Iterator[Row]:
    """With `pad`, cells that a record lacks at its end are empty; else the record was cut short."""
    columns = request.columns
    filled = (record for record in records if _filled(record[1]))
    first = header_candidates(filled)
    if not first:
        return
    skipped = header_index([cells for _, cells in first], columns)
    place, header = first[skipped]
    if skipped:
        request.report("note", f"{place} is the header; {brief(' '.join(first[0][1]).strip(), 50)} above it is skipped")
    keys = [column_key(name) for name in header]
    for key in keys:
        if key in columns and keys.count(key) > 1:
            raise UserError(f"{place}: two columns are named {key!r}. Rename one.")
    width = max(index for index, key in enumerate(keys) if key) + 1
    names = [name.strip() if column_key(name) else f"Unnamed: {index}" for index, name in enumerate(header)]
    for name, count in Counter(names).items():
        if count > 1:
            request.report("warning", f"{place}: {count} columns are named {name!r}, and only the last is read")
    unnamed = {name for name, key in zip(names, keys, strict=True) if not key}
    for place, cells in chain(first[skipped + 1 :], filled):
        lacking = [key for key in keys[len(cells) :] if key in columns]
        if _filled(cells[width:]):
            problem = f"the row has more cells than the header's {width}. A cell with a delimiter in it needs quotes"
            yield Row(place, {}, problem)
        elif lacking and not pad:
            yield Row(place, {}, f"the row ends before its {lacking[0]!r} cell")
        elif width == 1 or list(cells) != list(header):  # Joining files repeats the header.
            named = {name: from_table(cell) for name, cell in zip(names, chain(cells, repeat("")), strict=False)}
            if any(cell.strip() for key, cell in zip(keys, cells, strict=False) if key):
                yield Row(place, {name: cell for name, cell in named.items() if cell or name not in unnamed})


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
