"""Writing a whole model as transformers does, with one tensor in memory at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from tunerhub.models import deferred
from tunerhub.runs import shards
from tunerhub.tuners.base import Tuner, blank_generation_config

SHARD_BYTES = 5 * 10**9


class WholeModel(Tuner):
    """Saves a plain model, and further tensors beside its own."""

    def __init__(self, others: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.others = others

    def save(self, model: Any, folder: Path) -> None:
        state, metadata = _stored_state(model)
        _save_all_but_weights(model, folder)
        tensors = dict(self.others) | state
        split = split_state_dict_into_shards_factory(
            tensors,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=SHARD_BYTES,
        )
        for file, names in split.filename_to_tensors.items():
            _write(folder / file, {name: tensors[name] for name in names}, metadata | {"format": "pt"})
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", "utf-8")


def as_bytes(tensor: Tensor) -> memoryview:
    return deferred.read(tensor).detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


def _stored_state(model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The steps of `save_pretrained`, which itself needs a whole shard in memory: the publisher's names, ties once."""
    quantizer = getattr(model, "hf_quantizer", None)
    state, metadata = quantizer.get_state_dict_and_metadata(model) if quantizer else (None, {})
    state = state or model.state_dict()
    weights = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    # A tensor with no memory has no address, so ties are found as those of an offloaded model are.
    shapes = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if name in weights else tensor
        for name, tensor in state.items()
        if name not in (model._keys_to_ignore_on_save or ())
    }
    kept = {name: state[name] for name in remove_tied_weights_from_state_dict(shapes, model)}
    if getattr(model, "_weight_conversions", None):
        model._weight_conversions = [rule for rule in model._weight_conversions if _has_reverse(rule)]
    return revert_weight_conversion(model, kept), metadata


def _has_reverse(rule: Any) -> bool:
    """The one that reads the files of bitsandbytes has none, and needs none."""
    try:
        rule.reverse_transform()
    except NotImplementedError:
        return False
    return True


def _save_all_but_weights(model: Any, folder: Path) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    model.hf_quantizer = None  # It would put the weights back.
    try:
        with blank_generation_config(model):
            model.save_pretrained(folder, state_dict={})
    finally:
        model.hf_quantizer = quantizer


def _write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    header, starts = shards.header(tensors, metadata)
    with path.open("wb") as file:
        file.write(header)
        for name in starts:
            file.write(as_bytes(tensors[name]))
