"""Finding a model's mixers: the modules that mix tokens other than through transformers' attention interface.

Linear attention, state spaces and convolutions are such. They are known by their shape alone, so a model with no
weights will do. If one is missed, the probe finds that tokens reach another example.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import GradientCheckpointingLayer

from tunerhub.distributed.sharded import whole_shape
from tunerhub.forward.attention import Unsupported
from tunerhub.models import parts

# transformers' names for kinds of layer. Any other kind may choose its keys in a way that only long rows show.
_ATTENDING = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_MIXING = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"}
_POINTWISE = {"mlp", "moe"}
_CACHES = {"cache", "cache_params", "past_key_values"}
# Linear attention works on chunks of this many tokens, in transformers' own code and in the fused kernels.
_USUAL_CHUNK = 64


class Mixing(NamedTuple):
    chunk: int
    """A mixer's work and memory go by whole chunks of this many tokens."""
    attends: bool
    """Whether the model has attention too."""


def unknown_layers(config: Any) -> set[str]:
    return _layer_types(config) - _ATTENDING - _MIXING - _POINTWISE


def mixing_of(model: Any) -> Mixing | None:
    """None for a model that has only attention."""
    found, types = find(model), _layer_types(model.config.get_text_config())
    if not found:
        if types & _MIXING:
            raise Unsupported(f"its {min(types & _MIXING)} layers have no module of their own for mixing tokens")
        return None
    usual = _USUAL_CHUNK if "linear_attention" in types else 1
    chunk = max(getattr(mixer, "chunk_size", usual) for mixer in found)
    return Mixing(chunk, attends=bool(types & _ATTENDING) or any(map(attends, _layers(model))))


def find(model: Any) -> list[nn.Module]:
    """In a layer, the outermost modules without attention that have a convolution, or in a hybrid take a cache."""
    is_hybrid = bool(_layer_types(model.config.get_text_config()) & _MIXING)

    def inside(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_layer = isinstance(child, GradientCheckpointingLayer | nn.ModuleList | nn.ModuleDict)
            is_mixer = _convolves(child) or (is_hybrid and not _CACHES.isdisjoint(parameter_names(child)))
            if is_mixer and not is_layer and not attends(child):
                yield child
            elif is_mixer or is_layer:
                yield from inside(child)

    return list(dict.fromkeys(mixer for layer in _layers(model) for mixer in inside(layer)))


def layer_shares(model: Any, found: Sequence[nn.Module]) -> tuple[float, float]:
    """Of a hybrid's layers, the share that have attention, and the share that have an MLP or experts."""
    layers = _layers(model)
    modules = [module for layer in layers for module in layer.modules()]
    mixing = [*found, *(module for module in modules if _uses_attention_interface(module))]
    theirs = {weight for module in mixing for weight in module.parameters()}
    with_mlp = sum(any(len(whole_shape(one)) > 1 for one in set(layer.parameters()) - theirs) for layer in layers)
    return sum(map(attends, layers)) / len(layers), with_mlp / len(layers)


def attends(module: nn.Module) -> bool:
    return any(map(_uses_attention_interface, module.modules()))


def is_projection(module: nn.Module) -> bool:
    """Whether it is a linear layer, with any adapter."""
    return isinstance(module.get_base_layer() if isinstance(module, LoraLayer) else module, nn.Linear)


def projections(module: nn.Module) -> list[Any]:
    return [module] if is_projection(module) else [layer for child in module.children() for layer in projections(child)]


def parameter_names(module: nn.Module) -> list[str]:
    """Of its forward pass, in order."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def _layers(model: Any) -> list[nn.Module]:
    """The language model's. One that is inside another is a part of that."""
    stock = parts.without_adapter(model)
    text = parts.language_model(stock)
    every = [module for module in stock.modules() if isinstance(module, GradientCheckpointingLayer) and module in text]
    inner = {part for layer in every for child in layer.children() for part in child.modules()}
    return [layer for layer in every if layer not in inner]


def _convolves(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d) for part in module.modules())


def _uses_attention_interface(module: nn.Module) -> bool:
    """transformers too tells this from the code. A subclass may leave the work to its base."""
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in type(module).__mro__ if "forward" in vars(base))
    return any("ALL_ATTENTION_FUNCTIONS" in one.__code__.co_names for one in forwards if inspect.isfunction(one))
