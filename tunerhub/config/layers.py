"""The layers of a config, as they come from files, the command line and Python."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from pydantic import BaseModel

from tunerhub.config import yaml_text
from tunerhub.config.yaml_text import Typed
from tunerhub.errors import UserError, brief
from tunerhub.textfile import read_json_object, read_text


class Trust(enum.Enum):
    USER = enum.auto()
    """Mistakes are errors, and `${...}` refers to other nodes."""
    LITERAL = enum.auto()
    """Mistakes are errors, and values stand as they are."""
    DEFAULTS = enum.auto()
    """The same, and weaker even than what another setting implies."""
    BUNDLE = enum.auto()
    """Downloaded data: values stand as they are, only safe options count, and the rest is a note."""


@dataclass(frozen=True, eq=False)
class Layer:
    source: str
    """How messages name the layer."""
    items: tuple[tuple[str, Any], ...] = ()
    """Nodes, whose names may be dotted, with their values. A later one wins."""
    trust: Trust = Trust.USER
    spelling: str | None = None
    """The ModelScope node that this layer is the translation of."""
    is_named_file: bool = False
    """A config file that the user named, as opposed to one that is read by default."""
    is_inherited: bool = False
    """From the run that made a saved model, as opposed to what is asked for now."""

    @property
    def is_flag(self) -> bool:
        return self.source.startswith("--") and self.source != "--cfg"

    @property
    def label(self) -> str:
        same = self.is_flag or self.spelling is None or self.items[0][0] == self.spelling
        return self.source if same else f"{self.source}, as {self.spelling}"


DELETED = object()
"""As a value: forget what weaker layers gave this key."""
DEFAULT = Layer("default", trust=Trust.DEFAULTS)
ADAPTER = "the adapter"
"""The source of the layer that holds an adapter's own shape."""


def from_file(path: Path) -> Layer:
    if not path.is_file():
        hint = " To set a node, put --cfg before it." if "=" in str(path) else ""
        raise UserError(f"{path}: there is no such config file.{hint}")
    is_json = path.suffix.lower() == ".json"
    tree = read_json_object(path, strict=True) if is_json else yaml_text.load(read_text(path), str(path))
    if not isinstance(tree, Mapping | None):
        raise UserError(f"{path} must hold nodes such as `model:` and `train:`, but holds {brief(tree)}.")
    return Layer(str(path), tuple((tree or {}).items()))


def from_command_line(assignments: Iterable[str]) -> Layer:
    items = []
    for assignment in assignments:
        node, equals, value = assignment.partition("=")
        if not (equals and node.strip()):
            raise UserError(f"--cfg takes NODE=VALUE, but got {brief(assignment)}. Config files go before --cfg.")
        items.append((node.strip(), Typed(value)))
    return Layer("--cfg", tuple(items))


def from_python(source: str, tree: Mapping[str, Any], trust: Trust = Trust.USER) -> Layer:
    if not isinstance(tree, Mapping):
        raise UserError(f"{source} must be a dict of nodes, such as {{'tuner.rank': 8}}, but is {brief(tree)}.")
    return Layer(source, tuple(_plain(tree).items()), trust)


def _plain(value: Any) -> Any:
    if isinstance(value, DictConfig | ListConfig):
        return OmegaConf.to_container(value)
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value
