"""All of a packed row's attention in one kernel launch, where PyTorch has flash attention for variable lengths."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tunerhub import console

_verdicts: dict[tuple[object, ...], bool] = {}


def is_offered(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    fits = value.dtype in (torch.bfloat16, torch.float16) and width == value.shape[-1] <= 256 and width % 8 == 0
    return query.is_cuda and fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def offsets(lengths: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)


def attend(
    q: Tensor, k: Tensor, v: Tensor, starts: tuple[Tensor, Tensor], longest: tuple[int, int], scale: float | None
) -> Tensor:
    """Tensors are tokens by heads by width. The causal mask of a segment ends at its last query and last key."""
    q, k = q.to(v.dtype), k.to(v.dtype)
    grouped = q.shape[1] != k.shape[1]
    output = varlen_attn(q, k, v, *starts, *longest, scale=scale, window_size=(-1, 0), enable_gqa=grouped)
    assert isinstance(output, Tensor)
    return output


def is_sound(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Once for each shape of heads, the kernel's output and gradients are compared with the textbook's."""
    shapes = (query.shape[-2], key.shape[-2], query.shape[-1], value.dtype, query.device)
    if shapes not in _verdicts:
        try:
            _verdicts[shapes] = _agrees(*shapes)
        except (RuntimeError, ValueError, NotImplementedError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            _verdicts[shapes] = False
        if not _verdicts[shapes]:
            console.note("flash attention for variable lengths failed its check, so each example gets a call.")
    return _verdicts[shapes]


def _agrees(heads: int, groups: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    owns, totals, random = [5, 3], [5, 9], torch.Generator().manual_seed(0)
    # Whoever called may be saving tensors in a way of their own, or recomputing, and must see none of these.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        sizes = ((sum(owns), heads), (sum(totals), groups), (sum(totals), groups))
        inputs = [torch.randn(*size, width, generator=random).to(device, dtype).requires_grad_() for size in sizes]
        starts = offsets(owns, device), offsets(totals, device)
        outputs = [attend(inputs[0], inputs[1], inputs[2], starts, (5, 9), None), _textbook(inputs, owns, totals)]
        found, expected = ([one, *torch.autograd.grad(one.float().square().sum(), inputs)] for one in outputs)
    pairs = zip(found, expected, strict=True)
    return all((first.float() - second.float()).norm() < 0.05 * second.float().norm() for first, second in pairs)


def _textbook(inputs: list[Tensor], owns: list[int], totals: list[int]) -> Tensor:
    outputs = []
    for q, k, v in zip(
        *(one.float().split(sizes) for one, sizes in zip(inputs, (owns, totals, totals), strict=True)), strict=True
    ):
        k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (k, v))
        later = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
        scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(later, -torch.inf) * q.shape[-1] ** -0.5
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)
