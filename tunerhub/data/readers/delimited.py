"""CSV and TSV. Every cell stays text, exactly as typed."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, pairwise, takewhile
from typing import Final

from tunerhub.data.readers import table
from tunerhub.data.readers.request import Request
from tunerhub.data.rows import MAX_ROW_CHARACTERS, Mark, Row, too_long
from tunerhub.errors import UserError
from tunerhub.textfile import open_text

_DELIMITERS = ",\t;|"
_RECORDS_A_MARK = 64
_RECORDS_THAT_DECIDE = 1000
_FORMULA = re.compile(r"'*(?![+-]\d+([.,]\d+)?([eE][+-]?\d+)?\Z)[\t\r\n ]*[=+\-@]")
# The header of a file that `tunerhub predict` wrote. In any other file, an apostrophe is the user's text.
_PREDICTIONS = re.compile(r'\ufeff?("([^"]|"")*",)*"prediction(_\d+)?","truncated(_\d+)?","error(_\d+)?"')


def is_table(start: str, columns: frozenset[str]) -> bool:
    """Whether text under another extension starts with a header of known columns, and not with prose about them."""
    for mark in _DELIMITERS[:3]:
        records = _sample(start, mark)[:6]
        for header, row in pairwise(records):
            names = all(len(cell.split()) <= 3 and not cell.startswith(" ") for cell in header)
            if names and table.known_cells(header, columns) >= 2 and len(row) == len(header):
                return True
    return False


def read(request: Request, encoding: str) -> Iterator[Row]:
    with open_text(request.path, encoding, newline="") as file:
        start = file.read(1 << 18)
    declared = re.match(r'"?sep=(.)"?[\r\n]', start)
    delimiter = declared.group(1) if declared else max(_DELIMITERS, key=lambda mark: _fit(start, mark, request))
    # Where the file's own line ends are not LF, those inside its cells were converted with them.
    newline = None if re.match(r"[^\n]*\r", start) else ""
    quoted = delimiter != "\t" or request.source.format == "csv" or _tsv_is_quoted(request, encoding)
    spaced = _is_spaced(start, delimiter, request)
    marks: dict[int, Mark] = {}
    read_records = partial(_records, request, encoding, delimiter, newline, quoted, spaced)
    records = read_records(request.start, marks if request.streamed else None)
    if request.streamed and not quoted:
        records = _noting_quotes(records, request)
    first_line = request.start[1] if request.start else 1
    if request.start:  # The header is found as ever, among the file's first records.
        above = takewhile(lambda record: record[0].number < first_line, read_records())
        records = chain(table.header_candidates(above), records)
    if _PREDICTIONS.match(start):
        records = ((place, list(map(_unguarded, cells))) for place, cells in records)
    rows = table.rows(records, request)
    if not request.streamed:
        return rows
    return (row._replace(mark=marks.pop(row.place.number, ())) for row in rows if row.place.number >= first_line)


def guarded(text: str) -> str:
    """Behind an apostrophe if a spreadsheet would run it as a formula, which quotes don't prevent."""
    return f"'{text}" if _FORMULA.match(text) else text


def _unguarded(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _tsv_is_quoted(request: Request, encoding: str) -> bool:
    """Spreadsheets quote a TSV's cells, and scripts mostly don't. A quote that no writer would need is text."""
    width = 0  # It stays 0 until a line has a tab, since titles have none.
    needless = has_quotes = False
    records = _records(request, encoding, "\t", None, quoted=False)
    for _, cells in islice(records, _RECORDS_THAT_DECIDE if request.streamed else None):
        opening = [cell for cell in cells if cell.startswith('"')]
        has_quotes = has_quotes or bool(opening)
        needless = needless or any("," not in cell or not cell.endswith('"') for cell in opening)
        broken_line = needless and cells and len(cells) != width
        if any('""' in cell for cell in opening) or (opening and not width) or broken_line:
            return True
        if not width and len(cells) > 1:
            width = len(cells)
    if needless:
        _note_quotes(request)
    return not needless and (has_quotes or not request.streamed)


def _note_quotes(request: Request) -> None:
    advice = f"If they only mark cells, use {{name: {request.label}, format: csv}}"
    request.report("note", f"the quotes in {request.label} were kept as text. {advice}")


def _noting_quotes(records: Iterator[table.Record], request: Request) -> Iterator[table.Record]:
    """For a streamed file, whose first quote may come after the records that decided."""
    for place, cells in records:
        if any(cell.startswith('"') for cell in cells):
            _note_quotes(request)
        yield place, cells


def _records(
    request: Request,
    encoding: str,
    delimiter: str,
    newline: str | None,
    quoted: bool,
    spaced: bool = False,
    start: Mark = (),
    marks: dict[int, Mark] | None = None,
) -> Iterator[table.Record]:
    """`marks` gets those of some of the records, by their lines."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(request.path, encoding, newline) as file:
        cookie, line = start or (0, 1)
        file.seek(cookie)
        first_line = line
        size = 0

        def lines() -> Iterator[str]:
            nonlocal size
            while text := file.readline(MAX_ROW_CHARACTERS + 1):
                size += len(text)
                if size > MAX_ROW_CHARACTERS:
                    raise too_long(request.place(line))
                yield text

        quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
        try:
            for count, cells in enumerate(reader, 1):
                if cells != ["\x1a"]:
                    yield request.place(line), cells
                line = first_line + reader.line_num
                size = 0
                if marks is not None and count % _RECORDS_A_MARK == 0:
                    marks[line] = file.tell(), line
        except csv.Error as error:
            raise UserError(
                f"{request.place(line)}: a quoted cell is not closed properly ({error}). "
                'Inside a quoted cell, write a quote as "".'
            ) from None


def _is_spaced(start: str, delimiter: str, request: Request) -> bool:
    """Whether the delimiter is really `, `: the rows have the space too, not only the header."""
    records = _sample(start, delimiter)
    header = next((index for index, cells in enumerate(records) if table.known_cells(cells, request.columns) > 1), None)
    if header is None or not all(cell.startswith(" ") for cell in records[header][1:]):
        return False
    unquoted = re.sub(r'"[^"]*("|$)', '"', start).split("\n", header + 1)[-1]
    return not re.search(rf'{re.escape(delimiter)}[^ "\r\n]', unquoted)


def _sample(start: str, delimiter: str) -> list[list[str]]:
    try:
        records = csv.reader(io.StringIO(start[:100_000], newline=None), delimiter=delimiter)
        return list(islice((cells for cells in records if any(cells)), table.HEADER_SEARCH))
    except csv.Error:
        return []


def _fit(start: str, delimiter: str, request: Request) -> tuple[int, float]:
    """How well a delimiter explains the file: known names in the header, then rows as wide as the header."""
    records = _sample(start, delimiter)
    if not any(cell.strip() for cells in records for cell in cells):
        return 0, 0.0
    records = records[table.header_index(records, request.columns) :]
    header = records[0]
    even = sum(len(cells) == len(header) for cells in records) / len(records)
    known = table.known_cells(header, request.columns)
    return known, even if known or len(header) > 1 else 0.0
