"""The tensors in a checkpoint that transformers never loads, such as the layers for predicting several tokens."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tunerhub.models import streaming
from tunerhub.textfile import read_json_object

_DERIVED = re.compile(r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask)$")
"""Buffers that old releases stored, and that follow from the config, which training may have changed."""


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers would read, or none unless all are there."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            files = [folder / file for file in sorted(set(read_json_object(index)["weight_map"].values()))]
            return files if all(file.is_file() for file in files) else []
    return []


def tensors(folder: Path, model: Any) -> dict[str, Tensor]:
    """As they are stored in a model's folder. `model` has that model's class."""
    config = read_json_object(folder / "config.json")
    stored: dict[str, Tensor] = {}
    for file in weight_files(folder):
        stored.update(streaming.deferred_tensors(file))
    # By the stored config, so that layers which an override has cut off don't come back.
    with torch.device("meta"):
        empty = type(model)(type(model.config).from_pretrained(folder))
    names = [name for name in _not_loaded(empty, list(stored)) if not _DERIVED.search(name)]
    if config.get("quantization_config"):
        # The plain model has no place for scales either, so go by what its class is known to pass over.
        patterns = empty._keys_to_ignore_on_load_unexpected or ()
        names = [name for name in names if any(re.search(pattern, name) for pattern in patterns)]
    return {name: stored[name] for name in names}


def _not_loaded(model: Any, names: list[str]) -> list[str]:
    """By transformers' own renaming. Its report of a load leaves out just the names that are wanted here."""
    state = model.state_dict()
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    others = [name for name in names if name not in state]
    prefix = model.base_model_prefix
    return [name for name in others if rename_source_key(name, renamings, converters, prefix, state)[0] not in state]
