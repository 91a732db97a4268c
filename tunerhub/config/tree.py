"""A merged config: every value with its field and the layer it came from."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from tunerhub import registry
from tunerhub.component import BaseOptions, Component, Mark, MaybePath
from tunerhub.config import values
from tunerhub.config.layers import DEFAULT, Layer
from tunerhub.config.schema import Choice
from tunerhub.errors import UserError, brief

HIDDEN = "(hidden)"


@dataclass
class Entry:
    """One option's value."""

    node: str
    value: Any
    layer: Layer
    info: FieldInfo
    pending: bool = False
    """The value still holds `${...}`, and has not been validated."""

    @property
    def secret(self) -> bool:
        return self.value is not None and values.is_secret(self.node.rpartition(".")[2], self.info)

    def has(self, mark: Mark) -> bool:
        return mark in self.info.metadata

    def shown(self) -> Any:
        value = HIDDEN if self.secret else to_jsonable_python(self.value, fallback=str)
        return value if self.has(Mark.VERBATIM) else _masked("", value)

    def compared(self) -> Any:
        """The value as a checkpoint compares it. Files may move, and what they hold shows in the examples."""
        return self._with_paths(lambda path: path.name)

    def portable(self) -> Any:
        """The value as it reads from any working directory."""
        return self._with_paths(lambda path: str(path.absolute()))

    def saved(self) -> Any:
        """The value as a config file must spell it to give the same value."""
        return self.portable() if self.has(Mark.VERBATIM) else map_text(_without_hidden(self.portable()), escape)

    def _with_paths(self, spell: Callable[[Path], str]) -> Any:
        value = self.shown()
        if self.node.endswith(".type") and isinstance(value, str) and registry.is_file(value):
            return spell(Path(value).expanduser())
        mark = next((mark for mark in self.info.metadata if isinstance(mark, MaybePath)), None)
        return _respelt(value, mark, spell) if mark else value


@dataclass
class Section:
    """A node with nodes under it."""

    node: str
    options: type[BaseOptions] | None
    """None for a node that holds several components."""
    children: dict[str, "Entry | Section | None"] = field(default_factory=dict)
    """None stands for a default component that was removed."""
    component: type[Component] | None = None

    def entries(self) -> Iterator[Entry]:
        for child in self.children.values():
            if isinstance(child, Section):
                yield from child.entries()
            elif child is not None:
                yield child

    def find(self, node: str) -> Entry | None:
        return next((entry for entry in self.entries() if entry.node == node), None)

    def get(self, node: str) -> Any:
        entry = self.find(node)
        return entry.value if entry else None

    def settle(self, node: str, value: Any, source: str) -> None:
        """Replace `auto`, or the like, with what it came to."""
        entry = self.find(node)
        if entry:
            entry.value = value
            entry.layer = Layer(source)

    def as_dict(self, spell: Callable[[Entry], Any] = Entry.shown, secrets: bool = True) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for key, child in self.children.items():
            if isinstance(child, Section):
                tree[key] = child.as_dict(spell, secrets)
            elif child is None:
                tree[key] = None
            elif secrets or not child.secret:
                tree[key] = spell(child)
        return tree

    def build(self) -> Any:
        """The validated object that this node stands for."""
        built = {}
        for key, child in self.children.items():
            if isinstance(child, Section):
                built[key] = child.build()
            elif child and (key == "type" or child.layer is not DEFAULT):
                built[key] = child.value
        if self.options is None:
            return built
        name = built.pop("type") if self.component else ""
        try:
            options = self.options(**built)
        except ValidationError as error:
            problem = error.errors()[0]
            node = ".".join([self.node, *map(str, problem["loc"][:1])])
            entry = self.find(node)
            where = subject(node, entry.shown(), entry.layer) if entry else node
            raise UserError(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None
        return Choice(name, self.component, options) if self.component else options


def subject(node: str, value: Any, layer: Layer) -> str:
    """How a message names a setting: the node, the value and the layer."""
    return f"{node} = {brief(_masked(node.rpartition('.')[2], value))} (from {layer.label})"


def escape(text: str) -> str:
    """Spell text so that OmegaConf reads it as text. Backslashes count only just before `${`."""
    return re.sub(r"(\\*)\$\{", lambda match: match.group(1) * 2 + "\\${", text)


def flattened(tree: dict[str, Any], node: str = "") -> list[tuple[str, Any]]:
    """A config's values by their dotted names."""
    leaves: list[tuple[str, Any]] = []
    for key, value in tree.items():
        name = f"{node}.{key}" if node else str(key)
        leaves += flattened(value, name) if isinstance(value, dict) and value else [(name, value)]
    return leaves


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _masked(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {inner: _masked(str(inner).rpartition(".")[2], item) for inner, item in value.items()}
    return HIDDEN if values.is_secret(key) else value


def _without_hidden(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_hidden(item) for key, item in value.items() if item != HIDDEN}


def _respelt(value: Any, mark: MaybePath, spell: Callable[[Path], str]) -> Any:
    if isinstance(value, list):
        return [_respelt(item, mark, spell) for item in value]
    if isinstance(value, dict) and "name" in value:
        return {**value, "name": _respelt(value["name"], mark, spell)}
    if not (isinstance(value, str) and value.lower().endswith(mark.suffixes)):
        return value
    path = os.path.expanduser(value)  # noqa: PTH111 (pathlib raises on text that is no path)
    return spell(Path(path)) if os.path.exists(path) or set(value) & set("*?[") else value  # noqa: PTH110
