"""What differs between peft's releases, and what it has no public way to ask for."""

import re
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

from peft import LoraConfig
from peft.tuners.lora import model as lora_model
from peft.utils import transformers_weight_conversion as conversion
from torch import nn

_MISREAD_WEIGHT = re.compile(r".+\.\d+\..+\.(gate|up|down)_proj\.weight")


def misread_layers(model: nn.Module, config: LoraConfig) -> set[str]:
    """The linear layers that the config names in full, and that this peft would swap for fused experts.

    To peft 0.21, any name that ends in `down_proj` means the experts of transformers 4, even a dense layer's.
    """
    layers = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    named = layers.intersection(config.target_modules or ())
    if not named:
        return set()
    converted = LoraConfig(target_modules=sorted(named))
    try:
        conversion.convert_peft_config_for_transformers(converted, model=model, conversions=None)
    except ValueError:  # It takes them for half of a fused pair.
        return named
    return named - set(converted.target_modules)


def keeping_layers(names: set[str]) -> AbstractContextManager[object]:
    """A block within which peft converts only the other targets."""
    convert = conversion.convert_peft_config_for_transformers

    def convert_others(config: LoraConfig, **given: Any) -> None:
        config.target_modules = set(config.target_modules) - names
        convert(config, **given)
        config.target_modules |= names

    return mock.patch.object(conversion, convert.__name__, convert_others) if names else nullcontext()


def can_name_weights(model: nn.Module, config: LoraConfig, names: set[str]) -> bool:
    """Whether peft would make the same adapters of `target_parameters` that name these layers' weights."""
    is_plain = config.target_parameters and not (config.rank_pattern or config.alpha_pattern)
    are_known = all(_MISREAD_WEIGHT.fullmatch(f"{name}.weight") for name in names)
    are_unquantised = all(type(model.get_submodule(name)) is nn.Linear for name in names)
    return bool(is_plain) and are_known and are_unquantised


def name_weights(config: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """A config to save, in which no release misreads these layers. Their tensors have the same keys either way."""
    if not names:
        return config
    weights = {*config["target_parameters"], *(f"{name}.weight" for name in names)}
    return config | {"target_modules": set(config["target_modules"]) - names, "target_parameters": weights}


def name_layers(config: LoraConfig) -> LoraConfig:
    """Undo that, since an adapter on a layer is the cheaper."""
    weights = set(filter(_MISREAD_WEIGHT.fullmatch, config.target_parameters or ()))
    if weights and not (isinstance(config.target_modules, str) or config.rank_pattern or config.alpha_pattern):
        config.target_modules = {*(config.target_modules or ()), *(name.removesuffix(".weight") for name in weights)}
        config.target_parameters = sorted(set(config.target_parameters) - weights)
    return config


def keep_bitsandbytes_optional() -> None:
    """Stop peft from importing bitsandbytes for each LoRA layer just because it is installed.

    That takes seconds, and fails where the build doesn't suit the machine. peft only asks in order to recognise
    quantised layers, and there is none unless the library has been imported.
    """
    lora_model.is_bnb_available = lora_model.is_bnb_4bit_available = _has_bitsandbytes


def _has_bitsandbytes() -> bool:
    return sys.modules.get("bitsandbytes") is not None
