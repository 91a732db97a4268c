"""Dotted names as nested mappings, and laying one such mapping over another."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tunerhub.config import values
from tunerhub.config.layers import DELETED

# The dot in a key such as `hooks/guard.py:Guard` does not separate nodes.
_FIRST_KEY = re.compile(r"([^:]*/[^:]*\.py:\w+|\w+\.py:\w+|[^.]*)(?:\.(.*))?", re.DOTALL)


class _Rest(dict[str, Any]):
    """The rest of a dotted name, with its value."""


def split(mapping: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each key's first part, with what is under it."""
    for key, value in mapping.items():
        match = _FIRST_KEY.fullmatch(str(key))
        first, rest = match.groups() if match else (str(key), None)
        yield first, _Rest({rest: value}) if rest else value


def rejoined(node: str, value: Any) -> tuple[str, Any]:
    """The name and the value as they were before `split`."""
    while isinstance(value, _Rest):
        [(rest, value)] = value.items()
        node = f"{node}.{rest}"
    return node, value


def join(node: str, key: str) -> str:
    return f"{node}.{key}" if node else key


def overlay(old: Any, new: Any) -> Any:
    """Mappings merge key by key. Anything else replaces what was there."""
    if not isinstance(new, Mapping):
        return new
    merged = dict(values.as_mapping(old) or {})
    items = split(new) if isinstance(new, _Rest) else new.items()
    for key, value in items:
        merged[key] = overlay(merged.get(key), value)
    return {key: value for key, value in merged.items() if value is not DELETED}
