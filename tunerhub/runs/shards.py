"""Named tensors in safetensors shards, written a shard at a time and read a tensor at a time."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from tunerhub.errors import RunError

SHARD_BYTES = 1 << 30


def write(folder: Path, stem: str, items: Iterable[tuple[str, Any]]) -> tuple[dict[str, str], dict[str, Any]]:
    """Returns each tensor's file, and the values that are not tensors."""
    files: dict[str, str] = {}
    plain: dict[str, Any] = {}
    shard: dict[str, Tensor] = {}
    size = 0

    def flush() -> None:
        name = f"{stem}-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, value in items:
        if not isinstance(value, Tensor):
            plain[name] = value
            continue
        check_finite(name, value)
        if shard and size + value.nbytes > SHARD_BYTES:
            flush()
            size = 0
        shard[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += value.nbytes
    if shard:
        flush()
    return files, plain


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
        handles = [safe_open(path, framework="pt") for path in sorted(folder.glob(f"{stem}-*.safetensors"))]
        self.handles = {name: handle for handle in handles for name in handle.keys()}  # noqa: SIM118 (not a dict)
        self.plain = plain or {}

    def __getitem__(self, name: str) -> Any:
        # The copy lets go of the file's mapping, which would keep a deleted checkpoint on the disk.
        return self.plain[name] if name in self.plain else self.handles[name].get_tensor(name).clone()

    def __iter__(self) -> Iterator[str]:
        return iter([*self.handles, *self.plain])

    def __len__(self) -> int:
        return len(self.handles) + len(self.plain)
