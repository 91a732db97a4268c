"""Which ranks share a copy of the model, and how a tensor is cut up among them."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tunerhub.distributed import ranks
from tunerhub.errors import UserError


@dataclass(frozen=True)
class Mesh:
    """As in `fully_shard`, each rank has as many rows of a tensor, but for the last ones, which may have none."""

    device: torch.device
    shared_by: int

    def __post_init__(self) -> None:
        if self.device.type == "mps" or self.device.type not in distributed.Backend.default_device_backend_map:
            raise UserError(f"train.hooks.fsdp can't use {self.device}, for which torch has no collectives. Remove it.")

    @property
    def for_torch(self) -> DeviceMesh:
        if self.device.type != "cpu" and self.device.index is not None:
            torch.accelerator.set_device_index(self.device.index)  # FSDP takes the current one.
        return _device_mesh(self.device.type, ranks.size() // self.shared_by, self.shared_by)

    def own_rows(self, length: int) -> slice:
        most = math.ceil(length / self.shared_by)
        start = min(length, ranks.rank() % self.shared_by * most)
        return slice(start, min(length, start + most))

    def joined(self, rows: Tensor, shape: torch.Size) -> Tensor:
        """The whole tensor, on the device, from each rank's rows."""
        padded = rows.new_zeros((math.ceil(shape[0] / self.shared_by), *shape[1:]), device=self.device)
        padded[: len(rows)] = rows
        whole = padded.new_empty((self.shared_by, *padded.shape))
        distributed.all_gather(list(whole), padded, self.for_torch.get_group("shard"))
        return whole.flatten(0, 1)[: shape[0]]


@cache  # A group's connections last as long as the process.
def _device_mesh(kind: str, copies: int, shared_by: int) -> DeviceMesh:
    if not distributed.is_initialized():
        ranks.start_backend(distributed.HashStore(), 0, 1)
    sizes = ({"copy": copies} if copies > 1 else {}) | {"shard": shared_by}
    # The default group is the accelerator's, even where train.device is the CPU.
    backend = distributed.Backend.default_device_backend_map[kind]
    mesh = init_device_mesh(
        kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes), backend_override=dict.fromkeys(sizes, backend)
    )
    ranks.adopt_groups()
    return mesh
