"""The flags that say what an update holds and does, and how many there are."""

import math

from tunerhub.compat.deepspeed_json import ZeroConfig
from tunerhub.compat.swift.flags import Flags, Nodes, json_object
from tunerhub.errors import UserError

_DEFAULT_ROWS = 16
_OPTIMIZERS = {"adamw_8bit": "adamw_8bit", "adamw_bnb_8bit": "adamw_8bit", "paged_adamw_8bit": "paged_adamw_8bit"}
_FLOORS = {"min_lr": "train.lr_scheduler.min_lr", "min_lr_rate": "train.lr_scheduler.min_ratio"}
_ZERO = {
    **{f"zero{stage}": {"stage": stage} for stage in range(4)},
    "zero2_offload": {"stage": 2, "offload_optimizer": True},
    "zero3_offload": {"stage": 3, "offload_optimizer": True, "offload_param": True},
}


class Batch:
    """An update, as ms-swift counts it."""

    def __init__(self, flags: Flags, ranks: int, default_passes: int | None = None) -> None:
        self.per_device = flags["per_device_train_batch_size"]
        for name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
            if flags.get(name, 1) < 1:
                flags.refuse(name, "it must be at least 1")
        self.per_pass = max(1, self.per_device) * ranks
        enough = default_passes or math.ceil(_DEFAULT_ROWS / self.per_pass)
        self.passes: int = flags.get("gradient_accumulation_steps", enough)
        self.size: int = self.per_pass * self.passes


def batches(flags: Flags, batch: Batch) -> Nodes:
    nodes: Nodes = {"train.batch_size": batch.size}
    nodes |= flags.nodes("max_steps" if flags["max_steps"] > 0 else "num_train_epochs")
    if flags["packing"]:
        nodes["train.pack_length"] = flags.get("packing_length", "auto")
    if not (flags["train_dataloader_shuffle"] or flags["dataset_shuffle"]):
        nodes["train.shuffle"] = False
    # ms-swift drops the last pass, and a pass of one row is never short.
    if flags["dataloader_drop_last"] and batch.per_pass > 1:
        if batch.passes > 1:
            flags.refuse("dataloader_drop_last", "tunerhub can drop a short update, but not one of its passes")
        nodes["train.drop_last"] = True
    return nodes


def optimizing(flags: Flags) -> Nodes:
    engine, zero = _engine(flags)
    nodes: Nodes = {}
    # As in transformers, what a DeepSpeed JSON names takes the place of the flags' optimizer and schedule.
    optimizer = zero.get("optimizer.type")
    if not optimizer:
        optimizer = "sgd" if flags["optim"] == "sgd" else _OPTIMIZERS.get(flags["optim"], "adamw")
        nodes["train.optimizer.type"] = optimizer
    nodes["train.optimizer.lr"] = flags.get("learning_rate", 1e-5 if flags["tuner_type"] == "full" else 1e-4)
    nodes |= flags.nodes("weight_decay") | {"train.decay_norms_and_biases": False}
    if str(optimizer).lower() != "sgd":
        nodes |= {"train.optimizer.betas": [flags["adam_beta1"], flags["adam_beta2"]]} | flags.nodes("adam_epsilon")
    nodes["train.max_grad_norm"] = flags["max_grad_norm"] if flags["max_grad_norm"] > 0 else None
    if zero.get("scheduler.type"):
        return nodes | _warmup(flags) | engine
    return nodes | _schedule(flags) | engine


def _schedule(flags: Flags) -> Nodes:
    name = flags["lr_scheduler_type"]
    nodes: Nodes = {"train.lr_scheduler.type": name.partition("_")[0]}
    given = flags["lr_scheduler_kwargs"] or {}
    if name == "cosine_with_min_lr" and len(given) == 1 and given.keys() <= _FLOORS.keys():
        nodes |= {_FLOORS[key]: value for key, value in given.items()}
    elif given or name == "cosine_with_min_lr":
        flags.refuse("lr_scheduler_kwargs", "cosine_with_min_lr needs min_lr or min_lr_rate, and there are no others")
    return nodes | ({"train.warmup_ratio": 0} if name == "constant" else _warmup(flags))


def _warmup(flags: Flags) -> Nodes:
    ratio, steps = flags["warmup_ratio"], flags["warmup_steps"]
    if ratio and steps:
        flags.refuse("warmup_steps", "--warmup_ratio is given too")
    length = {"train.warmup_steps": int(steps)} if steps >= 1 else {"train.warmup_ratio": steps or ratio}
    return length | {"train.warmup_as_transformers": True}


def _engine(flags: Flags) -> tuple[Nodes, ZeroConfig]:
    given = flags["deepspeed"]
    if flags["fsdp"] and given:
        flags.refuse("fsdp", "--deepspeed is given too")
    if not given:
        return {"train.hooks.fsdp": {}} if flags["fsdp"] else {}, ZeroConfig(None)
    if given in _ZERO:
        return {"train.hooks.deepspeed": _ZERO[given]}, ZeroConfig(None)
    try:
        content = json_object(given)
        config = content if given.lstrip().startswith("{") else given
        return {"train.hooks.deepspeed": {"config": config}}, ZeroConfig(config)
    except UserError as error:
        flags.refuse("deepspeed", str(error).removesuffix("."))
    except ValueError as error:
        flags.refuse("deepspeed", f"{error}; its presets are {', '.join(_ZERO)}")
    return {}, ZeroConfig(None)
