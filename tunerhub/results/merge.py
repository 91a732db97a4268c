"""Folding an adapter into its base."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunerhub.errors import UserError, cause


def mergeable(tuned: Any, adapt: Callable[[Any], Any], dtype: torch.dtype) -> Any:
    """The peft model on a base that is not quantised. `adapt` puts the adapter on a base again."""
    if not getattr(tuned, "is_quantized", False):
        return tuned
    # Rounding the update back to 4 or 8 bits would erase it, so merge into dequantised weights.
    return adapt(_dequantised(tuned.unload(), max(dtype, tuned.dtype, key=lambda each: each.itemsize))).eval()


def merged(tuned: Any) -> Any:
    """The plain model that a peft model comes to, which is used up."""
    base = tuned.get_base_model()
    claimed = getattr(base.config, "tie_word_embeddings", False)
    groups = _untie(base)
    try:
        model = tuned.merge_and_unload(safe_merge=True)
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"peft can't merge this adapter ({cause(error)}).") from error
    for names in groups:
        first, *others = map(model.get_submodule, names)
        if all(torch.equal(first.weight, other.weight) for other in others):
            for other in others:
                other.weight = first.weight
        else:
            claimed = False
    for config in (model.config, model.config.get_text_config(decoder=True)):
        if hasattr(config, "tie_word_embeddings"):
            config.tie_word_embeddings = claimed
    return model


@torch.no_grad()
def cast(model: Any, dtype: torch.dtype) -> None:
    """What transformers would load in fp32 anyway, such as a router's bias, stays so."""
    wide = [*(model._keep_in_fp32_modules_strict or ())]
    wide += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not any(f".{part}." in f".{name}." for part in wide):
            weight.data = weight.data.to(dtype)
            if not weight.isfinite().all():
                raise UserError(f"{name} has values that {dtype} can't hold. Choose --dtype bf16 or fp32.")


def _dequantised(model: Any, dtype: torch.dtype) -> Any:
    turned = [name for name, module in model.named_modules() if getattr(module, "source_cls", None) is Conv1D]
    renamings = getattr(model, "_weight_conversions", None) or ()
    try:
        model = model.dequantize(dtype=dtype)
    except NotImplementedError as error:
        raise UserError("the base model is stored quantised in a way that transformers can't undo.") from error
    # transformers forgets the private list by which it saves weights under their old names, and GPT-2's own layout.
    model._weight_conversions = [one for one in renamings if not getattr(one, "quantization_operation", None)]
    model._weight_conversions = [one for one in model._weight_conversions if one.was_used()]
    for name in turned:
        linear = model.get_submodule(name)
        layer = Conv1D(linear.out_features, linear.in_features)
        layer.weight, layer.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
        model.set_submodule(name, layer)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    return model


def _untie(model: Any) -> list[list[str]]:
    """Give each layer that shares a matrix its own, so that an adapter on one changes no other. Returns their names."""
    holders: dict[torch.Tensor, dict[str, nn.Module]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Embedding | nn.Linear) and ".lora_" not in name:
            holders[module.weight][name] = module
    groups = []
    for weight, layers in holders.items():
        if len(set(layers.values())) > 1:
            for layer in dict.fromkeys(layers.values()):
                layer.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
            groups.append(list(dict.fromkeys(map(_unwrapped, layers))))
    return groups


def _unwrapped(name: str) -> str:
    for inner in (".token_adapter", ".original_module", ".modules_to_save", ".base_layer"):
        name = name.partition(inner)[0]
    return name
