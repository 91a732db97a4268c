"""What a DeepSpeed JSON adds to a config."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunerhub import console, registry
from tunerhub.compat.deepspeed_json import ZeroConfig
from tunerhub.config.layers import Layer, Trust
from tunerhub.config.tree import Entry, Section, subject
from tunerhub.hub import Location

_RIVALS = {"train.warmup_steps": "train.warmup_ratio"}


def read_configs(users: Section, model: Location | None) -> dict[str, ZeroConfig]:
    """The JSON of each DeepSpeed node in the user's settings, by that node."""
    deepspeed = registry.resolve("hooks", "deepspeed")
    hooks = getattr(users.children["train"], "children", {})["hooks"].children.values()
    nodes = [hook.node for hook in hooks if hook and issubclass(hook.component, deepspeed)]
    return {node: ZeroConfig(_located(users.get(f"{node}.config"), model)) for node in nodes}


def layers_from_configs(configs: Mapping[str, ZeroConfig], users: Section, ranks: int) -> list[Layer]:
    """Where a file and the user's own settings differ, the user's hold and the key is named."""
    layers: list[Layer] = []
    for hook, config in configs.items():
        given = users.get(f"{hook}.config")
        if isinstance(given, str) and config.name != given:
            layers.append(Layer("the model's folder", ((f"{hook}.config", config.name),), Trust.LITERAL))
        passed_over: set[str] = set()
        for key, node, value in config.settings(hook, ranks):
            entry = _set_by_user(users, node) or _set_by_user(users, _RIVALS.get(node, node))
            if entry and (entry.node, entry.shown()) != (node, value):
                winner = subject(entry.node, entry.shown(), entry.layer)
                console.warn(
                    f"{config.name}: {key} = {config.get(key)!r} is not used, because {winner} says otherwise."
                )
                passed_over.add(node.removesuffix("type"))  # A type's options go with it, except for the rate.
            elif not entry and (node.endswith(".lr") or not node.startswith(tuple(passed_over))):
                layers.append(Layer(config.name, ((node, value),), Trust.LITERAL, key))
    return layers


def _set_by_user(users: Section, node: str) -> Entry | None:
    entry = users.find(node)
    return entry if entry and entry.layer.trust is not Trust.DEFAULTS and entry.value != "auto" else None


def _located(given: Any, model: Location | None) -> Any:
    """ModelScope also looks for the file in the model's folder."""
    if model and model.name and isinstance(given, str) and "/" not in given and not Path(given).exists():
        bundled = model.download(glob.escape(given)) / given
        return str(bundled) if bundled.is_file() else given
    return given
