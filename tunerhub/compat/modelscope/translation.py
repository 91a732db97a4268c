"""The whole translation, and the few settings that belong to none of its parts."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tunerhub import registry
from tunerhub.compat.modelscope import data, hooks, optimizing
from tunerhub.compat.modelscope.flags import FLAGS
from tunerhub.compat.modelscope.leaves import Leaves
from tunerhub.config import values
from tunerhub.config.layers import Layer, Trust
from tunerhub.config.merge import Problem
from tunerhub.config.schema import ModelOptions
from tunerhub.config.yaml_text import Typed
from tunerhub.errors import UserError, brief, some

_IDLE = [
    *("framework", "task", "pipeline", "log_level", "local_rank", "parallel"),
    *(f"train.dataloader.{key}" for key in ("workers_per_gpu", "pin_memory", "persistent_workers", "prefetch_factor")),
    *(f"train.{key}" for key in ("fp16_backend", "fp16_opt_level", "save_on_each_node")),
    *(f"train.optimizer.options.{key}" for key in ("loss_keys", "loss_scale", "opt_level")),
    "train.lr_scheduler.verbose",
    "train.lr_scheduler.last_epoch",
]
_LORA = {"rank": 32, "alpha": 32, "dropout": 0.05}


class Translated(NamedTuple):
    layers: list[Layer]
    """In tunerhub's own nodes."""
    refused: list[Problem]
    notes: list[str]


def from_flag(flag: str, text: str) -> Layer:
    """One of ModelScope's flags, or a node written as a flag."""
    node = FLAGS.get(flag, flag)
    items: tuple[tuple[str, Typed | None], ...]
    if flag in FLAGS and flag.endswith("_params"):
        pairs = [piece.partition("=") for piece in values.as_list(Typed(f"[{text}]")) or [text]]
        if not all(equals for _, equals, _ in pairs):
            raise UserError(f"--{flag} takes KEY=VALUE,KEY=VALUE, but got {brief(text)}.")
        items = tuple((f"{node}.{key.strip()}", Typed(value.strip())) for key, _, value in pairs)
    elif text == "None" and flag in FLAGS and flag != "max_checkpoint_num":
        items = ()  # ModelScope's default, written out.
    else:
        items = ((node, None if text == "None" else Typed(text)),)
    return Layer(f"--{flag}", items, Trust.LITERAL)


def translate(layers: Sequence[Layer], ranks: int) -> Translated:
    """All layers at once, since ModelScope's settings multiply across them, and some count for each rank."""
    leaves = Leaves()
    for layer in layers:
        leaves.add(layer)
    leaves.ignore([*_IDLE, *hooks.IDLE, *data.IDLE])
    leaves.ignore([leaf.node for leaf in leaves.all if leaf.node.endswith(".priority") and "Hook" in leaf.written])
    _model(leaves)
    _precision(leaves)
    _tuner(leaves)
    data.sources(leaves)
    data.preprocessor(leaves)
    accumulation = optimizing.batch(leaves, ranks)
    optimizing.optimizer(leaves)
    optimizing.schedule(leaves, accumulation)
    hooks.saving(leaves, accumulation)
    hooks.watching(leaves, accumulation)
    hooks.others(leaves, accumulation)
    leaves.refuse_unknown()
    refused = [Problem.of(leaf.written, leaf.value, leaf.layer, reason) for leaf, reason in leaves.refused]
    notes = [f"tunerhub has no need of {some(leaves.idle, 12)}."] if leaves.idle else []
    return Translated(leaves.rebuilt(), refused, notes)


def _model(leaves: Leaves) -> None:
    # A whole configuration.json, named as the user's file, describes ModelScope's own class of the model.
    whole = {leaf.layer for leaf in leaves.all if leaf.node == "framework" and leaf.layer.trust is Trust.USER}
    leaves.ignore(["megatron", "allow_remote", "plugins"] if whole else [])
    for leaf in [leaf for leaf in leaves.under("model") if leaf.layer in whole and "." in leaf.node]:
        key = leaf.node.split(".")[1]
        if key not in ModelOptions.model_fields or (key == "type" and leaf.value not in registry.names("models")):
            leaf.claimed = True
            leaves.idle.append(leaf.written)
    leaves.move("model.revision", "model_revision")
    leaves.move("model.type", "model.model_type")
    leaves.move("model.use_config", "use_model_config")
    leaves.move("model.device_map", "device_map")
    leaves.move("train.seed", "seed")
    for leaf in [leaf for leaf in leaves.under("trainer") if leaf.node in ("trainer", "trainer.type")]:
        generic = re.fullmatch(r"((nlp-base|text-generation|nlp-gpt3|nlp-plug)-)?trainer", str(leaf.value))
        if generic and leaf.value not in registry.names("trainers"):
            leaves.put("trainer.type", leaves.read(leaf, str) and "auto", leaf)


def _precision(leaves: Leaves) -> None:
    switches = {"bf16": leaves.take("train.bf16"), "fp16": leaves.take("train.use_fp16")}
    on = {dtype: leaf for dtype, leaf in switches.items() if leaves.read(leaf, bool)}
    for dtype, leaf in on.items():
        leaves.put("model.dtype", dtype, leaf)
    if not on:
        leaves.put("model.dtype", "fp32", switches["bf16"])
    named = leaves.take("train.optimizer.options.type")
    for leaf in leaves.all:
        if "AMPOptimizerHook" in (str(leaf.value) if leaf is named else leaf.written):
            leaves.put("model.dtype", "fp16", leaf)
    for leaf in leaves.under("train.lr_scheduler.options.type"):
        leaf.claimed = leaf.value == "LrSchedulerHook"


def _tuner(leaves: Leaves) -> None:
    switch = leaves.take("use_lora")
    if not leaves.read(switch, bool, True):
        leaves.put("tuner.type", "full", switch)
        leaves.ignore(f"lora_{key}" for key in _LORA)
        return
    leaves.put("tuner.type", "lora", switch)
    for key, usual in _LORA.items():
        leaves.put(f"tuner.{key}", usual, switch, weakly=True)
        leaves.move(f"tuner.{key}", f"lora_{key}")
