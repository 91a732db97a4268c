"""peft converts an adapter's keys as it loads, by transformers' rules for old checkpoints.

For some models those rules also match today's names, and so move a tensor to no layer.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from peft.utils import transformers_weight_conversion as conversion
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

_convert = conversion.convert_peft_adapter_state_dict_for_transformers
PREFIX = "base_model.model."


def converted(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What peft makes of these before it loads them into the model."""
    return dict(_convert(model, model.peft_config["default"], tensors))


def converting_nothing() -> AbstractContextManager[object]:
    """A block within which peft loads keys as they are."""
    return mock.patch.object(conversion, _convert.__name__, lambda adapter_state_dict, **_: adapter_state_dict)


def misplaced(model: Any, tensors: dict[str, Tensor]) -> dict[str, str | None]:
    """The keys that peft would move, each with an older name that it moves to the right layer, if there is one."""
    return {
        key: next((old for old in _older_names(model, key) if key in converted(model, {old: tensors[key]})), None)
        for key in sorted(tensors.keys() - converted(model, tensors).keys())
    }


def _older_names(model: Any, key: str) -> Iterator[str]:
    for rule in get_model_conversion_mapping(model.get_base_model()):
        if isinstance(rule, WeightRenaming):
            old, pattern = rule.reverse_transform().rename_source_key(key.removeprefix(PREFIX))
            if pattern:
                yield PREFIX + old
