"""The layers whose weights are needed only while they run, and so can be in memory one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def separable(model: nn.Module) -> list[nn.Module]:
    """The blocks in the model's outermost lists, but for any that shares a weight with the rest of the model."""
    places = _places(model)
    blocks = ((block, _places(block)) for block in _listed_blocks(model))
    return [block for block, own in blocks if own and all(places[weight] == count for weight, count in own.items())]


def weights_outside(model: nn.Module) -> list[nn.Parameter]:
    """The embeddings, the head, and whatever else is in none of those layers."""
    inside = {weight for layer in separable(model) for weight in layer.parameters()}
    return [weight for weight in model.parameters() if weight not in inside]


def _listed_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """A listed module with no parts is no block, since a model may read its weights without calling it."""
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward
        if isinstance(module, nn.ModuleList) and is_called and list(child.children()):
            yield child
        elif not hasattr(child, "modules_to_save"):  # peft calls either the original or the copy that trains.
            yield from _listed_blocks(child)


def _places(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))
