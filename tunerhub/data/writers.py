"""Rows to JSON Lines, CSV or a workbook, a row at a time. Text stays text, and the readers give it back."""

import base64
import csv
import datetime
import decimal
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunerhub import libraries
from tunerhub.data.readers.delimited import guarded
from tunerhub.data.readers.workbook import Shown
from tunerhub.data.rows import Number

SHEET_ROWS, SHEET_COLUMNS, CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_DIGITS = 15  # A spreadsheet keeps no more of a number.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.(\d+))?")
# What XML forbids or would change, and text that looks like the escape for it.
_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")

Rows = Iterable[Mapping[str, Any]]


def as_json(value: Any) -> str:
    """Strict JSON for anything that a reader yields. Numbers keep their spelling, and NaN is null."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_json(as_text(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if _is_null(value):
        return "null"
    if isinstance(value, int | Number | decimal.Decimal) or (isinstance(value, float) and math.isfinite(value)):
        return as_text(value)
    return json.dumps(as_text(value), ensure_ascii=False)


def as_text(value: Any) -> str:
    """What a table's cell holds."""
    if isinstance(value, str):
        return value
    if _is_null(value):
        return ""
    if isinstance(value, Mapping | list | tuple):
        return as_json(value)
    if isinstance(value, Number):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def fits_a_cell(text: str) -> bool:
    """Excel counts in UTF-16, and openpyxl would silently cut the escaped text."""
    return len(_escaped(text).encode("utf-16-le")) <= 2 * CELL_CHARACTERS


def in_cells(text: str) -> list[str]:
    """A text in pieces that each fit a cell."""
    if fits_a_cell(text):
        return [text]
    return in_cells(text[: len(text) // 2]) + in_cells(text[len(text) // 2 :])


def _write_json_lines(path: Path, columns: Sequence[str], rows: Rows) -> None:
    # Half of a character comes out as JSON's own escape for it.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(as_json(row) + "\n" for row in rows)


def _write_csv(path: Path, columns: Sequence[str], rows: Rows) -> None:
    # Excel takes a file for UTF-8 only by its byte order mark. With CRLF after rows, a cell's own would be read as LF.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(guarded(as_text(column)) for column in columns)
        writer.writerows([guarded(as_text(row.get(column))) for column in columns] for row in rows)


def _write_workbook(path: Path, columns: Sequence[str], rows: Rows) -> None:
    openpyxl = libraries.require("openpyxl", "writing a workbook")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")
    sheet.freeze_panes = "A2"

    def cell(value: Any) -> Any:
        content, number_format = _in_sheet(value)
        if content == "":
            return None
        made = openpyxl.cell.WriteOnlyCell(sheet, content)
        made.number_format = number_format
        if isinstance(content, str):
            made.data_type = "s"  # Or `=1+1` would be a formula, and `#N/A` an error.
        return made

    sheet.append([cell(as_text(column)) for column in columns])
    for row in rows:
        sheet.append([cell(row.get(column)) for column in columns])
    book.save(path)


def _in_sheet(value: Any) -> tuple[Any, str]:
    """A cell's content and its format. A number is text where the sheet would show other digits."""
    if isinstance(value, Shown):
        return value.value, value.number_format
    if isinstance(value, bool):
        return value, "General"
    text = as_text(value)
    number = _PLAIN_NUMBER.fullmatch(text) if isinstance(value, int | float | decimal.Decimal) else None
    if number and sum(map(str.isdigit, text)) <= _DIGITS:
        return float(text), f"0.{'0' * len(number[3])}" if number[3] else "0"
    return _escaped(text), "@"


def _escaped(text: str) -> str:
    return _TO_ESCAPE.sub(lambda match: f"_x{ord(match.group()):04X}_", text)


WRITERS: dict[str, Callable[[Path, Sequence[str], Rows], None]] = {
    ".jsonl": _write_json_lines,
    ".csv": _write_csv,
    ".xlsx": _write_workbook,
}
"""By a file's suffix. A table has all of the columns, and a line of JSON only its row's own."""
