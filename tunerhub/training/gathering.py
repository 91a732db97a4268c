"""Saving a model whose weights an engine holds in parts."""

from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from tunerhub import disk
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.errors import RunError
from tunerhub.runs import shards


def save_from_parts(engine: Engine, tensors: Mapping[str, Tensor], scratch: Path, save: Callable[[], None]) -> None:
    """The whole tensors go to the disk one by one, and are mapped back in place of the model's own for `save`."""
    wholes = ((name, engine.whole(tensor)) for name, tensor in tensors.items())

    def write() -> None:
        parts = {name: tensor.data for name, tensor in tensors.items()}
        with disk.scratch_folder(scratch) as folder:
            shards.write(folder, "weights", wholes)
            try:
                for name, handle in shards.Shards(folder, "weights").handles.items():
                    tensors[name].data = handle.get_tensor(name)
                save()
            finally:
                for name, tensor in tensors.items():
                    tensor.data = parts[name]

    def write_or_catch_up() -> None:
        try:
            write()
        except RunError:
            deque(wholes, maxlen=0)  # The others hear of it only once they have given all their parts.
            raise

    if not ranks.is_main():
        deque(wholes, maxlen=0)  # Each gives its part.
    ranks.on_main(write_or_catch_up)
