"""Layers taken apart into single values, so that a translation can claim some and put others in their place."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic.fields import FieldInfo

from tunerhub.config import values
from tunerhub.config.layers import DELETED, Layer, Trust
from tunerhub.errors import did_you_mean

# Nodes that both configs have, and nodes that only ModelScope's has.
_SHARED = re.compile(r"model|dataset|preprocessor|trainer|train(\.(optimizer|lr_scheduler|hooks))?")
_FOREIGN = re.compile(
    r"(evaluation|preprocessor\.(train|val)"
    r"|train\.(dataloader|checkpoint|logging|(optimizer|lr_scheduler)(\.options|_hook)|hooks\.([A-Z]\w*Hook|\d+)))(\.|$)"
)
# A translation joins values from several layers. From a download it takes only these, which name no data and no code.
_SAFE = re.compile(
    r"train\.(dataloader|optimizer|lr_scheduler|logging|checkpoint\.period|batch_size|bf16|use_fp16|clip_grad|train_iters)"
    r"|evaluation\.period|preprocessor\.(?!src_txt|first_sequence)|trainer|seed|use_lora|lora_"
)
_OLD_NODES = {
    "train.hooks.CheckpointHook": "train.checkpoint.period",
    "train.hooks.BestCkptSaverHook": "train.checkpoint.best",
    "train.hooks.TextLoggerHook": "train.logging",
    "train.hooks.EvaluationHook": "evaluation.period",
    "train.hooks.OptimizerHook": "train.optimizer.options",
    "train.hooks.TorchAMPOptimizerHook": "train.optimizer.options",
    "train.hooks.ApexAMPOptimizerHook": "train.optimizer.options",
    "train.hooks.LrSchedulerHook": "train.lr_scheduler.options",
    "train.optimizer_hook": "train.optimizer.options",
    "train.lr_scheduler_hook": "train.lr_scheduler.options",
    "preprocessor.train": "preprocessor",
}


@dataclass(eq=False)
class Leaf:
    node: str
    """In ModelScope's newest spelling."""
    written: str
    value: Any
    layer: Layer
    claimed: bool = False
    """The translation has dealt with it, so its layer doesn't keep it."""
    live: bool = True
    """False if it may not be used, or a stronger layer has deleted the node above it."""

    def is_under(self, node: str) -> bool:
        return f"{self.node}.".startswith(f"{node}.")


@dataclass
class Leaves:
    layers: list[Layer] = field(default_factory=list)
    all: list[Leaf] = field(default_factory=list)
    """Weakest first."""
    refused: list[tuple[Leaf, str]] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)
    """The user's settings of ModelScope's own machinery, which change no result."""
    _asked: set[str] = field(default_factory=set)
    _put: list[tuple[Layer | None, Layer]] = field(default_factory=list)
    _hook_order: list[str] = field(default_factory=list)

    def add(self, layer: Layer) -> None:
        layer = replace(layer, items=tuple(self._hooks_by_name("", layer.items)))
        self.layers.append(layer)
        added = [Leaf(self._newest(node), node, value, layer) for node, value in _flattened("", layer.items)]
        for leaf in added:
            parent, _, key = leaf.node.rpartition(".")
            if layer.trust is Trust.BUNDLE:
                leaf.live = bool(_SAFE.match(leaf.node))
                leaf.claimed = key == "_delete_"  # Below it are only the family's defaults, which the model needs.
            elif key == "_delete_" and self.read(leaf, bool):
                self._forget(parent)
                if not _FOREIGN.match(parent):
                    self.put(parent, DELETED, leaf)
            elif _FOREIGN.match(leaf.written) and values.is_null(leaf.value):
                self._forget(leaf.node)
        # Within a layer, the new spelling wins over the old, and a type comes before its options.
        self.all += sorted(added, key=lambda leaf: (not leaf.node.endswith(".type"), leaf.node == leaf.written))

    def peek(self, *nodes: str) -> Leaf | None:
        """The strongest value of any of these nodes."""
        self._asked.update(nodes)
        return next((leaf for leaf in reversed(self.all) if leaf.node in nodes and leaf.live), None)

    def take(self, *nodes: str) -> Leaf | None:
        """Like `peek`, but claims every layer's value of these nodes."""
        for leaf in self.all:
            leaf.claimed |= leaf.node in nodes and leaf.live
        return self.peek(*nodes)

    def under(self, node: str) -> list[Leaf]:
        """What is still unclaimed at a node and below it."""
        return [leaf for leaf in self.all if leaf.is_under(node) and leaf.live and not leaf.claimed]

    def read(self, leaf: Leaf | None, annotation: Any, default: Any = None) -> Any:
        """Claim a value that the translation computes with."""
        if leaf is None:
            return default
        leaf.claimed = True
        try:
            value = values.read(leaf.value, FieldInfo(annotation=annotation | None))
        except values.BadValue as problem:
            self.refuse(leaf, str(problem).replace(" | null", ""))
            return default
        return default if value is None else value

    def put(self, node: str, value: Any, *because: Leaf | None, weakly: bool = False) -> None:
        """Set a node in the name of the strongest cause, if there is one. `weakly` sets only a default."""
        causes = [leaf for leaf in because if leaf]
        if causes and not any(leaf in causes for leaf, _ in self.refused):
            cause = max(causes, key=lambda leaf: self.layers.index(leaf.layer))
            layer = replace(cause.layer, items=((node, value),), spelling=cause.written)
            if weakly and layer.trust is not Trust.BUNDLE:
                layer = replace(layer, trust=Trust.DEFAULTS)
            self._put.append((None if weakly else cause.layer, layer))

    def beats(self, leaf: Leaf, *others: Leaf | None) -> bool:
        return all(self.layers.index(leaf.layer) > self.layers.index(other.layer) for other in others if other)

    def move(self, new: str, *old: str) -> None:
        leaf = self.take(*old)
        if leaf:
            self.put(new, leaf.value, leaf)

    def refuse(self, leaf: Leaf, problem: str) -> None:
        leaf.claimed = True
        self.refused.append((leaf, problem))

    def ignore(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            self._asked.add(node)
            for leaf in [leaf for leaf in self.all if leaf.is_under(node) and not leaf.claimed]:
                leaf.claimed = True
                if leaf.layer.trust is not Trust.BUNDLE and node != "local_rank":  # A launcher passes that one.
                    self.idle.append(leaf.layer.source if leaf.layer.is_flag else leaf.written)

    def refuse_unknown(self) -> None:
        for leaf in [leaf for leaf in self.all if not leaf.claimed and _FOREIGN.match(leaf.written)]:
            if not _FOREIGN.match(leaf.node):
                leaf.claimed = True
                self.put(leaf.node, leaf.value, leaf)
            elif re.match(r"train\.hooks\.\d", leaf.node):
                self.refuse(leaf, f"names no hook: the layers below list {len(self._hook_order)}, counted from 0.")
            elif values.is_null(leaf.value) or (leaf.value == {} and not leaf.node.startswith("train.hooks.")):
                leaf.claimed = True
            else:
                hint = did_you_mean(leaf.node, self._asked)
                self.refuse(leaf, f"is not a ModelScope option that tunerhub knows. {hint}".strip())

    def rebuilt(self) -> list[Layer]:
        """Within a layer, tunerhub's own spelling of a node wins."""
        result = [layer for layer in self.layers if layer.trust is Trust.DEFAULTS]
        result += [layer for owner, layer in self._put if owner is None]
        for layer in self.layers:
            claimed = {leaf.written for leaf in self.all if leaf.layer is layer and leaf.claimed}
            index = result.index(layer) if layer in result else len(result)
            kept = replace(layer, items=tuple(_without("", layer.items, claimed)))
            translated = [new for owner, new in self._put if owner is layer]
            result[index : index + 1] = [*translated, kept]
        return result

    def _forget(self, node: str) -> None:
        for leaf in self.under(node):
            leaf.live = False
            leaf.claimed = True

    def _newest(self, node: str) -> str:
        indexed = re.match(r"train\.hooks\.(\d+)", node)
        if indexed and int(indexed[1]) < len(self._hook_order):
            node = f"train.hooks.{self._hook_order[int(indexed[1])]}{node[indexed.end() :]}"
        old = next((old for old in _OLD_NODES if f"{node}.".startswith(f"{old}.")), None)
        return _OLD_NODES[old] + node.removeprefix(old) if old else node

    def _hooks_by_name(self, parent: str, items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """A list of hooks becomes a mapping by type."""
        for key, value in items:
            node = f"{parent}{key}"
            hooks = _typed_list(value) if node == "train.hooks" else None
            if node == "train" and isinstance(value, Mapping):
                value = dict(self._hooks_by_name("train.", value.items()))
            elif hooks is not None:
                value = {str(hook["type"]): {key: hook[key] for key in hook if key != "type"} for hook in hooks}
                old = self._hook_order
                self._hook_order = list(dict.fromkeys([*(name for name in value if name in old), *old, *value]))
            yield key, value


def _typed_list(value: Any) -> Sequence[Mapping[str, Any]] | None:
    items = values.as_list(value)
    hooks = [values.as_mapping(item) or {} for item in items or ()]
    return hooks if items is not None and all("type" in hook for hook in hooks) else None


def _opened(node: str, value: Any) -> Mapping[str, Any] | None:
    return values.as_mapping(value) if _SHARED.fullmatch(node) or _FOREIGN.match(node) else None


def _flattened(parent: str, items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for key, value in items:
        node = f"{parent}{key}"
        inner = _opened(node, value)
        if inner:
            yield from _flattened(f"{node}.", inner.items())
        else:
            yield node, value


def _without(parent: str, items: Iterable[tuple[str, Any]], gone: set[str]) -> Iterator[tuple[str, Any]]:
    for key, value in items:
        node = f"{parent}{key}"
        inner = _opened(node, value)
        if inner and any(name.startswith(f"{node}.") for name in gone):
            kept = dict(_without(f"{node}.", inner.items(), gone))
            if kept:
                yield key, kept
        elif node not in gone:
            yield key, value
