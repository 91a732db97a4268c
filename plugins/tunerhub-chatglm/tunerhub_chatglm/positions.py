"""Where ChatGLM-6B's tokens are, and which of them see each other.

All that comes before the first <sop> is the prompt, which every token sees. The answer fills the blank that [gMASK]
marks: its first position is the blank's throughout, and its second counts from 1. The prompt's second position is 0.
"""

from typing import Any

import torch
from torch import Tensor


def locate(ids: Tensor, attention_mask: Tensor | None, config: Any) -> Tensor:
    """Both positions, as [batch, 2, tokens]. A row with no <sop> is all prompt."""
    real = torch.ones_like(ids, dtype=torch.bool) if attention_mask is None else attention_mask.to(ids.device).bool()
    index = (real.cumsum(1) - 1).clamp_min(0)
    in_answer = ((ids == config.bos_token_id) & real).cumsum(1) > 0
    in_prompt = real & ~in_answer
    gmasks = (ids == config.gmask_token_id) & in_prompt
    masks = (ids == config.mask_token_id) & in_prompt
    blanks = torch.where(gmasks.any(1, keepdim=True), gmasks, masks)
    blank = index.gather(1, blanks.int().argmax(1, keepdim=True))
    return torch.stack([torch.where(in_answer, blank, index), in_answer.cumsum(1)], dim=1)


def visible(positions: Tensor, attention_mask: Tensor | None, past: int) -> Tensor:
    """True where a new token may see a token, as [batch, 1, new, past + new]."""
    columns = torch.arange(past + positions.shape[-1], device=positions.device)
    rows = columns[past:, None]
    allowed = (columns <= rows) | torch.nn.functional.pad(positions[:, 1] == 0, (past, 0))[:, None]
    if attention_mask is not None:
        allowed &= attention_mask.to(positions.device).bool()[:, None]
    return allowed[:, None]


def rotary_angles(positions: Tensor, head_size: int) -> Tensor:
    """The turn of each pair of components, as [batch, 1, tokens, 2, head_size / 4]."""
    width = head_size // 2
    # The model learnt with frequencies that were rounded to fp16.
    frequencies = (1 / 10000 ** (torch.arange(0, width, 2, dtype=torch.float32) / width)).half().float()
    return positions.transpose(1, 2)[:, None, :, :, None] * frequencies.to(positions.device)


def rotate(states: Tensor, angles: Tensor) -> Tensor:
    """Each half of a head turns by one position, and within a half, component j pairs with j + width / 2."""
    first, second = states.unflatten(-1, (2, 2, -1)).unbind(-2)
    cos, sin = angles.cos().to(states), angles.sin().to(states)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=-2).flatten(-3)
