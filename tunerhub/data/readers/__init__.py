"""One file to rows. The content decides the format, since extensions are often wrong."""

import re
from collections.abc import Iterator
from pathlib import Path

from tunerhub.data.readers import columnar, delimited, json_rows, plain_text, workbook
from tunerhub.data.readers.request import Request
from tunerhub.data.rows import MAX_ROW_CHARACTERS, Row
from tunerhub.errors import UserError
from tunerhub.textfile import COMPRESSED_SUFFIXES, File, detect_encoding, open_bytes, open_text, reading

PROSE = (".txt", ".text", ".md", ".rst")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".feather", *PROSE)

_ZIP_START = b"PK\x03\x04"
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*(\{\s*["}]|\[\s*\{|\]\s*$|"[^\n]*"\s*[,\]]))')


def suffix(path: File) -> str:
    """The extension, under that of any compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix


def is_workbook(path: File) -> bool:
    with reading(path), open_bytes(path) as file:
        return file.read(len(_ZIP_START)) == _ZIP_START


def read(request: Request) -> Iterator[Row]:
    try:
        with reading(request.path):
            folder = request.path.parent
            for row in _read(request):
                yield Row(row.place, row.data, row.problem, row.divisible, folder, mark=row.mark)
    except MemoryError:
        # Arrow unpacks a batch whole, and tells its size only afterwards.
        raise UserError(
            f"{request.label} unpacks to more than fits in memory. Is a row longer than the limit of "
            f"{MAX_ROW_CHARACTERS:,} characters?"
        ) from None


def _read(request: Request) -> Iterator[Row]:
    with open_bytes(request.path) as file:
        start = file.read(8)
    if start.startswith(b"PAR1") and not start[4:].isalnum():
        return columnar.read_parquet(request)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return columnar.read_arrow(request)
    if start.startswith(_ZIP_START):
        return workbook.read(request)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{request.label} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    return _read_text_file(request)


def _read_text_file(request: Request) -> Iterator[Row]:
    encoding = request.source.encoding or detect_encoding(request.path, request.streamed)
    if not request.source.encoding and not encoding.startswith("utf"):
        request.report("note", f"{request.label} is not UTF-8, and was read as {encoding}")
    with open_text(request.path, encoding) as file:
        start = file.read(1 << 16).lstrip("\ufeff")
    if start[:1024].count("\x00") > 32:
        raise UserError(f"{request.label} is not text, and not Parquet, Arrow or xlsx either.")
    chosen = request.source.format or _recognise(start, request)
    readers = {"json": json_rows.read, "csv": delimited.read, "text": plain_text.read, "lines": plain_text.read_lines}
    return readers[chosen](request, encoding)


def _recognise(start: str, request: Request) -> str:
    if _JSON_START.match(start):
        return "json"
    if suffix(request.path) in (".csv", ".tsv", ".xls", ".xlsx") or delimited.is_table(start, request.columns):
        return "csv"
    if suffix(request.path) in (".json", ".jsonl", ".ndjson"):
        return "json"
    if suffix(request.path) in (*PROSE, ""):
        return "text"
    raise UserError(
        f"{request.label} is neither JSON nor a table with known columns. "
        "To read it all the same, name its format, as in {name: FILE, format: text}."
    )
