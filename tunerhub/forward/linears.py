"""Cheaper forward passes for linear layers and peft's plain LoRA layers, with the same result."""

from collections.abc import Callable, Iterable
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
            found[module] = _adapted(module, module.active_adapters[0])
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


def _adapted(layer: Any, name: str) -> Callable[[Tensor], Tensor]:
    """peft scales an adapter's output and adds it in two more passes over memory, and copies its input to fp32.

    The layer's parts are looked up once, since for a few tokens that takes longer than the adapter's products.
    """
    base, down, up, dropout = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]

    def forward(hidden: Tensor) -> Tensor:
        if layer.disable_adapters or layer.merged:
            return type(layer).forward(layer, hidden)
        rows = hidden.reshape(-1, hidden.shape[-1])
        result = base(rows)
        if not torch.is_autocast_enabled(rows.device.type):
            rows = _as(rows, down.weight)
        low_rank = products.linear(rows if type(dropout) is nn.Identity else dropout(rows), down.weight)
        result.addmm_(_as(low_rank, result), _as(up.weight, result).T, alpha=layer.scaling[name])
        return result.view(*hidden.shape[:-1], result.shape[-1])

    return forward


def _as(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor if tensor.dtype == other.dtype else tensor.to(other.dtype)
