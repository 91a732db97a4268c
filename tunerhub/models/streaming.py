"""Loading a model whose matrices stay in their files, to be read one at a time whenever they are used."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from tunerhub.models import deferred

CPU = torch.device("cpu")
_BLOCK_BYTES = 1 << 26
_is_on = ContextVar("streaming", default=False)


@contextmanager
def streamed(quantise_on: torch.device = CPU) -> Iterator[None]:
    """A model that is loaded onto the CPU in this block gets deferred weights, unless its files are quantised.

    Only how transformers reads files changes. It has no public way in for that: `state_dict` rules out a model's name,
    and with it peft's auto classes and a model's own code.
    """
    stock = PreTrainedModel._load_pretrained_model

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *rest: Any, **named: Any) -> Any:
        quantizer = load_config.hf_quantizer
        if state_dict is None and not (quantizer and quantizer.pre_quantized):
            state_dict = {}
            for file in checkpoint_files:
                state_dict |= read_tensors(Path(file))
        if quantizer and not quantizer.pre_quantized:
            quantizer.get_quantize_ops = partial(_Quantise, quantizer.get_quantize_ops(), quantise_on)
        return stock(model, state_dict, checkpoint_files, load_config, *rest, **named)

    before = _is_on.set(True)
    PreTrainedModel._load_pretrained_model = staticmethod(load)
    try:
        yield
    finally:
        PreTrainedModel._load_pretrained_model = staticmethod(stock)
        _is_on.reset(before)
        deferred.forget()


def read_tensors(file: Path) -> dict[str, Tensor]:
    """A safetensors or torch file's tensors: mapped, or inside `streamed` deferred."""
    return deferred_tensors(file) if _is_on.get() else _mapped(file)


def deferred_tensors(file: Path) -> dict[str, Tensor]:
    """Vectors are read at once, and so is all of a file in the format of torch before 1.6, which can't be mapped."""
    tensors = _mapped(file)
    if file.suffix != ".safetensors" and not zipfile.is_zipfile(file):
        return tensors
    for name, tensor in tensors.items():
        fill = partial(_fill, file, name)
        tensors[name] = deferred.filled(tensor.shape, tensor.dtype, CPU, fill) if tensor.ndim > 1 else tensor.clone()
    return tensors


def _mapped(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return load_file(file)
    return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))


def _fill(file: Path, name: str, out: Tensor) -> None:
    """Each block maps the file anew, since the pages that were read stay resident for as long as a mapping lasts."""
    rows = max(1, _BLOCK_BYTES * len(out) // max(1, out.nbytes))
    for start in range(0, len(out), rows):
        out[start : start + rows].copy_(_mapped_tensor(file, name)[start : start + rows])


def _mapped_tensor(file: Path, name: str) -> Tensor:
    if file.suffix != ".safetensors":
        return _mapped(file)[name]
    with safe_open(file, framework="pt") as opened:
        return opened.get_tensor(name)


class _Quantise:
    """bitsandbytes needs ordinary tensors. It gets one at a time, on the kind of device whose kernel training used."""

    def __init__(self, operation: Any, device: torch.device) -> None:
        self.operation, self.device = operation, device

    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Tensor]:
        given = tree_map_only(Tensor, lambda tensor: deferred.read(tensor).to(self.device), dict(tensors))
        made: dict[str, Tensor] = self.operation.convert(given, **context)
        return made if self.device == CPU else {name: tensor.to(CPU) for name, tensor in made.items()}
