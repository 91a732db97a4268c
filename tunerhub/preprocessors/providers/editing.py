"""The steps that the translations share."""

from collections.abc import Collection, Mapping
from typing import Any

from tunerhub.errors import RowError, brief
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.keys import Keys, account, is_empty

UNREADABLE = "unreadable"
"""The type given to a part with nothing that a model could read, such as encrypted reasoning."""


def spellings(*names: str) -> set[str]:
    """Columns' names in snake case, and as they are when camel case is lowered."""
    return {spelling for name in names for spelling in (name, name.replace("_", ""))}


def column(row: Columns, name: str) -> Any:
    values = [row[key] for key in sorted(spellings(name)) if not is_empty(row.get(key))]
    if len(values) > 1 and values[0] != values[1]:
        raise RowError(f"the row has {name!r} twice, in different spellings and with different values")
    return values[0] if values else None


def replaced(row: Columns, old: Collection[str], new: Mapping[str, Any]) -> Columns:
    kept = {key: value for key, value in row.items() if key not in old}
    added = {key: value for key, value in new.items() if value is not None}
    for key in added:
        if not is_empty(kept.get(key)):
            raise RowError(f"the row has {key!r} as a column, and also in its provider's format. Remove either")
    result = Columns(kept | added)
    result.nulls = row.nulls - added.keys() - set(old)
    return result


def opened(value: Any, what: str) -> Keys:
    given = cells.structure(value, what)
    if not isinstance(given, Mapping):
        raise RowError(f"{what} must be an object, but is {brief(value, 60)}")
    return Keys(given, what)


def mark_unreadable(part: Keys, name: str) -> None:
    account().metadata.add(name)
    part.left["type"] = UNREADABLE


def schema(keys: Keys, parameters: Any) -> dict[str, Any]:
    """A tool's schema in OpenAI's order, which is the order in the prompt."""
    known = {"name": keys.take("name"), "description": keys.take("description"), "parameters": parameters}
    return {key: value for key, value in known.items() if value is not None} | keys.left
