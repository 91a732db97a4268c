"""What a DeepSpeed JSON adds to a config."""

import glob
from pathlib import Path
from typing import Any

from tunerhub import console, registry
from tunerhub.compat.deepspeed.config import ZeroConfig
from tunerhub.config.layers import Layer, Trust
from tunerhub.config.tree import Entry, Section, subject
from tunerhub.distributed import joining
from tunerhub.models.source import ModelSource

_RIVALS = {"train.warmup_steps": "train.warmup_ratio"}


def from_json(users: Section, source: ModelSource | None) -> list[Layer]:
    """Where the file and the user's own settings differ, the user's hold and the key is named."""
    hooks = getattr(users.children["train"], "children", {})["hooks"].children.values()
    found: list[Layer] = []
    for hook in [hook for hook in hooks if hook and issubclass(hook.component, registry.resolve("hooks", "deepspeed"))]:
        given = hook.get(f"{hook.node}.config")
        config, passed_over = ZeroConfig(located := _located(given, source)), set()
        if located != given:
            found.append(Layer("the model's folder", ((f"{hook.node}.config", located),), Trust.LITERAL))
        for key, node, value in config.settings(hook.node, joining.planned_size()):
            own = _set_by_user(users, node) or _set_by_user(users, _RIVALS.get(node, node))
            if own and (own.node, own.shown()) != (node, value):
                theirs = subject(own.node, own.shown(), own.layer)
                console.warn(
                    f"{config.name}: {key} = {config.get(key)!r} is not used, because {theirs} says otherwise."
                )
                passed_over.add(node.removesuffix("type"))
            elif not own and (node.endswith(".lr") or not node.startswith(tuple(passed_over))):
                found.append(Layer(config.name, ((node, value),), Trust.LITERAL, key))
    return found


def _set_by_user(users: Section, node: str) -> Entry | None:
    entry = users.find(node)
    return entry if entry and entry.layer.trust is not Trust.DEFAULTS and entry.value != "auto" else None


def _located(given: Any, source: ModelSource | None) -> Any:
    """ModelScope also looks for the file in the model's folder."""
    if source and source.base.name and isinstance(given, str) and "/" not in given and not Path(given).exists():
        bundled = source.base.download(glob.escape(given)) / given
        return str(bundled) if bundled.is_file() else given
    return given
