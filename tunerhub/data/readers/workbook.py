"""Excel workbooks. A cell becomes the text that the sheet shows."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from typing import IO, Any

from tunerhub import libraries
from tunerhub.data.readers import table
from tunerhub.data.readers.request import SPLIT_NAMES, Request, choose_split, subset_of
from tunerhub.data.rows import MAX_ROW_BYTES, Row, column_key, too_long
from tunerhub.errors import UserError, cause, suggest
from tunerhub.textfile import open_bytes

_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError)  # XML parsers raise kinds of SyntaxError.
_PLAIN_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_ROW_OR_TEXT_END = re.compile(rb"[/:](row|si)>")
_NEVER_READ = re.compile(r"xl/(media/|embeddings/|pivotCache/|calcChain|.*\.(bin|data)$)")
MAX_SHARED_BYTES = 1 << 30
_ESCAPE = re.compile(r"_x((?i:00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2}|FFF[EF]))_")


class _Nothing(str):
    """A cell with no stored value. It reads as empty text."""


_NO_VALUE = _Nothing()


class Shown(str):
    """The text that a number, a date or a truth value shows. Another workbook can be given the cell as it was."""

    value: Any
    number_format: str


def read(request: Request) -> Iterator[Row]:
    openpyxl = libraries.require("openpyxl", f"reading {request.path}")
    with open_bytes(request.path) as file:
        try:
            _check_sizes(file, request)
            has_pictures = any(name.startswith("xl/media/") for name in zipfile.ZipFile(file).namelist())
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                formulas = openpyxl.load_workbook(file, read_only=True)
        except UserError:
            raise
        except (*_DAMAGE, KeyError, ValueError, OSError) as error:
            raise UserError(
                f"{request.label} is a zip archive but not a readable workbook ({cause(error)}). Unpack an archive."
            ) from error
        try:
            sheet = _choose({sheet.title: sheet for sheet in book.worksheets}, request)
            rows = table.rows(_calculated(_records(sheet, request), formulas[sheet.title]), request, pad=True)
            yield from map(_with_image_path, rows) if has_pictures else rows
        except _DAMAGE as error:
            raise UserError(f"{request.label} is damaged ({cause(error)}).") from error


def _with_image_path(row: Row) -> Row:
    """A picture that was pasted into a sheet is in no cell's value."""
    for name, value in row.data.items():
        if column_key(name) in ("image", "images") and not value:
            return row._replace(
                problem=f"its cell for {name!r} is empty, and pictures that are pasted into a workbook can't be read. "
                "Save them as files, and write their paths there"
            )
    return row


def _check_sizes(file: IO[bytes], request: Request) -> None:
    """openpyxl holds a row whole, and all the texts that cells share, before we see any of them."""
    with zipfile.ZipFile(file) as archive:
        for part in archive.infolist():
            if part.file_size <= MAX_ROW_BYTES or _NEVER_READ.match(part.filename):
                continue
            with archive.open(part) as content:
                unbroken = 0
                while block := content.read(1 << 20):
                    unbroken = 0 if _ROW_OR_TEXT_END.search(block) else unbroken + len(block)
                    if unbroken > MAX_ROW_BYTES:
                        raise too_long(f"{request.label}, {part.filename}")
            if part.file_size > MAX_SHARED_BYTES and "worksheets/" not in part.filename:
                raise UserError(
                    f"{request.label}: {part.filename} unpacks to more than the limit of {MAX_SHARED_BYTES:,} bytes. "
                    "Save the sheet as CSV."
                )


def _calculated(records: Iterator[table.Record], formulas: Any) -> Iterator[table.Record]:
    """A script may write a formula without its result, and the cell would then read as empty."""
    formulas.reset_dimensions()
    for (place, cells), written in zip(records, formulas.iter_rows(), strict=True):
        for text, cell in zip(cells, written, strict=True):
            if cell.data_type == "f" and text is _NO_VALUE:
                raise UserError(
                    f"{place}: the cell {cell.coordinate} is a formula with no stored result. "
                    "Open the workbook in a spreadsheet program and save it again."
                )
        yield place, cells


def _choose(sheets: dict[str, Any], request: Request) -> Any:
    wanted = subset_of(request.source)
    if wanted:
        if wanted not in sheets:
            raise UserError(f"{request.label} has no sheet {wanted!r}. {suggest(wanted, sheets)}")
        return sheets[wanted]
    known = {}
    for title, sheet in sheets.items():
        start = [cells for _, cells in islice(_records(sheet, request), table.HEADER_SEARCH) if any(cells)]
        if start:
            known[title] = max(table.known_cells(cells, request.columns) for cells in start)
    likely = [title for title, count in known.items() if count >= min(2, max(known.values()))] or list(sheets)[:1]
    if len(likely) == 1:
        return sheets[likely[0]]
    if request.source.split or set(map(column_key, likely)) & set(SPLIT_NAMES[request.side]):
        return sheets[choose_split(likely, request.source, request.side)]
    raise UserError(
        f"{request.label} has data on several sheets: {', '.join(likely)}. "
        f"Name one, as in {{name: {request.label}, subset: {likely[0]}}}."
    )


def _records(sheet: Any, request: Request) -> Iterator[table.Record]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield request.place(number, f"sheet {sheet.title}, row"), [_read_cell(cell) for cell in cells]


def _read_cell(cell: Any) -> str:
    if cell.value is None or isinstance(cell.value, str):
        return _shown(cell)
    text = Shown(_shown(cell))
    text.value, text.number_format = cell.value, cell.number_format
    return text


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return "" if cell.data_type == "str" else _NO_VALUE  # A formula's result may be the empty text.
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match.group(1), 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    style = _PLAIN_FORMAT.fullmatch(cell.number_format or "")
    if not style:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    grouped, zeros, decimals, percent = style.groups("")
    width = len(zeros) + (len(decimals) + 1 if decimals else 0)
    number = Decimal(f"{value:.15g}") * (100 if percent else 1)
    rounded = number.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(400))
    separator = "," if grouped else ""
    return f"{rounded:0{width}{separator}.{len(decimals)}f}{percent}"
