"""Cheaper forward passes for linear layers and peft's plain LoRA layers, with the same result."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from tunerhub.cpu import products
from tunerhub.forward.replacing import Forwards


def forwards(modules: Iterable[nn.Module]) -> Forwards:
    found: dict[nn.Module, Any] = {}
    for module in modules:
        if type(module) is nn.Linear and products.are_slow() and module.weight.is_cpu:
            found[module] = partial(_linear, module)
        elif isinstance(module, LoraLayer) and _is_plain(module):
            found[module] = partial(_adapted, module, module.active_adapters[0])
    return found


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return products.linear(input, layer.weight, layer.bias)


def _is_plain(layer: Any) -> bool:
    """One ordinary adapter on a linear layer."""
    [name, *others] = layer.active_adapters
    if others or name not in layer.lora_A or layer.lora_variant:
        return False
    is_pefts = type(layer).__name__ in ("Linear", "Linear4bit") and type(layer).__module__.startswith("peft.")
    return is_pefts and type(layer.base_layer).__name__ in ("Linear", "Linear4bit") and layer.lora_B[name].bias is None


def _adapted(layer: Any, name: str, hidden: Tensor) -> Tensor:
    """peft scales an adapter's output and adds it in two more passes over memory, and copies its input to fp32."""
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, hidden)
    rows = hidden.reshape(-1, hidden.shape[-1])
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    result = layer.base_layer(rows)
    if not torch.is_autocast_enabled(rows.device.type):
        rows = rows.to(down.dtype)
    low_rank = products.linear(layer.lora_dropout[name](rows), down) * layer.scaling[name]
    result.addmm_(low_rank.to(result.dtype), up.to(result.dtype).T)
    return result.view(*hidden.shape[:-1], result.shape[-1])
