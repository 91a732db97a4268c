"""A user's DeepSpeed JSON: what it says about training, and the config that DeepSpeed is then given."""

import copy
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tunerhub.errors import UserError
from tunerhub.textfile import read_json_object

ZERO = "zero_optimization"
_OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "sgd": "sgd"}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_NODES = {
    "optimizer.params.lr": "train.optimizer.lr",
    "scheduler.params.warmup_max_lr": "train.optimizer.lr",
    **{f"optimizer.params.{key}": f"train.optimizer.{key}" for key in ("betas", "eps", "weight_decay", "momentum")},
    "scheduler.params.warmup_num_steps": "train.warmup_steps",
    "scheduler.params.cos_min_ratio": "train.lr_scheduler.min_ratio",
    "train_batch_size": "train.batch_size",
}
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_OFFLOADS = ("offload_optimizer", "offload_param")
_BLOCKS = (ZERO, "optimizer", "scheduler", "fp16", "bf16")
# What DeepSpeed must be told, for its update to be the one that the config describes.
_FIXED = {
    "data_types.grad_accum_dtype": "fp32",
    "communication_data_type": "fp32",
    "torch_autocast.enabled": False,
    "managed_gradient_accumulation": True,
    "prescale_gradients": False,
    "gradient_predivide_factor": 1.0,
    "gradient_allreduce_op": "mean",
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
    f"{ZERO}.compute_grad_norm": True,
}
# The values at which a parameter of DeepSpeed's optimizers and schedules does what ours do.
_NEUTRAL = {
    **dict.fromkeys(("amsgrad", "nesterov", "maximize", "dampening", "warmup_min_lr", "warmup_min_ratio"), (0,)),
    **dict.fromkeys(("bias_correction", "adam_w_mode", "adamw_mode"), (True,)),
    **dict.fromkeys(("torch_adam", "fused", "foreach", "set_grad_none"), (True, False)),
    "warmup_type": ("linear",),
    "last_batch_iteration": (-1,),
}
# The blocks that are read, or that only watch or speed up the training. Any other must be switched off.
_TAKEN = {
    *(*_BLOCKS, "gradient_clipping", "train_batch_size", _MICRO_BATCH, _ACCUMULATION),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "timers", "flops_profiler"),
    *("comms_logger", "tensorboard", "wandb", "comet", "csv_monitor", "activation_checkpointing", "checkpoint", "aio"),
    *(key.partition(".")[0] for key in _FIXED),
}
_INEXACT_ZERO = ("zero_quantized", "zenflow", "reflow")


class ZeroConfig:
    def __init__(self, given: str | Mapping[str, Any] | None) -> None:
        self.name = given if isinstance(given, str) else "train.hooks.deepspeed.config"
        self.stored = read_json_object(Path(given).expanduser()) if isinstance(given, str) else dict(given or {})
        if "bfloat16" in self.stored:  # These three are older spellings, which DeepSpeed still takes.
            self.stored.setdefault("bf16", self.stored.pop("bfloat16"))
        for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
            on = self.get(f"{ZERO}.{old}")
            if on is not None:
                zero = {key: value for key, value in self.stored[ZERO].items() if key != old}
                self.stored[ZERO] = {new: {"device": "cpu" if on else "none"}} | zero
        for key in (*_BLOCKS, *(f"{ZERO}.{offload}" for offload in _OFFLOADS)):
            if not isinstance(self.get(key), Mapping | None):
                raise UserError(f"{self.name}: {key} must be an object, but is {self.get(key)!r}.")
        self._refuse_other_updates()
        for key in _OFFLOADS:
            device = self.get(f"{ZERO}.{key}.device")
            if device not in (None, "none", "cpu"):
                raise UserError(f"{self.name}: {ZERO}.{key}.device = {device!r} can't be used; cpu can.")

    def _refuse_other_updates(self) -> None:
        for key in self.stored:
            if key not in _TAKEN and not key.startswith(("_", "#", "comment")) and not _is_off(key, self.get(key)):
                raise UserError(f"{self.name}: {key} can't be used; tunerhub takes only ZeRO from DeepSpeed.")
        for key, value in (self.get(ZERO) or {}).items():
            if key.startswith(_INEXACT_ZERO) and value not in (None, False, "auto"):
                raise UserError(f"{self.name}: {ZERO}.{key} can't be used, since it changes the update. Remove it.")
        for block in ("optimizer.params", "scheduler.params"):
            for name in self.get(block) or ():
                key = f"{block}.{name}"
                value = self.get(key)
                if key not in _NODES and value not in (None, *_NEUTRAL.get(name, ())):
                    raise UserError(
                        f"{self.name}: {key} = {value!r} can't be honoured. Remove it, and describe the update in "
                        "train.optimizer, train.lr_scheduler and train.max_steps."
                    )
        if self.get(_ACCUMULATION) not in (None, 1) and not (self.get(_MICRO_BATCH) or self.get("train_batch_size")):
            raise UserError(
                f"{self.name}: {_ACCUMULATION} alone doesn't say how many examples an update has. "
                "Remove it, and set train.batch_size."
            )

    def get(self, key: str) -> Any:
        """A value that the file itself settles, else None."""
        value: Any = self.stored
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return None if value == "auto" else value

    def settings(self, node: str, ranks: int) -> Iterator[tuple[str, str, Any]]:
        """Each key that says something about training, with the config node that says the same and its value."""
        if self.get(f"{ZERO}.stage") is not None:
            yield f"{ZERO}.stage", f"{node}.stage", self.get(f"{ZERO}.stage")
        for key in _OFFLOADS:
            device = self.get(f"{ZERO}.{key}.device")
            if device:
                yield f"{ZERO}.{key}.device", f"{node}.{key}", device == "cpu"
        optimizer = self.get("optimizer.type")
        if optimizer:
            yield "optimizer.type", "train.optimizer.type", _OPTIMIZERS.get(str(optimizer).lower(), optimizer)
        scheduler = self.get("scheduler.type")
        if scheduler:
            yield "scheduler.type", "train.lr_scheduler.type", _SCHEDULES.get(str(scheduler), scheduler)
        yield from ((key, ours, self.get(key)) for key, ours in _NODES.items() if self.get(key) is not None)
        micro_batch = self.get(_MICRO_BATCH)
        accumulation = self.get(_ACCUMULATION) or 1
        if isinstance(micro_batch, int) and isinstance(accumulation, int) and self.get("train_batch_size") is None:
            yield _MICRO_BATCH, "train.batch_size", micro_batch * accumulation * ranks
        if self.get("gradient_clipping") is not None:
            yield "gradient_clipping", "train.max_grad_norm", self.get("gradient_clipping") or None
        switches = {dtype: self.get(f"{dtype}.enabled") for dtype in ("bf16", "fp16")}
        yield from ((f"{dtype}.enabled", "model.dtype", dtype) for dtype, on in switches.items() if on)
        if all(on is False for on in switches.values()):
            yield "bf16.enabled", "model.dtype", "fp32"

    def overruled(self, dtype: str) -> list[str]:
        """The keys on precision that are not obeyed, since the config or the engine decides that."""
        keys = [key for key in _FIXED if self.get(key) not in (None, _FIXED[key]) and not key.startswith("zero_")]
        if self.get(f"{dtype}.enabled") is False:
            keys.append(f"{dtype}.enabled")
        if dtype == "fp16" and self.get("fp16.loss_scale"):
            keys.append("fp16.loss_scale")
        return keys

    def complete(
        self, stage: int, offload: Mapping[str, bool], hidden: int, trained: float = math.inf
    ) -> dict[str, Any]:
        """The config that DeepSpeed is given, but for its precision and its clipping, which the engine adds."""
        ours = ("optimizer", "scheduler", "fp16", "bf16", "train_batch_size", "steps_per_print")
        config = _without_auto({key: copy.deepcopy(value) for key, value in self.stored.items() if key not in ours})
        zero = config.setdefault(ZERO, {})
        usual = {"reduce_bucket_size": hidden**2}
        if stage == 3:
            usual |= {
                "sub_group_size": 1 << 24,  # The update makes temporary copies of this many values at a time.
                "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
                "stage3_param_persistence_threshold": 10 * hidden,
            }
        # Round robin changes only the speed of offloading, and makes DeepSpeed misread its own partitions.
        zero.update(usual | zero, stage=stage, round_robin_gradients=False)
        zero["reduce_bucket_size"] = int(min(zero["reduce_bucket_size"], trained))  # Each pass allocates it whole.
        for key, on in offload.items():
            zero[key] = {**(zero.get(key) or {}), "device": "cpu"} if on else None
        for key, value in _FIXED.items():
            parent, _, last = key.rpartition(".")
            block = config.setdefault(parent, {}) if parent else config
            block[last] = value
        return config | {_MICRO_BATCH: 1, _ACCUMULATION: 1}


def _is_off(key: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return not value or not value.get("enabled", True)
    return value is False or value is None or (value == 1 and key.endswith("_size"))


def _without_auto(tree: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(item) if isinstance(item, dict) else item for key, item in tree.items() if item != "auto"
    }
