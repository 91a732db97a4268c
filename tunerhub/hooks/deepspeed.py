"""Choosing DeepSpeed's ZeRO as the engine."""

import glob
from pathlib import Path
from typing import Annotated, Any, Literal

from tunerhub import console
from tunerhub.component import MaybePath
from tunerhub.config.layers import Layer, Trust
from tunerhub.config.schema import Settings
from tunerhub.config.tree import Entry, Section, subject
from tunerhub.distributed import joining
from tunerhub.engines.base import Engine
from tunerhub.engines.zero.config import ZeroConfig
from tunerhub.errors import UserError, some
from tunerhub.loop.hook import Hook
from tunerhub.models.source import ModelSource

_RIVALS = {"train.warmup_steps": "train.warmup_ratio"}


class DeepSpeed(Hook):
    """DeepSpeed's ZeRO, which spreads the optimizer's state, the gradients and the weights over the ranks."""

    class Options(Hook.Options):
        stage: Literal[0, 1, 2, 3] = 2
        """1 partitions the optimizer's state, 2 also the gradients, and 3 also the weights. 0 is plain DDP."""
        offload_optimizer: bool = False
        """Keep the optimizer's state in the host's memory, and update there."""
        offload_param: bool = False
        """At stage 3, keep the weights there too."""
        config: Annotated[str | dict[str, Any] | None, MaybePath()] = None
        """A DeepSpeed JSON file, or its content. It sets what your config leaves unset."""

    options: Options

    def engine(self, settings: Settings) -> Engine | None:
        options, config = self.options, ZeroConfig(self.options.config)
        offload = {"offload_optimizer": options.offload_optimizer, "offload_param": options.offload_param}
        for key, least in (("offload_optimizer", 1), ("offload_param", 3)):
            if offload[key] and options.stage < least:
                raise UserError(f"train.hooks.deepspeed.{key} needs stage {least}, but the stage is {options.stage}.")
        if keys := config.overruled(settings.model.dtype):
            console.warn(f"{config.name}: not used, because tunerhub's own config decides that: {some(keys, 8)}.")
        if options.stage == 0:
            return None
        from tunerhub.engines.zero.engine import Zero  # `tunerhub config` works without DeepSpeed.

        return Zero(settings, config, options.stage, offload)


def layers(users: Section, source: ModelSource | None) -> list[Layer]:
    """What a DeepSpeed JSON adds to the user's own settings. Where the two differ, theirs hold and the key is named."""
    hooks = getattr(users.children["train"], "children", {})["hooks"].children.values()
    found: list[Layer] = []
    for hook in [hook for hook in hooks if hook and issubclass(hook.component, DeepSpeed)]:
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
