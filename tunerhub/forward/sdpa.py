"""Keeping PyTorch's scaled dot-product attention on kernels that neither hold all scores nor plan for each shape.

Left alone, it gives what its fused kernels refuse to the math kernel, which keeps every score for the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from tunerhub.cpu import products
from tunerhub.forward import activations

# Where no fused kernel takes a call, this many of its scores exist at once.
BLOCK_SCORES = 1 << 25


@contextmanager
def steered() -> Iterator[None]:
    """Within the block, transformers' own `sdpa` goes through `attend`, and nothing goes to cuDNN.

    cuDNN builds a plan for each new shape, and hardly two passes have the same. Both settings are the process's, so
    they also hold in the thread where gradient checkpointing runs a layer again.
    """
    stock = AttentionInterface()["sdpa"]
    with_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    AttentionInterface.register("sdpa", partial(_redirected, stock))
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(with_cudnn)
        AttentionInterface.register("sdpa", stock)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` over batch, heads, tokens and width, in memory that follows the tokens."""
    if query.is_cpu and products.are_slow() and _as_autocast_would(value).dtype == torch.bfloat16:
        return _in_fp32(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if _is_steered(query):
        query, key, value = map(_as_autocast_would, (query, key, value))
        attn_mask = None if attn_mask is None else _as_autocast_would(attn_mask)
        is_fused = partial(_is_fused, mask=attn_mask, dropout=dropout_p, causal=is_causal)
        if not is_fused(query, key, value):
            # Of CUDA's kernels only flash attention takes grouped heads: from Ampere on, in 16 bits, with no mask.
            key, value = ungrouped(key, query), ungrouped(value, query)
            enable_gqa = False
            if not is_fused(query, key, value):
                return _in_blocks(query, key, value, attn_mask, dropout_p, is_causal, scale)
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _in_fp32(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any, **options: Any) -> Tensor:
    """On AMD's processors the kernel is far slower in bf16."""
    query, key, value = (activations.cheap(Tensor.float, tensor) for tensor in (query, key, value))
    mask = activations.cheap(Tensor.float, mask) if mask is not None and mask.is_floating_point() else mask
    with torch.autocast("cpu", enabled=False):
        output = functional.scaled_dot_product_attention(query, key, value, mask, *others, **options)
    return activations.cheap(Tensor.bfloat16, output)


def ungrouped(states: Tensor, query: Tensor) -> Tensor:
    """Keys or values with a head for each of the query's."""
    groups = query.shape[1] // states.shape[1]
    return states.repeat_interleave(groups, dim=1) if groups > 1 else states


def can_recompute(query: Tensor, dropout: float) -> bool:
    """torch's checkpoint doesn't turn back the generator of MPS, so a second run would drop other scores."""
    return not (dropout and query.is_mps)


def _is_steered(query: Tensor) -> bool:
    """A CPU's kernel takes grouped heads and masks, and a single query has few scores."""
    return not query.is_cpu and query.shape[2] > 1


def _as_autocast_would(tensor: Tensor) -> Tensor:
    """Kernels are chosen after that cast."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.is_floating_point()
    return tensor.to(torch.get_autocast_dtype(kind)) if is_cast else tensor


def _is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool) -> bool:
    """Only a private function gives the dispatcher's answer for every device. MPS has no fused backward pass."""
    if query.is_mps:
        return False
    grouped = query.shape[1] != key.shape[1]
    try:
        choice = torch._fused_sdp_choice(query, key, value, mask, dropout, causal, enable_gqa=grouped)
    except NotImplementedError:  # Another maker's device, with attention of its own.
        return True
    return choice != SDPBackend.MATH.value


def _in_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float | None
) -> Tensor:
    """A few queries at a time, whose scores are made again in the backward pass."""

    def block(start: int, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        end = start + queries.shape[2]
        if causal:
            keys, values = keys[:, :, :end], values[:, :, :end]
            mask = queries.new_ones((queries.shape[2], keys.shape[2]), dtype=torch.bool).tril(start)
        elif mask is not None and mask.shape[-2] > 1:
            mask = mask[..., start:end, :]
        return functional.scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=scale)

    run: Callable[..., Tensor] = block
    if torch.is_grad_enabled() and can_recompute(query, dropout):
        run = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=bool(dropout))
    rows = max(1, BLOCK_SCORES // (query.shape[0] * query.shape[1] * key.shape[2]))
    outputs = [run(number * rows, queries, key, value, mask) for number, queries in enumerate(query.split(rows, 2))]
    return torch.cat(outputs, 2)


def _redirected(stock: Callable[..., Any], module: nn.Module, query: Tensor, *others: Any, **options: Any) -> Any:
    """transformers asks for grouped heads on any GPU. Only its last call is replaced, so none of its code is copied."""
    if not _is_steered(query):
        return stock(module, query, *others, **options)
    with _Redirection():
        return stock(module, query, *others, **options)


class _Redirection(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        chosen = attend if function is functional.scaled_dot_product_attention else function
        return chosen(*arguments, **options or {})
