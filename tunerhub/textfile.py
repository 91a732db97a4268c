"""Opening text files in the encodings and compressions that editors, spreadsheets and shells save them in."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, Protocol

import chardet

from tunerhub.errors import UserError, brief, cause

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_CHARACTERS = 16_000_000
MAX_EXPANSION = 16
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")

# What opens a compressed file, and how such a file starts.
_SIGNATURES: dict[Callable[..., Any], bytes] = {
    gzip.open: rb"\x1f\x8b",
    bz2.open: rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    lzma.open: rb"\xfd7zXZ\x00",
    zstd.open: rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_BLOCK = 1 << 12
_SAMPLE_BYTES = 1 << 17
_SEARCHED_BYTES = 1 << 26
_CLEAR_LEAD = 1.5
_NOT_WESTERN = re.compile(rb"(?:([\x80-\xff])(?!\1)){6}")
"""Western text has its accents and marks in ones and twos."""
_NAME_THE_ENCODING = "Save it as UTF-8, or name a data file's encoding, as in {name: FILE, encoding: shift_jis}."


class File(Protocol):
    """As much of a `Path` as reading needs. A file on a hub has that too."""

    @property
    def name(self) -> str: ...

    @property
    def parent(self) -> Path: ...

    def open(self, mode: Literal["rb"]) -> io.BufferedReader: ...

    def stat(self) -> os.stat_result: ...


class RepeatedKeyError(ValueError):
    """An object has a key twice, so one of its values would be lost."""


def unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """An `object_pairs_hook` for `json`, which by itself keeps a key's last value."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RepeatedKeyError(f"the key {brief(key, 60)} is given twice in one object")
    return mapping


@contextmanager
def open_bytes(path: File) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if it is compressed."""
    with path.open("rb") as file:
        start = file.peek(10)
        unpack = next((opener for opener, signature in _SIGNATURES.items() if re.match(signature, start)), None)
        if unpack is None:
            yield file
            return
        with unpack(file, "rb") as unpacked:
            yield unpacked


def most_characters(path: File) -> int:
    """How much of a file may be held as one piece. Only a compressed file can have more."""
    return max(MAX_CHARACTERS, MAX_EXPANSION * path.stat().st_size)


@contextmanager
def reading(path: File) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}.") from error


@contextmanager
def open_text(path: File, encoding: str | None = None, newline: str | None = None) -> Iterator[IO[str]]:
    encoding = encoding or detect_encoding(path)
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with reading(path):
        try:
            with open_bytes(path) as packed, io.TextIOWrapper(packed, encoding=codec, newline=newline) as file:
                yield file
        except UnicodeError as error:
            raise _undecodable(path, encoding) from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        limit = most_characters(path)
        text = file.read(limit + 1)
    if len(text) > limit:
        raise UserError(f"{path} unpacks to more than the limit of {MAX_CHARACTERS:,} characters.")
    return text


def read_json(path: Path, strict: bool = False) -> Any:
    """With `strict`, a key given twice is an error."""
    try:
        return json.loads(read_text(path), object_pairs_hook=unique_keys if strict else None)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except RepeatedKeyError as error:
        raise UserError(f"{path}: {error}. Keep one.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply.") from error


def read_json_object(path: Path, strict: bool = False) -> dict[str, Any]:
    """`strict` is for the user's own files. A model's are read as transformers reads them."""
    value = read_json(path, strict)
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def detect_encoding(path: File, by_start: bool = False) -> str:
    """With `by_start`, a file that starts in ASCII is taken for UTF-8."""
    sample = _sample(path, _SAMPLE_BYTES if by_start else _SEARCHED_BYTES)
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, prefer_superset=True, compat_names=False, no_match_encoding=None
    )
    best = guesses[0]["encoding"]
    if best is None:
        raise UserError(f"{path} is not text in any known encoding. {_NAME_THE_ENCODING}")
    if best.startswith("utf"):
        return best
    if _is_damaged_utf8(sample):
        raise _undecodable(path, "utf-8")
    least = guesses[0]["confidence"] / _CLEAR_LEAD
    close = [str(guess["encoding"]) for guess in guesses if guess["confidence"] >= least]
    if "cp1252" in close and not _NOT_WESTERN.search(sample):
        return "cp1252"  # A few accents fit a dozen code pages, and this is by far the commonest.
    rivals = [best, *(encoding for encoding in close[1:] if encoding.startswith("cp125"))]
    # Where most of the text is English, that is all that chardet's scores say.
    if len({sample.decode(encoding, "ignore") for encoding in rivals}) > 1 or guesses[0]["language"] == "en":
        raise UserError(f"{path} is not UTF-8, and its text fits several encodings. {_NAME_THE_ENCODING}")
    return best


def _sample(path: File, searched: int) -> bytes:
    """The bytes from where the file stops being ASCII, which tells no encoding from another. Empty reads as UTF-8."""
    with reading(path), open_bytes(path) as file:
        while file.tell() < searched and (block := file.read(_BLOCK)):
            # UTF-16 and UTF-32 spell ASCII with zeros, which a stray one among text is too few for.
            if not block.isascii() or block.count(0) > len(block) // 16:
                return block + file.read(_SAMPLE_BYTES)
    return b""


def _is_damaged_utf8(sample: bytes) -> bool:
    """One bad byte rules UTF-8 out for chardet, and any other encoding would garble all the good characters."""
    text = sample.decode("utf-8", "ignore")
    good_characters = len(text) - len(text.encode("ascii", "ignore"))
    bad_bytes = len(sample) - len(text.encode())
    return good_characters > bad_bytes


def _undecodable(path: File, encoding: str) -> UserError:
    """The error for the first bad byte. Finding its line takes another reading."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    problem = "the file ends inside a character"
    with reading(path), open_bytes(path) as file:
        try:
            while block := file.read(_SAMPLE_BYTES):
                line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
            problem = f"the byte {error.object[error.start]:#04x} is not {encoding.removesuffix('-sig').upper()}"
        except UnicodeError as error:
            problem = f"this is not {encoding.upper()} ({cause(error)})"
    return UserError(f"{path}, line {line}: {problem}. {_NAME_THE_ENCODING}")
