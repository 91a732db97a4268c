"""Frozen layers' matrix products through NumPy's OpenBLAS, where the MKL in PyTorch has slower kernels."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn


@cache
def is_faster() -> bool:
    """MKL keeps its best kernels for Intel's processors. A timed choice would differ from one start to the next."""
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as file:
        return "AuthenticAMD" in file.read(256) and torch.backends.mkl.is_available() and len(_openblas()) > 0
    return False


@cache
def _openblas() -> Any:
    return ThreadpoolController().select(internal_api="openblas")


@contextmanager
def in_frozen_layers(model: nn.Module) -> Iterator[None]:
    """Only for threads that compute alone: two libraries' pools of threads would spin against each other."""
    layers = [module for module in model.modules() if _is_frozen(module)]
    for layer in layers:
        layer.forward = partial(_forward, layer)
    try:
        with _openblas().limit(limits=1):
            yield
    finally:
        for layer in layers:
            del layer.forward


def _is_frozen(layer: Any) -> bool:
    bitsandbytes = sys.modules.get("bitsandbytes")  # It takes seconds to import, and without it no layer is quantised.
    if bitsandbytes and type(layer) is bitsandbytes.nn.Linear4bit:
        in_fp32 = layer.compute_dtype == torch.float32 and layer.weight.quant_state is not None
    else:
        in_fp32 = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
        in_fp32 = in_fp32 and layer.weight.dtype == torch.float32
    if not in_fp32 or "forward" in vars(layer):
        return False
    return all(weight.is_cpu and not weight.requires_grad for weight in layer.parameters())


def _forward(layer: Any, hidden: Tensor) -> Tensor:
    ordinary = type(hidden) is Tensor and hidden.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not ordinary or torch.get_num_threads() > 1:
        return type(layer).forward(layer, hidden)
    result = _Product.apply(hidden, partial(_weight, layer))
    return result if layer.bias is None else result.add_(layer.bias)


def _weight(layer: Any) -> Tensor:
    if type(layer) is nn.Linear:
        return layer.weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()


class _Product(torch.autograd.Function):
    """A quantised weight is made whole again for the backward pass, and not kept."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Callable[[], Tensor]) -> Tensor:
        context.weight = weight
        return _times(hidden, weight().T)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _times(gradients[0], context.weight()), None


def _times(left: Tensor, right: Tensor) -> Tensor:
    result = left.new_empty(*left.shape[:-1], right.shape[1])
    rows = left.reshape(-1, left.shape[-1]).contiguous()
    out = result.view(-1, right.shape[1])
    with np.errstate(all="ignore"):  # The loop reports what isn't finite.
        np.matmul(rows.detach().numpy(), right.detach().numpy(), out=out.numpy())
    return result
