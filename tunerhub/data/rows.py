"""Rows as the readers yield them, and the limits on one row."""

import ast
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunerhub.errors import UserError
from tunerhub.textfile import MAX_CHARACTERS

MAX_ROW_CHARACTERS = MAX_CHARACTERS
MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS
MAX_DEPTH = 100

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatbot", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
    **dict.fromkeys(("observations", "function-response"), "tool"),
    **dict.fromkeys(("function_call", "function-call", "tool_call"), "call"),
}
_OBJECTS = re.compile(r"""\s*\[?\s*\{\s*['"]""")


class Place(NamedTuple):
    """Where a row is, such as `chats.jsonl, line 812`."""

    origin: str
    number: int

    def __str__(self) -> str:
        return f"{self.origin} {self.number}"


Mark = tuple[int, ...]
"""Where a row starts in its file. Only the reader that made it knows what the numbers are."""


class Row(NamedTuple):
    place: Place
    data: dict[str, Any]
    problem: str | None = None
    """Why the row could not be read."""
    divisible: bool = False
    """The row is a whole text file, so its windows may go to different sides of a validation split."""
    folder: Path = Path()
    """That of its file, where its images' relative paths start."""
    size: int = 0
    """In characters and bytes, once that has been counted."""
    mark: Mark = ()
    """Some rows have one, from which their reader can start again."""


class Number(float):
    """A number that remembers its spelling, so that the answer `1.50` is not trained as `1.5`."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[type["Number"], tuple[str]]:
        return Number, (self.text,)


def column_key(name: object) -> str:
    """Names of columns and roles match whatever their case and surrounding spaces."""
    return str(name).strip(" \t\r\n\xa0\u200b\ufeff\u3000").lower()


def is_message(value: object) -> bool:
    """Whether an object is one turn of a conversation, rather than a row."""
    if not isinstance(value, Mapping):
        return False
    roles = [item for key, item in value.items() if column_key(key) in ("role", "from")]
    has_text = any(column_key(key) in ("content", "value", "text", "tool_calls", "function_call") for key in value)
    return has_text and any(column_key(role) in ROLES for role in roles)


def parse_cell(text: str) -> Any:
    """JSON, or Python's spelling if pandas wrote it. Raises `ValueError` for anything else."""
    try:
        return json.loads(text, parse_float=Number, strict=False)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(text.strip().replace("}\n {", "}, {"))  # NumPy prints an array with no commas.
        except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise ValueError(text) from error


def from_table(cell: Any) -> Any:
    """A table has no lists, so a cell that spells messages stands for them, whatever its column."""
    if not (isinstance(cell, str) and _OBJECTS.match(cell)):
        return cell
    try:
        parsed = parse_cell(cell)
    except ValueError:
        return cell
    items = parsed if isinstance(parsed, list) else [parsed]
    return parsed if all(map(is_message, items)) else cell


def as_row(value: object, place: Place) -> Row:
    if isinstance(value, Mapping):
        return Row(place, value if type(value) is dict else dict(value))
    if isinstance(value, str):
        return Row(place, {"text": value})
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        return Row(place, {"messages": value})
    return Row(place, {}, f"expected an object with columns, but found {type(value).__name__}")


def too_long(place: Place | str) -> UserError:
    return UserError(f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")


def too_deep(place: Place) -> UserError:
    return UserError(f"{place}: the row is nested deeper than the limit of {MAX_DEPTH} levels.")


def check_limits(value: object, place: Place) -> int:
    """Returns how many characters and bytes it has."""
    level = [value]
    size = file_bytes = 0
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict):
                below += item.values()
            elif isinstance(item, list):
                below += item
            elif isinstance(item, bytes):
                file_bytes += len(item)
        if size + len(below) > MAX_ROW_CHARACTERS:
            raise too_long(place)
        if not below:
            return size + file_bytes
        level = below
    raise too_deep(place)
