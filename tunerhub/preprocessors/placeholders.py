"""A preprocessing plugin that fills placeholders such as {{NAME}}, and the warning of those that nothing fills."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tunerhub.component import Mark
from tunerhub.data.rows import Row, column_key
from tunerhub.data.stats import DataStats
from tunerhub.data.writers import as_text
from tunerhub.errors import UserError, brief, some
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.base import PreprocessorPlugin
from tunerhub.preprocessors.encoding import DataEncoder

_PLACEHOLDER = re.compile(r"\{\{([^{}]+)\}\}")
_DEFAULT = "default"
_USUAL_NAMES = frozenset({"NAME", "AUTHOR"})
"""Those of the sets that teach a model who it is. Other braces may well be meant, as in a text about templates."""


class Placeholders(PreprocessorPlugin):
    """Replace {{NAME}} with its value, in every text of a row."""

    cacheable = True

    class Options(PreprocessorPlugin.Options):
        values: Annotated[dict[str, str | dict[str, str]], Mark.VERBATIM] = Field(default_factory=dict)
        """Each name's text, or its texts by the row's value in the column `by`, with `default` for all other rows."""
        by: Annotated[str | None, Mark.VERBATIM] = None
        """The column that picks among a name's texts."""

        @model_validator(mode="after")
        def _can_be_filled(self) -> Self:
            for name, value in self.values.items():
                if not _PLACEHOLDER.fullmatch(_braced(name)):
                    raise ValueError(f"values has the key {name!r}. Write a name without its braces, such as NAME")
                if isinstance(value, dict) and not self.by:
                    raise ValueError(f"values.{name} is a mapping, so `by` must name the column that picks from it")
            return self

    options: Options

    def edit_rows(self, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for row in rows:
            yield self._filled(row, row)

    def _filled(self, value: Any, row: dict[str, Any]) -> Any:
        """A copy, since the rows may be the caller's own."""
        if isinstance(value, str):
            return _PLACEHOLDER.sub(partial(self._text_for, row), value) if "{{" in value else value
        if isinstance(value, Mapping):
            return {key: self._filled(item, row) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._filled(item, row) for item in value]
        return value

    def _text_for(self, row: dict[str, Any], placeholder: re.Match[str]) -> str:
        name, by = placeholder[1], self.options.by
        texts = self.options.values.get(name, placeholder[0])
        if isinstance(texts, str):
            return texts
        key = next(
            (as_text(value).strip() for column, value in row.items() if column_key(column) == column_key(by)), ""
        )
        text = texts.get(key, texts.get(_DEFAULT))
        if text is None:
            which = f"whose {by} is {brief(key, 40)}" if key else f"with no {by}"
            raise UserError(
                f"placeholders.values.{name} has no text for a row {which}, only for {some(texts)}. "
                "Give it a `default`."
            )
        return text


def watched(rows: Iterable[Row], encoder: DataEncoder, stats: DataStats) -> Iterator[Row]:
    """The same rows, as they were read. `stats` gets a warning for each whose placeholders would be trained."""
    names = _unfilled_names(encoder.plugins.values())
    ignored = encoder.preprocessor.options.ignore
    for row in rows:
        if names:
            for name in sorted(names & _names_in(cells.without(row.data, ignored))):
                advice = f"preprocessor.plugins.placeholders.values.{name}=TEXT fills it"
                stats.count("warning", f"{_braced(name)} is trained as it is, with its braces; {advice}", row.place)
        yield row


def _unfilled_names(plugins: Collection[PreprocessorPlugin]) -> frozenset[str]:
    """A plugin of another kind that changes rows may fill any of them."""
    names = _USUAL_NAMES
    for plugin in plugins:
        if isinstance(plugin, Placeholders):
            names = names.difference(plugin.options.values)
        elif type(plugin).edit_rows is not PreprocessorPlugin.edit_rows and not plugin.only_removes_rows:
            return frozenset()
    return names


def _names_in(value: Any) -> set[str]:
    names: set[str] = set()
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            if "{{" in item:
                names.update(_PLACEHOLDER.findall(item))
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list) and item and not isinstance(item[0], int):  # Token ids are many, and hold none.
            waiting += item
    return names


def _braced(name: str) -> str:
    return "{{" + name + "}}"
