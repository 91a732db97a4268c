"""Named tensors in safetensors shards, which are read a tensor or a piece at a time."""

import itertools
import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from tunerhub.distributed import ranks, sharing
from tunerhub.engines.pieces import Piece
from tunerhub.errors import RunError, UserError
from tunerhub.textfile import reading

SHARD_BYTES = 1 << 30
BUFFER_BYTES = 1 << 26
_LENGTH = struct.Struct("<Q")


def new_buffer() -> Tensor:
    """All that goes to or from a checkpoint passes through it. Ranks share a host, so up to eight share its size."""
    return torch.empty(BUFFER_BYTES // min(ranks.size(), 8) // 64 * 64, dtype=torch.uint8, device="cpu")


def header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """How a safetensors file begins, and where each tensor follows. That library writes only what is all in memory."""
    entries: dict[str, Any] = {}
    start = 0
    for name in sorted(tensors, key=lambda name: -tensors[name].itemsize):  # The widest come first, so all are aligned.
        tensor = tensors[name]
        end = start + tensor.nbytes
        entries[name] = {"dtype": _dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
    text = text.ljust(math.ceil(len(text) / 8) * 8)
    return _LENGTH.pack(len(text)) + text, _starts(text)


def _starts(text: bytes) -> dict[str, int]:
    entries = json.loads(text)
    entries.pop("__metadata__", None)
    return {name: _LENGTH.size + len(text) + entry["data_offsets"][0] for name, entry in entries.items()}


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    """As safetensors spells it, in the header of an empty tensor's file."""
    return str(json.loads(save({"": torch.empty(0, dtype=dtype)})[_LENGTH.size :])[""]["dtype"])


def write(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """From one process."""
    shard: dict[str, Tensor] = {}
    size = 0
    numbers = itertools.count(1)

    def flush() -> None:
        save_file(shard, folder / f"{stem}-{next(numbers):05}.safetensors", metadata={"format": "pt"})
        shard.clear()

    for name, tensor in tensors:
        check_finite(name, tensor)
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        shard[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
    if shard:
        flush()


def check_finite(name: str, tensor: Tensor) -> None:
    if not is_finite(tensor):
        raise RunError(f"{name} is no longer finite, so it was not saved. A lower train.optimizer.lr may help.")


def is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    values = tensor.detach().bfloat16() if tensor.itemsize == 1 else tensor.detach()  # 8-bit floats have no `aminmax`.
    # A NaN shows in both ends, and finding those takes a tenth of the time of a mask over the whole.
    return all(end.isfinite() for end in values.aminmax())


class Shards(Mapping[str, Any]):
    def __init__(self, folder: Path, stem: str, plain: Mapping[str, Any] | None = None) -> None:
        self.files = sorted(folder.glob(f"{stem}-*.safetensors"))
        handles = [safe_open(path, framework="pt") for path in self.files]
        self.handles = {name: handle for handle in handles for name in handle.keys()}  # noqa: SIM118 (not a dict)
        self.plain = plain or {}

    def __getitem__(self, name: str) -> Any:
        # The copy lets go of the file's mapping, which would keep a deleted checkpoint on the disk.
        return self.plain[name] if name in self.plain else self.handles[name].get_tensor(name).clone()

    def __iter__(self) -> Iterator[str]:
        return iter([*self.handles, *self.plain])

    def __len__(self) -> int:
        return len(self.handles) + len(self.plain)

    @cached_property
    def outline(self) -> Mapping[str, Any]:
        mapped = ((name, handle.get_tensor(name)) for name, handle in self.handles.items())
        return {name: tensor.to("meta") if tensor.ndim else tensor.clone() for name, tensor in mapped} | dict(
            self.plain
        )

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """A tensor that all ranks have whole is read by one of them, which passes it on."""
        whole = {name for name, piece in pieces.items() if len(piece.span) == piece.shape.numel()}
        readers = sharing.deal({name: self.outline[name].nbytes for name in whole.intersection(*ranks.gather(whole))})
        rank = ranks.rank()
        sharing.on_each(lambda: self._read({name: pieces[name] for name in pieces if readers.get(name, rank) == rank}))
        for name, reader in readers.items():
            sharing.spread(pieces[name].values, reader)

    def _read(self, pieces: Mapping[str, Piece]) -> None:
        """Not through the mappings, whose pages would stay resident."""
        buffer = new_buffer()
        for path in self.files:
            with reading(path), path.open("rb") as file:
                starts = _starts(file.read(*_LENGTH.unpack(file.read(_LENGTH.size))))
                for name in filter(pieces.__contains__, starts):
                    piece, stored = pieces[name], self.outline[name]
                    if stored.shape != piece.shape:
                        raise UserError(
                            f"{name} is {tuple(stored.shape)} in the checkpoint, but {tuple(piece.shape)} now."
                        )
                    file.seek(starts[name] + piece.start * stored.itemsize)
                    _read_into(piece.values, file, buffer.view(stored.dtype))


def _read_into(values: Tensor, file: BufferedReader, buffer: Tensor) -> None:
    dense = values.contiguous()
    for block in dense.view(-1).split(len(buffer)) if values.numel() else ():
        read = buffer[: len(block)]
        if file.readinto(read.view(torch.uint8).numpy().data) != read.nbytes:
            raise RunError(f"{file.name} was cut short while it was being read.")
        block.copy_(read)
    if dense is not values:
        values.copy_(dense)
