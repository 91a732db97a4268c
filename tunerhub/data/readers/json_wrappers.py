"""A JSON file that is one object: either a single row, or a wrapper around the rows."""

from typing import Any

from tunerhub.data.readers.request import Request, choose_split
from tunerhub.data.rows import column_key

_MESSAGE_KEYS = {"role", "from", "human"}
_PARTS_OF_A_ROW = {"tools", "functions", "history"}


def unwrap(value: Any, request: Request) -> list[Any] | None:
    """The rows inside, or None if the object is itself a row."""
    if not isinstance(value, dict) or not value:
        return None
    if (rows := _from_data_frame(value, request)) is not None:
        return rows
    known = [item for key, item in value.items() if column_key(key) in request.columns and not _is_rows(item)]
    if len(known) > 1 or any(isinstance(item, list) for item in known):
        return None
    found = _lists_of_rows(value)
    usable = {key: rows for key, rows in found.items() if _has_columns(rows[0], request)} or found
    return usable[choose_split(usable, request.source, request.side)] if usable else None


def _lists_of_rows(value: dict[str, Any]) -> dict[str, list[Any]]:
    found = {key: item for key, item in value.items() if _is_rows(item) and column_key(key) not in _PARTS_OF_A_ROW}
    for item in value.values():
        if not found and isinstance(item, dict):
            found = _lists_of_rows(item)
    return found


def _is_rows(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return not _MESSAGE_KEYS & set(map(column_key, value[0]))


def _has_columns(value: Any, request: Request) -> bool:
    return isinstance(value, dict) and any(column_key(key) in request.columns for key in value)


def _from_data_frame(value: dict[str, Any], request: Request) -> list[Any] | None:
    """The layouts of pandas' `to_json` and `to_dict`: split, columns, index and list."""
    header, cells = value.get("columns"), value.get("data")
    if isinstance(header, list) and isinstance(cells, list) and all(isinstance(row, list) for row in cells):
        return [dict(zip(map(str, header), row, strict=False)) for row in cells]
    parts = list(value.values())
    if all(_has_columns(part, request) and not _lists_of_rows(part) for part in parts):
        return parts
    if not _has_columns(value, request):
        return None
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return [{column: part[index] for column, part in value.items()} for index in parts[0]]
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        one_row = all(item and isinstance(item[0], int | dict) for item in parts)
        return None if one_row else [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return None
