"""Nodes as a config file or `--cfg` must spell them, to give the same values."""

import json
from typing import Any

from tunerhub.compat.swift.flags import Nodes
from tunerhub.component import Mark
from tunerhub.config import dotted, interpolate, yaml_text
from tunerhub.config.layers import Trust, from_python
from tunerhub.config.merge import merge
from tunerhub.config.schema import Settings
from tunerhub.config.tree import Section, escape, map_text


def as_yaml(nodes: Nodes) -> str:
    tree: dict[str, Any] = {}
    for node, value in _escaped(nodes).items():
        *parents, key = node.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[key] = value
    return yaml_text.dump({key: tree[key] for key in Settings.model_fields if key in tree})


def as_assignments(nodes: Nodes) -> list[str]:
    assignments = []
    for node, value in _escaped(nodes).items():
        if value == "null":  # Only inside a mapping can quotes keep that a text.
            node, _, key = node.rpartition(".")
            value = {key: value}
        assignments.append(f"{node}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}")
    return assignments


def _escaped(nodes: Nodes) -> Nodes:
    """`${` needs an escape except in a verbatim field. Finding those imports the components, which takes a while."""
    if not interpolate.refers(nodes):
        return nodes
    return _escaped_under("", nodes, merge([from_python("the job", nodes, Trust.LITERAL)], forgiving=True).root)


def _escaped_under(node: str, value: Any, root: Section) -> Any:
    entry = root.find(node)
    if entry is None and isinstance(value, dict):
        return {key: _escaped_under(dotted.join(node, key), item, root) for key, item in value.items()}
    return value if entry and entry.has(Mark.VERBATIM) else map_text(value, escape)
