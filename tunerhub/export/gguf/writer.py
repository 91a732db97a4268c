"""Writing a GGUF file, with one tensor in memory at a time."""

import math
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from torch import Tensor

from tunerhub.errors import RunError, UserError
from tunerhub.export.gguf.architectures import Network
from tunerhub.models import deferred

_VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}
_BLOCK_VALUES = 1 << 22


class _Entry(NamedTuple):
    name: str
    weight: Tensor
    change: Callable[[Tensor], Tensor] = lambda values: values
    """From transformers' values to llama.cpp's."""


def write(path: Path, model: Any, network: Network, tokens: int, metadata: Mapping[str, Any], kind: str) -> None:
    """`tokens` is how many rows of the embeddings stand for a token. The others are left out, so none is ever given."""
    writer = gguf.GGUFWriter(path, network.architecture.name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in {**network.metadata(), **metadata}.items():
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    entries = [(entry, _stored_type(entry.weight, kind)) for entry in _entries(model, network, tokens)]
    for entry, stored in entries:
        shape = gguf.quant_shape_to_byte_shape(entry.weight.shape, stored)
        writer.add_tensor_info(entry.name, shape, np.dtype(np.uint8), math.prod(shape), stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry, stored in entries:
            writer.write_tensor_data(_encoded(entry, stored))
    finally:
        writer.close()


def llama_quantize(kind: str) -> str:
    program = shutil.which("llama-quantize")
    if not program:
        raise UserError(
            f"--quantize {kind} needs llama.cpp's llama-quantize, which is not on the PATH. Install it with "
            "`conda install -c conda-forge llama.cpp`, or choose f16 or q8_0."
        )
    return program


def quantize(source: Path, path: Path, kind: str) -> None:
    command = [llama_quantize(kind), str(source.absolute()), str(path.absolute()), kind.upper()]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        said = " ".join(done.stderr.strip().splitlines()[-2:])
        raise RunError(f"llama-quantize failed with status {done.returncode} ({said}), so nothing was written.")


def _entries(model: Any, network: Network, tokens: int) -> Iterator[_Entry]:
    architecture, decoder = network.architecture, model.get_decoder()
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    yield _Entry("token_embd.weight", embeddings.detach()[:tokens])
    if head is not embeddings:
        if architecture.needs_tied_head:
            raise UserError(
                f"--format gguf can't write this model: llama.cpp's {architecture.name} has one matrix for the "
                "embeddings and the head, and the adapter changes them in different ways."
            )
        yield _Entry("output.weight", head.detach()[:tokens])
    if network.rope["rope_type"] == "llama3":
        unscaled = network.rope["rope_theta"] ** -(torch.arange(0, network.head_size, 2) / network.head_size)
        yield _Entry("rope_freqs.weight", unscaled / decoder.rotary_emb.inv_freq.float().cpu())
    modules = {"norm": "output_norm"}
    for index in range(len(decoder.layers)):
        modules |= {f"layers.{index}.{ours}": f"blk.{index}.{theirs}" for ours, theirs in architecture.layer.items()}
    for name, weight in decoder.named_parameters():
        module, _, part = name.rpartition(".")
        if weight is embeddings:
            continue
        if module not in modules:
            raise UserError(f"--format gguf can't write this model: llama.cpp has no place for its {name}.")
        entry = _Entry(f"{modules[module]}.{part}", weight.detach())
        if module.endswith("norm"):
            entry = entry._replace(change=lambda values: values + architecture.norm_offset)
        elif module.endswith(("q_proj", "k_proj")) and architecture.interleaves_rope:
            entry = entry._replace(change=partial(_interleaved, network.head_size))
        yield entry


def _interleaved(head_size: int, values: Tensor) -> Tensor:
    return values.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _stored_type(weight: Tensor, kind: str) -> Type:
    """llama.cpp computes with vectors in f32 only. A row must be of whole blocks."""
    if weight.ndim == 1:
        return Type.F32
    wanted = Type[kind.upper()]
    return Type.F16 if weight.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(entry: _Entry, stored: Type) -> np.ndarray:
    values = deferred.read(entry.weight).cpu()
    values = entry.change(values.float())[None] if values.ndim == 1 else entry.change(values)
    encoded = np.empty(gguf.quant_shape_to_byte_shape(values.shape, stored), np.uint8)
    rows = max(1, _BLOCK_VALUES // values.shape[1])
    for start in range(0, len(values), rows):
        block = values[start : start + rows].float().contiguous().numpy()
        encoded[start : start + rows] = gguf.quantize(block, stored).view(np.uint8)
    return encoded
