"""Records of cells to rows: finding the header under any title, and naming the cells."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from tunerhub.data.rows import Place, Row, column_key
from tunerhub.errors import UserError

HEADER_SEARCH = 50
Record = tuple[Place, Sequence[str]]


def known_cells(cells: Sequence[str], columns: frozenset[str]) -> int:
    return len(columns.intersection(map(column_key, cells)))


def header_index(records: Sequence[Sequence[str]], columns: frozenset[str]) -> int:
    """The first record with two known names, else with one, else the first that is as full as most."""
    for least in (2, 1):
        for index, cells in enumerate(records):
            # Below a record that is just as full, a lone known word is data.
            titles_above = all(_filled(above) < _filled(cells) for above in records[:index])
            if known_cells(cells, columns) >= least and (least == 2 or titles_above or _filled(cells) == 1):
                return index
    usual = Counter(map(_filled, records)).most_common(1)[0][0]
    return next(index for index, cells in enumerate(records) if _filled(cells) >= usual)


def rows(records: Iterable[Record], columns: frozenset[str]) -> Iterator[Row]:
    filled = (record for record in records if _filled(record[1]))
    first = list(islice(filled, HEADER_SEARCH))
    if not first:
        return
    at = header_index([cells for _, cells in first], columns)
    place, header = first[at]
    keys = [column_key(name) for name in header]
    if twice := next((key for key in keys if key in columns and keys.count(key) > 1), None):
        raise UserError(f"{place}: two columns are named {twice!r}. Rename one.")
    width = max(index for index, key in enumerate(keys) if key) + 1
    for place, cells in chain(first[at + 1 :], filled):
        if _filled(cells[width:]):
            problem = f"the row has more cells than the header's {width}. A cell with a delimiter in it needs quotes"
            yield Row(place, {}, problem)
        elif list(cells) != list(header):  # Joining files repeats the header.
            named = {name.strip(): cell for name, key, cell in zip(header, keys, cells, strict=False) if key}
            if _filled(list(named.values())):
                yield Row(place, named)


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
