"""JSON: an array, one object a line, or pretty-printed objects in a row, all read as one stream of values."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from tunerhub.data.readers.json_wrappers import unwrap
from tunerhub.data.readers.marks import MarkedText
from tunerhub.data.readers.request import Request
from tunerhub.data.rows import MAX_ROW_CHARACTERS, Mark, Number, Place, Row, as_row, is_message, too_deep, too_long
from tunerhub.errors import UserError
from tunerhub.textfile import MAX_EXPANSION, RepeatedKeyError, most_characters, open_text, unique_keys

MAX_WRAPPER_CHARACTERS = 1 << 30
_BLOCK = 1 << 16
# Joining files leaves byte order marks between rows, and DOS tools end a file with Ctrl-Z.
_CONTENT = re.compile(r"[^\s,\ufeff\x1a]")
_DECODER = json.JSONDecoder(
    parse_float=Number, parse_constant=lambda name: None, strict=False, object_pairs_hook=unique_keys
)
_FORGIVING = json.JSONDecoder(strict=False)


class _Malformed(Exception):
    pass


class _Stream:
    """A window on the file that grows only as far as one value needs."""

    def __init__(self, file: IO[str], request: Request) -> None:
        self.file = MarkedText(file)
        self.request = request
        self.text = ""
        self.position = 0
        self.line = 1

    @property
    def place(self) -> Place:
        return self.request.place(self.line)

    def mark(self, *within_array: int) -> Mark:
        """Of the next value. Inside an array, it also has the line that opened that, and the rows so far."""
        if not self.request.streamed:
            return ()
        return (*self.file.mark(len(self.text) - self.position), self.line, *within_array)

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.position, to)
        self.position = to

    def grow(self, limit: int = MAX_ROW_CHARACTERS) -> bool:
        held = len(self.text) - self.position
        more = self.file.read(max(_BLOCK, min(held, limit - held)))
        self.text = self.text[self.position :] + more
        self.position = 0
        return bool(more)

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        while not (match := _CONTENT.search(self.text, self.position)):
            self.advance(len(self.text))
            if not self.grow():
                return ""
        self.advance(match.start())
        return match.group()

    def value(self, limit: int) -> Any:
        """The next value. One with a key twice is passed before it is refused, so the rows after it can be read."""
        try:
            return self._decode(_DECODER, limit)
        except RepeatedKeyError:
            self._decode(_FORGIVING, limit)
            raise

    def _decode(self, decoder: json.JSONDecoder, limit: int) -> Any:
        while True:
            try:
                value, end = decoder.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                lines = self.text.count("\n", self.position, error.pos)
                cut_short = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                if cut_short and len(self.text) - error.pos > MAX_ROW_CHARACTERS:
                    raise too_long(self.request.place(self.line + lines)) from None
                if cut_short and len(self.text) - self.position > limit:
                    raise self._too_large(limit) from None
                if not (cut_short and self.grow(limit)):
                    where = f"line {self.line + lines}" if lines else f"column {error.colno}"
                    raise _Malformed(f"not valid JSON ({error.msg.removesuffix(' at')}, at {where})") from None
            except RecursionError:
                raise too_deep(self.place) from None
            except RepeatedKeyError:
                raise
            except ValueError as error:
                raise _Malformed(f"not valid JSON ({error})") from None
            else:
                self.advance(end)
                return value

    def _too_large(self, limit: int) -> UserError:
        error = too_long(self.place)
        if self.request.streamed:
            return UserError(f"{error} An object that holds all the rows can't be streamed. Write one row a line.")
        if limit == MAX_ROW_CHARACTERS:
            return error
        return UserError(
            f"{error} An object that holds the rows may have {MAX_WRAPPER_CHARACTERS:,}, and at most "
            f"{MAX_EXPANSION} times the size of a compressed file. Unpack the file, or write one row a line."
        )

    def at_line_end(self) -> bool:
        return self.text[self.position : self.position + 1] in ("", "\n")

    def skip_row(self) -> None:
        """Go past a malformed row: its line, or if it is pretty-printed, up to the next one that starts as it did."""
        indent = self.position - self.text.rfind("\n", 0, self.position) - 1
        pretty = re.match(r"[\[{][ \t]*\n", self.text[self.position : self.position + 80])
        boundary = re.compile(rf"\n[ \t]{{0,{indent}}}(?=[\[{{])" if pretty else r"\n")
        place = self.place
        passed = 0
        while not (match := boundary.search(self.text, self.position)):
            passed += len(self.text) - self.position
            if passed > MAX_ROW_CHARACTERS:
                raise too_long(place)
            self.advance(max(self.position, len(self.text) - indent - 1))
            if not self.grow():
                self.advance(len(self.text))
                return
        self.advance(match.end())


def read(request: Request, encoding: str) -> Iterator[Row]:
    # A bare list of messages is one row, not an array of rows.
    arrays_are_rows = _starts_with_conversation(request, encoding)
    with open_text(request.path, encoding) as file:
        stream = _Stream(file, request)
        first = not request.start
        if request.start:
            cookie, characters, stream.line, *within_array = request.start
            stream.file.go_to(cookie, characters)
            if within_array:
                yield from _array(stream, *within_array)
        while start := stream.peek():
            if start == "[" and not arrays_are_rows:
                stream.advance(stream.position + 1)
                yield from _array(stream, stream.line, 0)
            else:
                yield from _top_value(stream, first)
            first = False


def _starts_with_conversation(request: Request, encoding: str) -> bool:
    with open_text(request.path, encoding) as file:
        stream = _Stream(file, request)
        if stream.peek() != "[":
            return False
        stream.advance(stream.position + 1)
        with suppress(_Malformed, RepeatedKeyError):
            return bool(stream.peek()) and is_message(stream.value(MAX_ROW_CHARACTERS))
    return False


def _top_value(stream: _Stream, first: bool) -> Iterator[Row]:
    place = stream.place
    request = stream.request
    mark = () if first else stream.mark()
    may_be_large = first and not request.streamed
    limit = min(MAX_WRAPPER_CHARACTERS, most_characters(request.path)) if may_be_large else MAX_ROW_CHARACTERS
    try:
        value = stream.value(limit)
        if isinstance(value, str) and not stream.at_line_end():
            raise _Malformed("not valid JSON (this is only a part of a row)")
    except _Malformed as problem:
        yield Row(place, {}, str(problem))
        stream.skip_row()
        return
    except RepeatedKeyError as problem:
        yield Row(place, {}, str(problem))
        return
    inner = unwrap(value, request) if first and not stream.peek() else None
    if inner is None:
        yield _marked(as_row(value, place), mark)
    else:
        yield from (as_row(item, request.place(number, "row")) for number, item in enumerate(inner, 1))


def _array(stream: _Stream, opening_line: int, number: int) -> Iterator[Row]:
    """The rows after the first `number`."""
    while (start := stream.peek()) != "]":
        mark = stream.mark(opening_line, number)
        number += 1
        place = stream.place if stream.line > opening_line else stream.request.place(number, "row")
        if not start:
            raise UserError(f"{stream.place}: the file ends before its array does. Was it cut short?")
        try:
            yield _marked(as_row(stream.value(MAX_ROW_CHARACTERS), place), mark)
        except RepeatedKeyError as problem:
            yield Row(place, {}, str(problem))
        except _Malformed as problem:
            # Inside an array there is no telling where the next row starts, so this can't be skipped.
            raise UserError(f"{place}: {problem}.") from None
    stream.advance(stream.position + 1)


def _marked(row: Row, mark: Mark) -> Row:
    """Only a stream's rows have marks, and the others are not worth a copy."""
    return row._replace(mark=mark) if mark else row
