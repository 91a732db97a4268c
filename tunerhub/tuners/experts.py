"""Adapters on fused experts. They are peft's, with a forward pass that makes nothing of the experts' size."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunerhub import console
from tunerhub.distributed.sharded import whole_shape
from tunerhub.errors import UserError
from tunerhub.models import parts, quantised
from tunerhub.tuners import targets
from tunerhub.tuners.factored import Factored, admit_to_linear

_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_IN_TORCH = (None, "auto", "eager", "grouped_mm", "batched_mm")


def target_parameters(model: PreTrainedModel, whole: Sequence[str] = ()) -> list[str]:
    """peft's names for the stacks of experts, less those in modules that train `whole`."""
    if any(map(_are_quantised, model.modules())):
        raise quantised_error()
    stacks = parts.fused_experts(model)
    if not stacks:
        raise UserError(
            f"tuner.experts is true, but this {model.config.model_type} model has no fused experts that peft can "
            "adapt. Leave it unset; experts that are linear layers are among tuner.target_modules."
        )
    chosen = targets.outside(list(stacks), whole)
    if not chosen:
        raise UserError("tuner.experts is true, but tuner.modules_to_save holds every expert, so none gets an adapter.")
    everything = [name for name, _ in model.named_parameters()]
    names = []
    for short in dict.fromkeys(".".join(name.split(".")[-2:]) for name in chosen):
        full = targets.matching(chosen, short)
        names += [short] if full == targets.matching(everything, short) else full
    return names


def _are_quantised(module: nn.Module) -> bool:
    """A quantiser puts a class of its own in the place of the model's."""
    return "Experts" in type(module).__name__ and type(module).__module__.startswith("transformers.integrations.")


def quantised_error() -> UserError:
    return UserError(
        "tuner.experts is true, but the model's experts are stored quantised, and peft can't put an adapter on those. "
        "Use a 16-bit copy of the model."
    )


def note_left_out(model: PreTrainedModel, whole: Sequence[str]) -> None:
    stacks = parts.fused_experts(model)
    left_out = sum(whole_shape(stacks[name]).numel() for name in targets.outside(list(stacks), whole))
    if left_out:
        share = left_out / _weight_count(model)
        console.note(f"{share:.0%} of the weights are fused experts, which get no adapter unless tuner.experts=true.")


def _weight_count(model: nn.Module) -> int:
    packed = [module for module in model.modules() if quantised.bits_of(module)]
    others = set(model.parameters()) - {weight for module in packed for weight in module.parameters()}
    return sum(map(quantised.weights_in, packed)) + sum(whole_shape(weight).numel() for weight in others)


def keep_factors_apart(tuned: Any) -> None:
    """Wherever the experts' code is transformers' own. Other code might not take a `Factored` for a tensor."""
    for layer in tuned.modules():
        if type(layer) is lora.ParamWrapper and _multiplies_in_torch(layer.get_base_layer()):
            weight = layer.get_param()
            if len(whole_shape(weight)) == 3 and weight.dtype in _PLAIN_DTYPES:
                layer.__class__ = ParamWrapper


def _multiplies_in_torch(experts: Any) -> bool:
    """transformers has no public way to ask which of its implementations a module runs."""
    implementation = getattr(getattr(experts, "config", None), "_experts_implementation", None)
    return type(experts).__module__.startswith("transformers.models.") and implementation in _IN_TORCH


class ParamWrapper(lora.ParamWrapper):  # type: ignore[misc]
    """peft knows its layers of this kind by their class's name.

    Its own forward pass adds the update to a copy of all the experts, keeps that for the backward pass, and takes its
    whole gradient. In 16 bits the sum also rounds a small update away. And it puts the copy into the experts' module
    meanwhile, so two threads can't run it.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layers = _nested(self)
        if "adapter_names" in kwargs or not all(map(_has_one_adapter_on, layers)):
            return super().forward(x, *args, **kwargs)
        admit_to_linear()
        stand_ins = {
            layer.parameter_name: Factored(layer.get_param(), *layer.get_delta_factors(*layer.active_adapters))
            for layer in layers
        }
        experts = self.get_base_layer()
        if "forward" not in vars(experts):  # A device map's is bound to the module itself, and rules out threads.
            experts = copy.copy(experts)
        vars(experts).update(stand_ins)  # A module looks for its parameters only after its attributes.
        try:
            return experts(x, *args, **kwargs)
        finally:
            for name in stand_ins:
                del vars(experts)[name]


def _nested(layer: Any) -> list[Any]:
    """peft wraps a module once for each of its weights that has an adapter."""
    return [layer, *_nested(layer.base_layer)] if isinstance(layer, lora.ParamWrapper) else []


def _has_one_adapter_on(layer: Any) -> bool:
    names = layer.active_adapters
    is_on = len(names) == 1 and names[0] in layer.lora_A and not (layer.disable_adapters or layer.merged)
    return is_on and isinstance(layer, ParamWrapper) and not layer.get_param().is_meta
