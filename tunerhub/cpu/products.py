"""Products of fp32 matrices on AMD's processors, where PyTorch's own way leaves half of the speed unused.

PyTorch gives them to Intel's MKL, which uses no AVX-512 there. oneDNN, which PyTorch also has, does.
"""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tunerhub.cpu import threads

# Below both of these, a call of oneDNN costs more than it saves.
FEWEST_WEIGHTS, FEWEST_MULTIPLICATIONS = 2**16, 2**20
# For so few rows, as when sampling, MKL is three times as fast with the factors swapped.
_FEW_ROWS = range(2, 5)
# Room for those of a layer's forward and backward passes. With too little, each product compiles its own.
_KERNELS_A_PASS = 32


@cache
def are_slow() -> bool:
    """Decided by the processor and never by timing, so that a resumed run rounds as it did. Only AMD's have SSE4a."""
    return torch.backends.mkl.is_available() and torch.cpu.get_capabilities().get("sse4a", False)


@cache
def suit_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_bf16() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def keep_few_kernels() -> None:
    """Call this before the first product. oneDNN, which also multiplies bf16, compiles a kernel for each shape.

    Hardly two passes have the same, and left alone, it and PyTorch would keep a gigabyte of them.
    """
    passes = min(torch.get_num_threads(), threads.MOST_THREADS)
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(max(2, passes) * _KERNELS_A_PASS))
    os.environ.setdefault("LRU_CACHE_CAPACITY", str(_KERNELS_A_PASS // 2))  # PyTorch's, in each thread.


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, on any device and in any precision."""
    if not _gains(inputs, weight):
        return functional.linear(inputs, weight, bias)
    if inputs.ndim != 2:
        return linear(inputs.reshape(-1, inputs.shape[-1]), weight, bias).view(*inputs.shape[:-1], len(weight))
    return _Linear.apply(inputs, weight, bias) if torch.is_grad_enabled() else _product(inputs, weight, bias)


def _gains(inputs: Tensor, weight: Tensor) -> bool:
    if not (weight.is_cpu and are_slow() and type(weight) in (Tensor, nn.Parameter) and type(inputs) is Tensor):
        return False
    is_large = weight.numel() >= FEWEST_WEIGHTS or inputs.numel() * len(weight) >= FEWEST_MULTIPLICATIONS
    in_fp32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_large and in_fp32 and inputs.numel() > 0


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(rows) in _FEW_ROWS and weight.is_contiguous():
        product = (weight @ rows.T).T.clone(memory_format=torch.contiguous_format)
        return product if bias is None else product.add_(bias)
    if suit_onednn() and (weight.is_contiguous() or weight.T.is_contiguous()):
        return _by_onednn(rows, weight, bias)
    return functional.linear(rows, weight, bias)


def _by_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The operator is torch.compile's, and private. The public way needs a second copy of the weight."""
    bias = None if bias is None else bias.contiguous()  # It pays no heed to that one's stride.
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        [gradient], (for_rows, for_weight, for_bias) = gradients, context.needs_input_grad
        return (
            linear(gradient, weight.T) if for_rows else None,
            linear(gradient.T, rows.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
