"""A cheaper forward pass for peft's plain LoRA layers, with the same result."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def added_in_place(modules: Iterable[nn.Module]) -> Iterator[None]:
    """peft scales an adapter's output and adds it in two more passes over memory, and copies its input to fp32."""
    layers = [module for module in modules if isinstance(module, LoraLayer) and _is_plain(module)]
    for layer in layers:
        layer.forward = partial(_forward, layer, layer.active_adapters[0])
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _is_plain(layer: Any) -> bool:
    """One ordinary adapter on a linear layer, whose forward pass no one else has replaced."""
    [name, *others] = layer.active_adapters
    if others or name not in layer.lora_A or layer.lora_variant or "forward" in vars(layer):
        return False
    is_pefts = type(layer).__name__ in ("Linear", "Linear4bit") and type(layer).__module__.startswith("peft.")
    return is_pefts and type(layer.base_layer).__name__ in ("Linear", "Linear4bit") and layer.lora_B[name].bias is None


def _forward(layer: Any, name: str, hidden: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, hidden)
    rows = hidden.reshape(-1, hidden.shape[-1])
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    result = layer.base_layer(rows)
    if not torch.is_autocast_enabled(rows.device.type):
        rows = rows.to(down.dtype)
    low_rank = functional.linear(layer.lora_dropout[name](rows), down) * layer.scaling[name]
    result.addmm_(low_rank.to(result.dtype), up.to(result.dtype).T)
    return result.view(*hidden.shape[:-1], result.shape[-1])
