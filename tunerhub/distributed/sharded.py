"""Weights that an engine has cut up over the ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tunerhub.errors import UserError

_GATHERED_AS = "_tunerhub_gathered_as"


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "ds_id") or is_dtensor(weight)


def is_dtensor(weight: Tensor) -> bool:
    """As FSDP's shards are. Most operations on one wait for the other ranks. The class is slow to import."""
    return hasattr(weight, "device_mesh")


def whole_shape(weight: Tensor) -> torch.Size:
    """Under ZeRO-3 a weight's own shape is (0,)."""
    return getattr(weight, "ds_shape", weight.shape)


def note_gathered_as(model: nn.Module, dtype: torch.dtype) -> None:
    for weight in model.parameters():
        setattr(weight, _GATHERED_AS, dtype)


def used_itemsize(weight: Tensor) -> int:
    """The bytes of one of its values as a pass reads it. FSDP rounds an fp32 shard as it gathers it."""
    return getattr(weight, _GATHERED_AS, weight.dtype).itemsize


def swap_weights(model: nn.Module, new: Mapping[Any, Any]) -> None:
    """Put other parameters in the places of some, wherever they are tied."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight in new:
                setattr(module, name, new[weight])


def refuse_partial_state_dict(model: Any, engine: str) -> None:
    """`save_pretrained` would write this rank's part without a word, or wait for ever for the others'."""

    def check(module: nn.Module, *_: object) -> None:
        trained = (weight for weight in module.parameters() if weight.requires_grad)
        if any(is_dtensor(weight) or not weight.numel() for weight in trained):
            raise UserError(f"under {engine} a rank holds only a part of the model. The whole is in the run's model/.")

    model.register_state_dict_pre_hook(check)
    if hasattr(model, "get_base_model"):
        model.get_base_model().register_state_dict_pre_hook(check)
