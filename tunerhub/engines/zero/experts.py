"""Mixtures of experts, in which each rank's tokens take their own way while ZeRO needs all ranks to take the same."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunerhub.engines.zero.library import deepspeed
from tunerhub.models import parts


def keep_in_step(model: nn.Module, stage: int) -> None:
    for block in parts.expert_blocks(model):
        trained: list[Tensor] = [weight for weight in block.parameters() if weight.requires_grad]
        if stage == 3:
            deepspeed.utils.set_z3_leaf_module(block, True)  # Its weights are gathered and reduced together.
        if trained:
            block.register_forward_pre_hook(partial(_on_entry, [] if stage == 3 else trained))


def _on_entry(weights: list[Tensor], block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A leaf's gradients are reduced when its input's is ready, which is too soon if the input needs none."""
    hidden, *others = inputs
    if not hidden.requires_grad:
        hidden = hidden.detach().requires_grad_(torch.is_grad_enabled())
    return (_Touch.apply(hidden, *weights) if weights else hidden), *others


class _Touch(torch.autograd.Function):
    """Below stage 3, gradients are reduced as they arrive, so every expert must get one, in a fixed order.

    Being first in the block, this is the last in the backward pass to add to each of them.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        context.zeros = [weight.new_zeros(()).expand(weight.shape) for weight in weights]
        return hidden.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients[0], *context.zeros
