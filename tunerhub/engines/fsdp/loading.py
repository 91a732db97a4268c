"""From the checkpoint's files to shards, with one layer in memory at a time.

transformers, the family and the tuner work as ever, on a model whose layers' matrices are deferred.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed, nn

from tunerhub.distributed import ranks
from tunerhub.distributed.sharded import swap_weights
from tunerhub.engines.fsdp.mesh import Mesh
from tunerhub.models import deferred, layers, streaming
from tunerhub.models.placement import Placement


def load_deferred(load: Callable[[Placement], Any], where: Placement) -> Any:
    """On the CPU. What is outside the layers is read, so that plugins and peft edit the embeddings as ever."""
    with streaming.streamed():
        model = load(replace(where, device=streaming.CPU))
    outside = layers.weights_outside(model)
    swap_weights(model, {weight: _parameter(deferred.read(weight.detach()), weight) for weight in outside})
    return model


def make_ready(module: nn.Module, weights: Sequence[nn.Parameter], device: torch.device) -> None:
    """Put these weights of the module on the device, whole. Those that train are fp32, and the same on all ranks."""
    ready: dict[Tensor, Tensor] = {}
    for weight in weights:
        dtype = torch.float32 if weight.requires_grad else weight.dtype
        values = deferred.read(weight.detach()).to(device, dtype).contiguous()
        if weight.requires_grad and ranks.size() > 1 and not isinstance(weight, deferred.Deferred):
            distributed.broadcast(values, 0, ranks.group_for(device))
        ready[weight] = _parameter(values, weight)
    deferred.forget()
    swap_weights(module, ready)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, deferred.read(buffer).to(device))


@contextmanager
def gathering_each_layer(model: nn.Module, mesh: Mesh, offload: bool, rounded: torch.dtype | None) -> Iterator[None]:
    """Lets the model run on the device before it is sharded. Each rank keeps its rows, so the files are read once.

    `rounded` is the precision that the layers will have in training, if not their own.
    """

    @cache
    def own_rows(weight: Tensor) -> Tensor:
        rows = deferred.read(weight.detach())[mesh.own_rows(len(weight))]
        return rows.to("cpu" if offload else mesh.device, rounded, copy=True)

    def whole(weight: Tensor) -> Tensor:
        if isinstance(weight, deferred.Deferred):
            return mesh.joined(own_rows(weight), weight.shape)
        return weight.detach().to(mesh.device, rounded)

    def run(layer: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        wholes: dict[Tensor, Tensor] = {weight: nn.Parameter(whole(weight), False) for weight in layer.parameters()}
        deferred.forget()
        if rounded and inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point():
            inputs = (inputs[0].to(rounded), *inputs[1:])
        swap_weights(layer, wholes)
        try:
            return forward(*inputs, **options)
        finally:
            swap_weights(layer, {new: old for old, new in wholes.items()})

    move_buffers(model, mesh.device)
    with ExitStack() as undo:
        for weight in layers.weights_outside(model):
            undo.callback(_move, weight, weight.device)
            _move(weight, mesh.device)
        for layer in layers.separable(model):
            undo.enter_context(mock.patch.object(layer, "forward", partial(run, layer, layer.forward)))
        yield


def _move(weight: Tensor, device: torch.device) -> None:
    weight.data = weight.data.to(device)


def _parameter(values: Tensor, like: Tensor) -> nn.Parameter:
    return nn.Parameter(values, like.requires_grad)
