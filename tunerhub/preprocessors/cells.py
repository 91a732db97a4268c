"""Reading a row's values as text or as structure, without changing what was typed."""

import datetime
import decimal
import hashlib
import json
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tunerhub.data.rows import Number, column_key, parse_cell
from tunerhub.errors import RowError, brief


class Columns(dict[str, Any]):
    """The values that are present, under their lower-case names."""

    nulls: frozenset[str] = frozenset()
    """The names that are there with no value."""

    def without(self, keys: Collection[str]) -> "Columns":
        rest = Columns({key: value for key, value in self.items() if key not in keys})
        rest.nulls = self.nulls.difference(keys)
        return rest

    def refuse_null(self, names: Collection[str]) -> None:
        for name in sorted(names):
            if column_key(name) in self.nulls:
                raise RowError(f"{name} has no value. Fill it in, or remove the row")


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_python(value: Any) -> Any:
    """A data frame's cells may be NumPy's arrays and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def by_key(mapping: Mapping[Any, Any]) -> Columns:
    columns = Columns()
    for name, value in mapping.items():
        key = column_key(name)
        if is_null(value):
            columns.nulls |= {key}
        elif key in columns and columns[key] != value:
            raise RowError(f"two columns are named {key!r}, apart from case and spaces")
        else:
            columns[key] = value
    return columns


def first_of(names: Iterable[str], row: Collection[str]) -> str | None:
    return next((name for name in names if name in row), None)


def without(row: dict[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    names = set(map(column_key, ignored))
    return {name: value for name, value in row.items() if column_key(name) not in names} if names else row


def text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, Mapping):
        return as_json(value)
    raise RowError(f"{what} is a {type(value).__name__}, not text: {brief(value, 60)}")


def as_json(value: Any) -> str:
    """What json.dumps writes, except that numbers keep their spelling."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return value.text if isinstance(value, Number) else json.dumps(value, ensure_ascii=False, default=_spelt)


def _spelt(value: Any) -> str:
    """A decoded image's own text has only its size and its address in memory."""
    return f"{value.size} {hashlib.sha256(value.tobytes()).hexdigest()}" if hasattr(value, "getbands") else str(value)


def structure(value: Any, what: str) -> Any:
    """A list or object, which a table's cell holds as JSON, or as Python's spelling if pandas wrote it."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, str):
        return list(value) if isinstance(value, tuple) else value
    if not value.strip():
        return None
    try:
        return parse_cell(value)
    except ValueError:
        raise RowError(f"{what} is not valid JSON: {brief(value, 60)}") from None


def items(value: Any, what: str) -> list[Any]:
    parsed = structure(value, what)
    if parsed is None:
        return []
    if isinstance(parsed, Mapping):
        return [parsed]  # PowerShell writes a list of one as the item alone.
    if not isinstance(parsed, list):
        raise RowError(f"{what} must be a list, but is {brief(value, 60)}")
    return parsed
