"""Keeping the ranks' backward passes alike, though their tokens and images take different ways through the model.

FSDP sums a layer's gradients in one buffer, made of those that this rank has, when the layer's input gets its own.
So all ranks must have gradients for the same weights, and for the same layers' inputs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunerhub.distributed import ranks
from tunerhub.distributed.sharded import is_sharded
from tunerhub.models import parts


class SameGradients:
    def __init__(self, units: Sequence[nn.Module]) -> None:
        """`units` are the modules that were given to `fully_shard`."""
        self._gathered: dict[int, list[Tensor]] = {}
        for number, unit in enumerate(units):
            unit.register_forward_pre_hook(partial(self._note, number))

    def before_backward(self, loss: Tensor) -> None:
        """A weight that only other ranks have used gets a zero here. One that none has used keeps no gradient."""
        weights = [weight for _, of_unit in sorted(self._gathered.items()) for weight in of_unit]
        reached = _leaves(loss)
        used = {number for number, weight in enumerate(weights) if weight in reached}
        for number in used.union(*ranks.gather(used)) - used:
            weight = weights[number]
            weight.grad = weight.new_zeros(()).expand(weight.shape)

    def _note(self, number: int, unit: nn.Module, inputs: object) -> None:
        """FSDP gathers a weight into the same parameter each time, which the module has only while it runs."""
        if number not in self._gathered:
            self._gathered[number] = [one for one in unit.parameters() if one.requires_grad and not is_sharded(one)]


def differentiate_text_as_images(model: Any) -> None:
    """Where the tower or the projector trains, the first layer's input has a gradient only in a pass with an image."""

    def need_gradient(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if output.requires_grad or not (module.training and torch.is_grad_enabled()):
            return output
        return output.detach().requires_grad_().clone()  # The model may write the images into it.

    stock = parts.without_adapter(model)
    if parts.any_trains(parts.vision_modules(stock)):
        stock.get_input_embeddings().register_forward_hook(need_gradient)


def _leaves(loss: Tensor) -> set[Tensor]:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return {node.variable for node in nodes if hasattr(node, "variable")}
