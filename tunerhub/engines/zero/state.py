"""Master weights and optimizer state, between ZeRO's flat partitions and pieces of tensors by name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tunerhub.distributed import ranks, sharing
from tunerhub.distributed.sharded import is_sharded, whole_shape
from tunerhub.engines.pieces import Piece, Stored, has_dimensions
from tunerhub.engines.zero.library import deepspeed
from tunerhub.errors import UserError


def piece(zero: Any, parameter: Any, key: str | None = None) -> Piece:
    """This rank's part of a weight's fp32 master copy, or of its optimizer state under a key.

    Not public. DeepSpeed's own getters gather the whole, or at stage 3 copy an offloaded part to the device.
    """
    if is_sharded(parameter):
        part, _ = zero._get_fp32_opt_state_partition(parameter, release_swap_buffers=False, optim_state_key=key)
        return of_partition(parameter, part)
    fragment = parameter._hp_mapping
    if fragment is None:
        return Piece(parameter.shape, 0, torch.empty(0, dtype=torch.float32))
    return Piece(parameter.shape, fragment.lp_fragment_address.start, fragment.get_hp_fragment(key).detach())


def of_partition(parameter: Tensor, part: Tensor) -> Piece:
    """Stage 3 pads a weight, so that all ranks' parts of it are as long."""
    shape = whole_shape(parameter)
    start = min(ranks.rank() * len(part), shape.numel())
    return Piece(shape, start, part.detach()[: shape.numel() - start])


def set_master(zero: Any, parameter: Tensor, value: Tensor) -> None:
    own = piece(zero, parameter)
    own.values.copy_(value.flatten()[own.span.start : own.span.stop])


def renew_copies(zero: Any, trained: Mapping[str, nn.Parameter]) -> None:
    """Below stage 3, set all ranks' weights from the masters. DeepSpeed's way makes a whole copy on gloo."""
    masters = {name: piece(zero, parameter) for name, parameter in trained.items()}
    for rank, spans in enumerate(ranks.gather({name: own.span for name, own in masters.items() if own.span})):
        for name, span in spans.items():
            values = trained[name].data.view(-1)[span.start : span.stop]
            if rank == ranks.rank():
                values.copy_(masters[name].values)
            sharing.spread(values, rank)


class Unrounded:
    """Weights in fp32, kept while DeepSpeed rounds them and then takes its master copies. Each rank keeps a share."""

    def __init__(self, trained: Mapping[str, nn.Parameter]) -> None:
        self.weights = {
            name: one for name, one in trained.items() if one.dtype == torch.float32 and not is_sharded(one)
        }
        self.shapes = {name: weight.shape for name, weight in self.weights.items()}
        self.keepers = sharing.deal({name: weight.nbytes for name, weight in self.weights.items()})
        self.kept = {name: self.weights[name].data.cpu() for name, rank in self.keepers.items() if rank == ranks.rank()}

    def restore(self, zero: Any) -> None:
        for name, keeper in self.keepers.items():
            device = deepspeed.accelerator.get_accelerator().current_device_name()
            value = torch.empty(self.shapes[name], dtype=torch.float32, device=device)
            if name in self.kept:
                value.copy_(self.kept.pop(name))
            sharing.spread(value, keeper)
            set_master(zero, self.weights[name], value)


def check_addresses(trained: Mapping[str, nn.Parameter], config: str) -> None:
    """Some layouts confuse DeepSpeed's own map of the partitions. Training then works, and what is saved is garbage."""
    for name, parameter in trained.items():
        master = deepspeed.utils.safe_get_full_fp32_param(parameter)
        if not torch.equal(master.to(parameter.dtype).nan_to_num(), parameter.nan_to_num()):
            raise UserError(f"with {config}, DeepSpeed can't find {name} in its partitions. Use a plainer config.")


def pieces(zero: Any, trained: Mapping[str, nn.Parameter]) -> Iterator[tuple[str, Any]]:
    """The optimizer's state."""
    _link(zero)
    flat = _partitions(zero)[0]
    for name, parameter in trained.items():
        for key, value in zero.optimizer.state.get(flat, {}).items():
            if has_dimensions(value):
                yield f"{name}/{key}", piece(zero, parameter, key)
            else:
                yield f"{name}/{key}", Piece.whole(value) if isinstance(value, Tensor) else value


def load(zero: Any, trained: Mapping[str, nn.Parameter], saved: Stored) -> None:
    """A weight that has had no gradient yet has no state, and starts from zeros. Counters are shared by all."""
    by_key: dict[str, list[str]] = {}
    for name, _, key in (full_name.rpartition("/") for full_name in saved.outline):
        if name:
            by_key.setdefault(key, []).append(name)
    first = {key: saved.outline[f"{names[0]}/{key}"] for key, names in by_key.items()}
    shaped = [key for key in by_key if any(has_dimensions(saved.outline[f"{name}/{key}"]) for name in by_key[key])]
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
    saved.fill({f"{name}/{key}": piece(zero, trained[name], key) for key in shaped for name in by_key[key]})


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
        kept = {name: values.clone() for name, values in self._moments(idle).items()}
        yield
        for name, value in weights.items():
            with deepspeed.zero.GatheredParameters([idle[name]], modifier_rank=0, enabled=is_sharded(idle[name])):
                idle[name].data.copy_(value)
            set_master(self.zero, idle[name], value)
        after = self._moments(idle)
        for name, values in kept.items():
            after[name].copy_(values)

    def _moments(self, idle: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        state = pieces(self.zero, idle) if idle else ()
        return {name: own.values for name, own in state if isinstance(own, Piece) and own.values.ndim}


def _link(zero: Any) -> None:
    """Not public. Below stage 3, DeepSpeed maps weights to their state once, when only the first group has any."""
    if hasattr(zero, "_lazy_init_hp_params_optimizer_state"):
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()


def _partitions(zero: Any) -> list[Tensor]:
    """The flat tensors that the optimizer sees. Stage 3 takes them out of it between steps."""
    kept = getattr(zero, "fp32_partitioned_groups_flat", None)
    return kept or [flat for group in zero.optimizer.param_groups for flat in group["params"]]
