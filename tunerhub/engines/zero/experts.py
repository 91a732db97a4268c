"""Mixtures of experts, in which each rank's tokens take their own way while ZeRO needs all ranks to take the same."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from tunerhub.engines.zero.library import deepspeed
from tunerhub.models import parts


def keep_in_step(model: nn.Module, stage: int) -> None:
    for block in _blocks(model):
        trained: list[Tensor] = [weight for weight in block.parameters() if weight.requires_grad]
        if stage == 3:
            deepspeed.utils.set_z3_leaf_module(block, True)  # Its weights are gathered and reduced together.
        if trained:
            block.register_forward_pre_hook(partial(_on_entry, [] if stage == 3 else trained))
    if stage == 3:
        _release_between_passes(parts.without_adapter(model))


def forget_probes(zero: Any) -> None:
    """Before a backward pass at stage 3. The buckets are not public.

    Any gradient that goes through a leaf, such as the probe's, leaves zeros for its weights waiting in a bucket.
    DeepSpeed would then reduce such a weight twice, and in 0.19 the zero would take its gradient's place.
    """
    for bucket in zero.ipg_buckets.values():
        for weight in bucket.params:
            weight.grad = None
        bucket.clear_params()


def _blocks(model: nn.Module) -> list[nn.Module]:
    """JetMoE's attention is none: it gets its input by name, which a leaf can't, and every rank calls all its stacks.

    An adapter on a stack outside a block is one itself, since its weights are read and never called.
    """
    blocks = [block for block in parts.expert_blocks(model) if not hasattr(block.experts, "router")]
    inside = {module for block in blocks for module in block.modules()}
    return blocks + [module for module in model.modules() if isinstance(module, ParamWrapper) and module not in inside]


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


def _release_between_passes(model: Any) -> None:
    """The backward pass needs views of the experts, which would keep every layer's whole until then.

    So only where each view lies is kept, and it is made again of the weight that is gathered for that pass.
    """
    held = ExitStack()

    def enter(experts: nn.Module, inputs: object) -> None:
        if not any(layer.gradient_checkpointing for layer in layers):  # Its own hooks keep nothing at all.
            held.enter_context(torch.autograd.graph.saved_tensors_hooks(_place_of, _at_place))

    layers = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
    for name in {name.rpartition(".")[0] for name in parts.fused_experts(model)}:
        model.get_submodule(name).register_forward_pre_hook(enter)
        model.get_submodule(name).register_forward_hook(lambda *_: held.close(), always_call=True)


def _place_of(tensor: Tensor) -> Any:
    weight = tensor._base
    if isinstance(weight, nn.Parameter):
        return weight, tensor.shape, tensor.stride(), tensor.storage_offset() - weight.storage_offset()
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach()


def _at_place(place: Any) -> Tensor:
    if isinstance(place, Tensor):
        return place
    weight, shape, stride, offset = place
    return weight.detach().as_strided(shape, stride, weight.storage_offset() + offset)
