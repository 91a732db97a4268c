"""Saving a model whose weights an engine holds in parts."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tunerhub import disk
from tunerhub.distributed import ranks
from tunerhub.distributed.sharded import is_dtensor, swap_weights
from tunerhub.engines.base import Engine
from tunerhub.errors import RunError
from tunerhub.export.weight_files import WholeModel
from tunerhub.models import deferred, streaming
from tunerhub.runs import shards
from tunerhub.tuners.base import Tuner


def save_from_parts(engine: Engine, tensors: Mapping[str, Tensor], scratch: Path, save: Callable[[], None]) -> None:
    """The whole tensors go to the disk one by one, and from there stand in for the model's own during `save`."""
    wholes = ((name, engine.whole(tensor)) for name, tensor in tensors.items())

    def write() -> None:
        with disk.scratch_folder(scratch) as folder:
            shards.write(folder, "weights", wholes)
            with _standing_in(engine, tensors, sorted(folder.glob("*.safetensors"))):
                save()

    def write_or_catch_up() -> None:
        try:
            write()
        except RunError:
            deque(wholes, maxlen=0)  # The others hear of it only once they have given all their parts.
            raise

    if not ranks.is_main():
        deque(wholes, maxlen=0)  # Each gives its part.
    ranks.on_main(write_or_catch_up)


@contextmanager
def _standing_in(engine: Engine, tensors: Mapping[str, Tensor], files: list[Path]) -> Iterator[None]:
    """A whole model is written a tensor at a time. A tuner that has its own `save` gets ordinary, mapped tensors."""
    is_stock = type(engine.tuner).save is Tuner.save
    read = streaming.deferred_tensors if is_stock else load_file
    wholes = {tensors[name]: whole for file in files for name, whole in read(file).items()}
    new: dict[Tensor, Tensor] = {}
    for weight in engine.model.parameters():
        if weight in wholes:
            new[weight] = nn.Parameter(wholes[weight], weight.requires_grad)
        elif is_dtensor(weight):  # It isn't saved, but `state_dict` may touch it.
            new[weight] = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), False)
    with ExitStack() as undo:
        if is_stock:
            undo.enter_context(mock.patch.object(engine.tuner, "save", WholeModel({}).save))
        undo.callback(deferred.forget)
        undo.callback(swap_weights, engine.model, {stand_in: own for own, stand_in in new.items()})
        swap_weights(engine.model, new)
        yield
