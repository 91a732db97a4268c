"""Opening text files in the encodings that editors, spreadsheets and shells save them in."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tunerhub.errors import UserError, cause

_BLOCK = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HIGH_RUN = re.compile(rb"[\x80-\xff]+")
# What the letters of Central European and MS-DOS code pages look like in Windows-1252.
_SIGN_IN_A_WORD = re.compile("[a-z][³¹¿¼¾±¶‚„ƒ†‡‰ˆ¤¥¢][a-z]")
_CHINESE_RUN = re.compile("[^\x00-\x7f]+")


def open_bytes(path: Path) -> IO[bytes]:
    """The file's bytes, unpacked if it is gzipped."""
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return io.BufferedReader(gzip.GzipFile(path)) if zipped else path.open("rb")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def open_text(path: Path, encoding: str | None = None, newline: str | None = None) -> Iterator[IO[str]]:
    encoding = encoding or detect_encoding(path)
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with reading(path), io.TextIOWrapper(open_bytes(path), encoding=encoding, newline=newline) as file:
            yield file
    except UnicodeError as error:
        raise UserError(f"{path} is not valid {encoding} text ({cause(error)}).") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def detect_encoding(path: Path) -> str:
    """UTF-8, -16 or -32, GB18030 or Windows-1252. Anything else is an error, never a guess."""
    with reading(path), open_bytes(path) as file:
        start = file.read(4096)
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        even, odd = start[0::2].count(0), start[1::2].count(0)
        if abs(even - odd) > len(start) // 16:
            return "utf-16-be" if even > odd else "utf-16-le"
        file.seek(0)
        line, saw_utf8 = 1, False
        while block := file.read(_BLOCK) + file.readline():
            try:
                block.decode("utf-8")
            except UnicodeDecodeError as error:
                sample = block + file.read(_BLOCK) + file.readline()
                if not saw_utf8 and (legacy := _legacy_encoding(sample)):
                    return legacy
                line += block.count(b"\n", 0, error.start)
                raise UserError(
                    f"{path}, line {line}: the byte {block[error.start]:#04x} is not UTF-8, and the file is not "
                    "clearly GB18030 or Windows-1252. Save it as UTF-8, or name a data file's encoding, as in "
                    "{name: FILE, encoding: shift_jis}."
                ) from error
            line += block.count(b"\n")
            saw_utf8 = saw_utf8 or not block.isascii()
    return "utf-8"


def _legacy_encoding(sample: bytes) -> str | None:
    runs = _HIGH_RUN.findall(sample)
    # Other encodings seldom form valid UTF-8 by chance, so this much of it means a damaged UTF-8 file.
    if sum(len(run) for run in runs if _decode(run, "utf-8")) * 3 > sum(map(len, runs)):
        return None
    chinese, western = _reads_as_chinese(sample), _reads_as_western(sample, runs)
    if chinese == western:
        return None
    return "gb18030" if chinese else "cp1252"


def _reads_as_chinese(sample: bytes) -> bool:
    """Chinese is made of GB2312's characters, which mostly stand next to one another."""
    runs = _CHINESE_RUN.findall(_decode(sample, "gb18030") or "")
    characters = "".join(runs)
    codes = [code for character in characters if (code := character.encode("gb2312", "ignore"))]
    if not characters or len(codes) < 0.6 * len(characters):
        return False
    leads = [code[0] for code in codes]
    # Korean and Japanese EUC files decode too: Hangul fills only the rows up to 0xC8, and kana rows 0xA4 and 0xA5.
    korean = sum(0xB0 <= lead <= 0xC8 for lead in leads) >= 20 and max(leads) <= 0xC8
    japanese = sum(lead in (0xA4, 0xA5) for lead in leads) > 0.2 * len(leads)
    return not korean and not japanese and sum(len(run) for run in runs if len(run) > 1) >= len(characters) / 2


def _reads_as_western(sample: bytes, runs: list[bytes]) -> bool:
    """Western text has its accents and typographic marks in ones and twos, among plain letters."""
    in_long_runs = sum(len(run) for run in runs if len(run) > 3 and len(set(run)) > 1)
    text = _decode(sample, "cp1252")
    return text is not None and not _SIGN_IN_A_WORD.search(text) and in_long_runs <= sum(map(len, runs)) / 4


def _decode(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None
