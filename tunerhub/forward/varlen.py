"""All of a packed row's attention in one kernel launch, where PyTorch has flash attention for variable lengths."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn

from tunerhub import console
from tunerhub.forward import activations
from tunerhub.libraries import pytorch
from tunerhub.models.placement import is_out_of_memory, sent

# The check's segments: one alone, one behind a prefix, and one that spans several of the kernel's blocks.
_QUERIES, _KEYS = [5, 3, 140], [5, 9, 400]
# So narrow that one key more or less shows.
_WINDOW = 4

_verdicts: dict[tuple[object, ...], bool] = {}


def is_offered(query: Tensor, value: Tensor) -> bool:
    """Tensors are batch by tokens by heads by width. PyTorch knows which cards and precisions it has kernels for."""
    if not (query.is_cuda and query.shape[-1] == value.shape[-1] and query.shape[-1] % 8 == 0):
        return False
    states = value.transpose(1, 2)
    return can_use_flash_attention(SDPAParams(states, states, states, None, 0.0, True, False))


def offsets(lengths: list[int], device: torch.device) -> Tensor:
    return sent(np.array([0, *accumulate(lengths)], np.int32), device)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Tensors are tokens by heads by width. The causal mask of a segment ends at its last query and last key.

    A sliding `window` counts the query's own token, as in transformers. The kernel counts only those before it.
    """
    q, k = q.to(v.dtype), k.to(v.dtype)
    behind = -1 if window is None else window - 1
    output = varlen_attn(q, k, v, *starts, *longest, scale=scale, window_size=(behind, 0), **pytorch.GROUPED_HEADS)
    assert isinstance(output, Tensor)
    return output


def is_sound(query: Tensor, key: Tensor, value: Tensor, slides: bool = False) -> bool:
    """Once for each kind of layer, the kernel's output and gradients are compared with the textbook's."""
    kind = (query.shape[-2], key.shape[-2], query.shape[-1], value.dtype, query.device, _WINDOW if slides else None)
    if kind not in _verdicts:
        try:
            _verdicts[kind] = _agrees(*kind)
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            _verdicts[kind] = False
        if not _verdicts[kind]:
            how = " with a window" if slides else ""
            console.note(f"flash attention for variable lengths{how} failed its check, so each example gets a call.")
    return _verdicts[kind]


def _agrees(heads: int, groups: int, width: int, dtype: torch.dtype, device: torch.device, window: int | None) -> bool:
    random = torch.Generator().manual_seed(0)
    scale = 1.5 * width**-0.5  # Not the scale that the kernel would assume.
    sizes = ((sum(_QUERIES), heads), (sum(_KEYS), groups), (sum(_KEYS), groups))
    with activations.kept_as_usual(), torch.autocast(device.type, enabled=False):
        q, k, v = (torch.randn(*size, width, generator=random).to(device, dtype).requires_grad_() for size in sizes)
        starts = offsets(_QUERIES, device), offsets(_KEYS, device)
        longest = max(_QUERIES), max(_KEYS)
        outputs = attend(q, k, v, starts, longest, scale, window), _textbook(q, k, v, scale, window)
        actual, expected = ([out, *torch.autograd.grad(out.float().square().sum(), (q, k, v))] for out in outputs)
    # Segment by segment, or the long one would drown a fault in the others.
    return all(
        (first - second).norm() < 0.05 * second.norm()
        for ours, theirs, lengths in zip(actual, expected, (_QUERIES, _QUERIES, _KEYS, _KEYS), strict=True)
        for first, second in zip(ours.float().split(lengths), theirs.float().split(lengths), strict=True)
    )


def _textbook(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    key, value = (states.float().repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    outputs = []
    for q, k, v in zip(query.float().split(_QUERIES), key.split(_KEYS), value.split(_KEYS), strict=True):
        positions = torch.arange(len(k), device=q.device)
        behind = positions[-len(q) :, None] - positions
        hidden = (behind < 0) | (behind >= (window or len(k)))
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(hidden, -torch.inf) * scale
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)
