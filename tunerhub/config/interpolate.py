"""Resolving `${other.node}` and `${oc.env:NAME}`, with OmegaConf."""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tunerhub.config import values
from tunerhub.config.tree import Entry, Section, escape, flattened, map_text
from tunerhub.config.yaml_text import Typed

MAX_CHARACTERS = 1_000_000
_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?\s*(\.*)([\w.-]+)")


def refers(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(refers, value.values()))
    if isinstance(value, list):
        return any(map(refers, value))
    return isinstance(value, str) and "${" in value


def check(value: Any) -> None:
    """Refuse a reference that isn't well formed."""
    try:
        OmegaConf.create({"value": map_text(value, str)})
    except OmegaConfBaseException as error:
        raise _bad(error) from None


def resolve(entry: Entry, root: Section) -> Any:
    """The validated value of an entry that refers to others."""

    def spell(other: Entry) -> Any:
        return map_text(other.value, str) if other.pending else map_text(other.shown(), escape)

    tree = root.as_dict(spell)
    if _resolved_length(entry.node, dict(flattened(tree)), {}) > MAX_CHARACTERS:
        raise values.BadValue(f"refers to more than the limit of {MAX_CHARACTERS:,} characters.")
    try:
        selected = OmegaConf.select(OmegaConf.create(tree), entry.node, default="???")
        value = OmegaConf.to_container(selected, resolve=True) if OmegaConf.is_config(selected) else selected
    except OmegaConfBaseException as error:
        raise _bad(error) from None
    return values.read(_as_typed(value, entry.value), entry.info)


def _resolved_length(node: str, leaves: dict[str, Any], known: dict[str, int]) -> int:
    """About how long a node's text is with its references filled in. Each line that repeats one multiplies that."""
    if node not in known:
        known[node] = length = 0  # A cycle is OmegaConf's to name.
        for name, value in leaves.items():
            if f"{name}.".startswith(f"{node}.") or node.startswith(f"{name}."):
                length += len(str(value))
                for dots, target in _REFERENCE.findall(str(value)):
                    above = name.split(".")[: -len(dots)] if dots else []
                    length += _resolved_length(".".join([*above, target]), leaves, known)
        known[node] = length
    return known[node]


def _as_typed(resolved: Any, written: Any) -> Any:
    """An environment variable is text, so what a reference gives is read by the field's type too."""
    if isinstance(written, dict):
        return {key: _as_typed(resolved[key], item) for key, item in written.items()}
    if isinstance(written, list):
        return [_as_typed(new, old) for new, old in zip(resolved, written, strict=True)]
    if not refers(written):
        return written
    return Typed(resolved) if isinstance(resolved, str | int | float) else resolved


def _bad(error: Exception) -> values.BadValue:
    return values.BadValue(f"can't be resolved: {str(error).splitlines()[0]}. Write \\${{ for a plain ${{.")
