"""A JSON file that is one object: either a single row, or a wrapper around the rows."""

from typing import Any

from tunerhub.data.readers.request import SPLIT_NAMES, Request, choose_split
from tunerhub.data.rows import column_key, is_message

_SPEAKERS = {"role", "from", "speaker"}
_PARTS_OF_A_ROW = {"tools", "functions", "history"}
_SHARED_BY_ROWS = {"system", "system_prompt", "tools", "functions"}


def unwrap(value: Any, request: Request) -> list[Any] | None:
    """The rows inside, or None if the object is itself a row, as it is unless something shows the opposite."""
    if not isinstance(value, dict) or not value:
        return None
    split = request.source.split
    if split and isinstance(value.get(split), list):
        lists = {split: value[split]}
    else:
        frame = _from_data_frame(value, request)
        if frame is not None:
            return frame
        lists = _candidates(value, request)
    if not lists:
        return None
    # What stands beside the rows and could be a part of each, such as an instruction, belongs to them all.
    shared = {
        key: item
        for key, item in value.items()
        if column_key(key) in _SHARED_BY_ROWS or (column_key(key) in request.columns and isinstance(item, str))
    }
    rows = lists[choose_split(lists, request.source, request.side)]
    return [shared | row if isinstance(row, dict) else row for row in rows]


def _candidates(value: dict[str, Any], request: Request) -> dict[str, list[Any]]:
    """The lists that may be the rows, going by their names or else by their columns."""
    lists = _lists_of_rows(value)
    # Known columns beside the lists suggest that the object itself is the row.
    columns = [key for key in value.keys() - lists.keys() if column_key(key) in request.columns - _SHARED_BY_ROWS]
    full = {key: rows for key, rows in lists.items() if _is_full_row(rows[0], request)}
    if len(columns) > 1 or (columns and (not full or isinstance(value[columns[0]], list))):
        return {}
    named = {key: rows for key, rows in lists.items() if _names_rows(key)}
    has_turns = any(isinstance(item, list) and item and _is_turn(item[0]) for item in value.values())
    if not lists and all(_names_rows(key) and isinstance(item, list) and item for key, item in value.items()):
        return {} if has_turns else value
    if not named and request.is_json_lines:
        return {}
    known = {key: rows for key, rows in lists.items() if _has_columns(rows[0], request)}
    if full or named:
        return full or known or named
    # One known column says little: the parts of a message have a `text` too.
    return known if len(known) == len(lists) and not has_turns else {}


def _names_rows(key: str) -> bool:
    return column_key(key).rpartition(".")[2] in ("data", *SPLIT_NAMES["train"], *SPLIT_NAMES["val"])


def _is_turn(value: Any) -> bool:
    """A speaker and little else, whatever the provider calls the text."""
    if not isinstance(value, dict):
        return False
    return is_message(value) or (len(value) == 2 and not _SPEAKERS.isdisjoint(map(column_key, value)))


def _lists_of_rows(value: dict[str, Any]) -> dict[str, list[Any]]:
    """By key, or by the path of keys where one object holds several."""
    lists = {key: item for key, item in value.items() if _is_rows(item) and column_key(key) not in _PARTS_OF_A_ROW}
    for key, item in value.items():
        inner = _lists_of_rows(item) if isinstance(item, dict) and not _is_turn(item) else {}
        lists |= {key if len(inner) == 1 else f"{key}.{name}": rows for name, rows in inner.items()}
    return lists


def _is_rows(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, list):
        return bool(first) and is_message(first[0])
    return isinstance(first, dict) and not _is_turn(first) and "human" not in map(column_key, first)


def _has_columns(value: Any, request: Request) -> bool:
    return isinstance(value, dict) and any(column_key(key) in request.columns for key in value)


def _is_full_row(value: Any, request: Request) -> bool:
    """More than an object with one known key, which may as well be an annotation inside a row."""
    if isinstance(value, list):
        return True
    known = [item for key, item in value.items() if column_key(key) in request.columns]
    return len(known) > 1 or any(isinstance(item, list) for item in known)


def _from_data_frame(value: dict[str, Any], request: Request) -> list[Any] | None:
    """The layouts of pandas' `to_json` and `to_dict`: split, columns, index and list."""
    header, cells = value.get("columns"), value.get("data")
    if isinstance(header, list) and isinstance(cells, list) and all(isinstance(row, list) for row in cells):
        return [dict(zip(map(str, header), row, strict=False)) for row in cells]
    parts = list(value.values())
    if not _has_columns(value, request):
        if not all(_has_columns(part, request) and not _lists_of_rows(part) and not _is_turn(part) for part in parts):
            return None
        # Two objects with a `text` each may as well be a row's question and answer.
        by_index = len(parts) > 2 or all(key.isdigit() or _is_full_row(part, request) for key, part in value.items())
        return parts if by_index else None
    if all(
        isinstance(part, dict) and part.keys() == parts[0].keys() and not _has_columns(part, request) for part in parts
    ):
        return [{column: part[index] for column, part in value.items()} for index in parts[0]]
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        # A row may have as many images as messages.
        telling = [part for key, part in value.items() if column_key(key) != "images"]
        one_row = all(item and isinstance(item[0], int | dict) for item in telling)
        return None if one_row else [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return None
