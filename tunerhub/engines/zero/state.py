"""Master weights and optimizer state, between ZeRO's flat partitions and whole tensors by name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tunerhub.distributed import ranks
from tunerhub.distributed.sharded import is_sharded
from tunerhub.engines.zero.library import deepspeed
from tunerhub.errors import UserError


def assign(parameter: Tensor, value: Tensor, key: str | None = None) -> None:
    """Set this rank's part of a weight's fp32 master copy, or of its optimizer state under a key."""
    tools = deepspeed.utils
    part = getattr(parameter, "ds_tensor", None)
    if part is None:
        if key:
            tools.safe_set_full_optimizer_state(parameter, value, key)
        else:
            tools.safe_set_full_fp32_param(parameter, value)
        return
    # DeepSpeed's own setter of whole values fails on a size that the number of ranks doesn't divide.
    local = value.flatten()[ranks.rank() * part.numel() :][: part.numel()]
    local = functional.pad(local, (0, part.numel() - len(local)))
    if key:
        tools.safe_set_local_optimizer_state(parameter, local, key)
    else:
        tools.safe_set_local_fp32_param(parameter, local)


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Set a weight as the model reads it, and its master copy if it has one."""
    with deepspeed.zero.GatheredParameters([tensor], modifier_rank=0, enabled=is_sharded(tensor)):
        tensor.data.copy_(value)
    if tensor.requires_grad:
        assign(tensor, value)


def check_addresses(trained: Mapping[str, nn.Parameter], config: str) -> None:
    """Some layouts confuse DeepSpeed's own map of the partitions. Training then works, and what is saved is garbage."""
    for name, parameter in trained.items():
        master = deepspeed.utils.safe_get_full_fp32_param(parameter)
        if not torch.equal(master.to(parameter.dtype).nan_to_num(), parameter.nan_to_num()):
            raise UserError(f"with {config}, DeepSpeed can't find {name} in its partitions. Use a plainer config.")


def read(zero: Any, trained: Mapping[str, nn.Parameter]) -> Iterator[tuple[str, Any]]:
    _link(zero)
    flat = _partitions(zero)[0]
    for name, parameter in trained.items():
        for key, value in zero.optimizer.state.get(flat, {}).items():
            if isinstance(value, Tensor) and value.ndim:
                yield f"{name}/{key}", deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
            else:
                yield f"{name}/{key}", value


def load(zero: Any, trained: Mapping[str, nn.Parameter], saved: Mapping[str, Any]) -> None:
    """A weight that has had no gradient yet has no state, and starts from zeros. Counters are shared by all."""
    by_key: dict[str, list[str]] = {}
    for name, _, key in (full_name.rpartition("/") for full_name in saved):
        if name:
            by_key.setdefault(key, []).append(name)
    first = {key: saved[f"{names[0]}/{key}"] for key, names in by_key.items()}
    shaped = {key for key, value in first.items() if isinstance(value, Tensor) and value.ndim}
    on_device = any(group.get("fused") or group.get("capturable") for group in zero.optimizer.param_groups)
    for flat in _partitions(zero):
        state = zero.optimizer.state[flat]
        for key, value in first.items():
            if key in shaped:
                state[key] = state[key].zero_() if key in state else torch.zeros_like(flat)
            elif isinstance(value, Tensor):
                state[key] = value.to(flat.device if on_device else "cpu", copy=True)
            else:
                state[key] = value
    _link(zero)
    for key in sorted(shaped):
        for name in by_key[key]:
            assign(trained[name], saved[f"{name}/{key}"], key)


class IdleWeights:
    """Weights that an update's passes didn't use. torch's optimizers skip them, but to ZeRO their gradient is zero."""

    def __init__(self, zero: Any, trained: Mapping[str, nn.Parameter]) -> None:
        self.zero, self.trained = zero, trained
        self._used: set[Tensor] = set()
        for parameter in trained.values():
            parameter.register_post_accumulate_grad_hook(self._used.add)

    @contextmanager
    def held_still(self) -> Iterator[None]:
        """Around the optimizer's step. It undoes the weight decay and momentum of those that no rank used."""
        unused = {name for name, parameter in self.trained.items() if parameter not in self._used}
        self._used.clear()
        unused = unused.intersection(*ranks.gather(unused))
        idle = {name: self.trained[name] for name in sorted(unused)}
        weights = {name: deepspeed.utils.safe_get_full_fp32_param(weight).clone() for name, weight in idle.items()}
        moments = read(self.zero, idle) if idle else ()
        kept = {key: value.clone() for key, value in moments if isinstance(value, Tensor) and value.ndim}
        yield
        for name, value in weights.items():
            overwrite(idle[name], value)
        for full_name, value in kept.items():
            name, _, key = full_name.rpartition("/")
            assign(idle[name], value, key)


def _link(zero: Any) -> None:
    """Not public. Below stage 3, DeepSpeed maps weights to their state once, when only the first group has any."""
    if hasattr(zero, "_lazy_init_hp_params_optimizer_state"):
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()


def _partitions(zero: Any) -> list[Tensor]:
    """The flat tensors that the optimizer sees. Stage 3 takes them out of it between steps."""
    kept = getattr(zero, "fp32_partitioned_groups_flat", None)
    return kept or [flat for group in zero.optimizer.param_groups for flat in group["params"]]
