"""The whole translation, and the few settings that belong to none of its parts."""

import re
from collections.abc import Sequence

from tunerhub import registry
from tunerhub.compat.modelscope import data, hooks, optimizing
from tunerhub.compat.modelscope.leaves import Leaves
from tunerhub.config.layers import Layer, Trust
from tunerhub.config.schema import ModelOptions

_IDLE = [
    *("framework", "task", "pipeline", "log_level", "local_rank", "parallel"),
    *(f"train.dataloader.{key}" for key in ("workers_per_gpu", "pin_memory", "persistent_workers", "prefetch_factor")),
    *(f"train.{key}" for key in ("fp16_backend", "fp16_opt_level", "save_on_each_node")),
    *(f"train.optimizer.options.{key}" for key in ("loss_keys", "loss_scale", "opt_level")),
    "train.lr_scheduler.verbose",
    "train.lr_scheduler.last_epoch",
]
_LORA = {"rank": 32, "alpha": 32, "dropout": 0.05}


def translate(layers: Sequence[Layer]) -> Leaves:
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
    accumulation = optimizing.batch(leaves)
    optimizing.optimizer(leaves)
    optimizing.schedule(leaves, accumulation)
    hooks.saving(leaves, accumulation)
    hooks.watching(leaves, accumulation)
    hooks.others(leaves, accumulation)
    leaves.refuse_unknown()
    return leaves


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
