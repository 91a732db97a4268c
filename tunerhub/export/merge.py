"""Folding an adapter into its base. Each weight that comes of it is deferred, and worked out whenever it is read."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunerhub.errors import UserError, cause
from tunerhub.export.weight_files import as_bytes
from tunerhub.models import deferred
from tunerhub.runs.shards import is_finite


def mergeable(tuned: Any, adapt: Callable[[Any], Any], dtype: torch.dtype) -> Any:
    """The peft model on a base that is not quantised. `adapt` puts the adapter on a base again."""
    if not getattr(tuned, "is_quantized", False):
        return tuned
    # Rounding the update back to 4 or 8 bits would erase it, so merge into dequantised weights.
    wider = tuned.dtype if tuned.dtype.itemsize > dtype.itemsize else dtype
    return adapt(_dequantised(tuned.unload(), wider)).eval()


def merged(tuned: Any) -> Any:
    """The plain model that a peft model comes to, which is used up. Its merged weights are not yet rounded."""
    base = tuned.get_base_model()
    is_tied = getattr(base.config, "tie_word_embeddings", False)
    groups = _untie(base)
    for name, layer in list(_adapted(base)):
        base.set_submodule(name, _merged_layer(layer))
    model = _by_peft(tuned.merge_and_unload)  # What is left to it are trained rows, and modules that trained whole.
    for names in groups:
        first, *others = map(model.get_submodule, names)
        # Compared by digest, since two embeddings in fp32 can be larger than the whole of a small model.
        if len({hashlib.sha256(as_bytes(layer.weight)).digest() for layer in (first, *others)}) == 1:
            for other in others:
                other.weight = first.weight
        else:
            is_tied = False
    for config in (model.config, model.config.get_text_config(decoder=True)):
        if hasattr(config, "tie_word_embeddings"):
            config.tie_word_embeddings = is_tied
    return model


def cast(model: Any, dtype: torch.dtype) -> None:
    """What transformers would load in fp32 anyway, such as a router's bias, stays so."""
    wide = [*(model._keep_in_fp32_modules_strict or ())]
    wide += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    for name, weight in model.named_parameters():
        if not weight.is_floating_point() or any(f".{part}." in f".{name}." for part in wide):
            continue
        rounded = partial(_rounded, name, weight.detach(), dtype)
        if not isinstance(weight, deferred.Deferred):
            weight.data = rounded()
        elif dtype == torch.float32:
            weight.data = weight.detach().float()
        else:
            weight.data = deferred.computed(weight.shape, dtype, weight.device, rounded)


def _rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = deferred.read(weight).to(dtype)
    if not is_finite(rounded):
        raise UserError(
            f"{name} has values that {dtype} can't hold. Choose --dtype bf16 or fp32, or for GGUF --quantize bf16."
        )
    return rounded


def _adapted(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Only the outermost, where adapters on several of one module's weights are nested."""
    for name, child in module.named_children():
        if isinstance(child, LoraLayer):
            yield prefix + name, child
        else:
            yield from _adapted(child, f"{prefix}{name}.")


def _merged_layer(adapted: Any) -> nn.Module:
    layer = _deferred_copy(adapted.get_base_layer())
    changes_bias = any(adapted.lora_bias.values())
    for name, weight in list(layer.named_parameters(recurse=False)):
        if (weight.ndim > 1 or changes_bias) and _changing(adapted, name):
            make = partial(_merged_weight, adapted, name)
            setattr(layer, name, nn.Parameter(deferred.computed(weight.shape, torch.float32, weight.device, make)))
    return layer


def _merged_weight(adapted: Any, name: str) -> Tensor:
    """peft merges a copy of the layer, in fp32."""
    copied = _deferred_copy(adapted).float()
    for layer in _changing(copied, name):
        _by_peft(layer.merge)
    weight = deferred.read(getattr(copied.get_base_layer(), name))
    if not is_finite(weight):
        raise UserError("peft can't merge this adapter (the merged weights are not finite).")
    return weight


def _changing(adapted: nn.Module, name: str) -> list[Any]:
    """The adapters that change a layer's weight of this name. Fused experts have one for each of their stacks."""
    layers = (layer for layer in adapted.modules() if isinstance(layer, LoraLayer))
    return [layer for layer in layers if getattr(layer, "parameter_name", name) == name]


def _deferred_copy(layer: Any) -> Any:
    """A copy whose weights take no memory until they are used."""
    weights = {}
    for weight in layer.parameters():
        if isinstance(weight, deferred.Deferred):
            values = weight.detach().clone()
        else:
            values = deferred.computed(weight.shape, weight.dtype, weight.device, weight.detach)
        weights[id(weight)] = nn.Parameter(values)
    return copy.deepcopy(layer, weights)


def _by_peft(merge: Callable[[], Any]) -> Any:
    try:
        return merge()
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"peft can't merge this adapter ({cause(error)}).") from error


def _dequantised(model: Any, dtype: torch.dtype) -> Any:
    for name, module in list(model.named_modules()):
        if hasattr(module, "source_cls"):  # transformers marks the layers of bitsandbytes so.
            model.set_submodule(name, _dequantised_layer(module, dtype))
    rules = getattr(model, "_weight_conversions", None) or ()
    try:
        model = _without_quantiser(model, dtype)
    except NotImplementedError as error:
        raise UserError("the base model is stored quantised in a way that transformers can't undo.") from error
    # transformers forgets the private list by which it saves weights under their old names.
    renamings = [rule for rule in rules if not getattr(rule, "quantization_operation", None)]
    model._weight_conversions = [rule for rule in renamings if rule.was_used()]
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    return model


def _without_quantiser(model: Any, dtype: torch.dtype) -> Any:
    if model.hf_quantizer.quantization_config.quant_method != "bitsandbytes":
        return model.dequantize(dtype=dtype)
    model.hf_quantizer.remove_quantization_config(model)
    return model


def _dequantised_layer(quantised: Any, dtype: torch.dtype) -> nn.Module:
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    def make() -> Tensor:
        return dequantize_bnb_weight(quantised.weight, getattr(quantised, "state", None)).to(dtype)

    inputs, outputs = quantised.in_features, quantised.out_features
    is_transposed = quantised.source_cls is Conv1D
    weight = deferred.computed((outputs, inputs), dtype, quantised.weight.device, make)
    with torch.device("meta"):
        layer: Any = Conv1D(outputs, inputs) if is_transposed else nn.Linear(inputs, outputs)
    layer.weight = nn.Parameter(weight.T.contiguous() if is_transposed else weight)
    layer.bias = quantised.bias
    hook = getattr(quantised, "_hf_hook", None)
    if hook:  # Under a device map, it brings the input to the layer's device.
        add_hook_to_module(layer, AlignDevicesHook(hook.execution_device))
    return layer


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
