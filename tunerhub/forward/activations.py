"""Not keeping the activations that cost almost nothing to make again.

A norm's output, and a gated MLP's activation and product, are over a third of what a layer keeps for its backward
pass. Each follows elementwise from tensors that are kept anyway. Hooks note how, so no model's code is copied.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_MARK = "_tunerhub_recipe"
_GATED = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_seen: ContextVar[dict[str, Tensor] | None] = ContextVar("seen", default=None)
"""In a forward pass whose activations are remade, what its last gated MLP has computed so far."""


class _Recipe:
    """Makes a tensor again, and holds it until all who saved it have had it."""

    def __init__(self, tensor: Tensor, make: Callable[[], Tensor]) -> None:
        kind = tensor.device.type
        self._make, self.version, self.owed = make, tensor._version, 0
        self._autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._made: Tensor | None = None
        setattr(tensor, _MARK, self)

    def value(self, paying: bool = False) -> Tensor:
        if (made := self._made) is None:
            with torch.no_grad(), self._autocast():
                made = self._make()
        self.owed -= paying
        self._made = made if self.owed > 0 else None
        return made


@contextmanager
def watched(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Surrounds any number of passes."""
    with ExitStack() as stack:
        for module in modules:
            if type(module).__name__.endswith("RMSNorm"):
                _watch(module, stack)
            elif module._modules.keys() >= _GATED:
                _watch_gated(module, stack)
        yield


@contextmanager
def remade_when_cheap() -> Iterator[None]:
    """Surrounds one forward pass of a watched model, in the thread that makes it."""
    token = _seen.set({})
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    finally:
        _seen.reset(token)


def are_remade() -> bool:
    return _seen.get() is not None


def cheap(make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """`make(*sources)`, a mere rearrangement, which need not be kept beside them."""
    made = make(*sources)
    if are_remade() and made is not sources[0]:
        _Recipe(made, partial(make, *(one.detach() for one in sources)))
    return made


def _watch(module: nn.Module, stack: ExitStack) -> None:
    """Ahead of any other hook, since what that puts in the output's place is not what `forward` makes."""
    stack.enter_context(module.register_forward_hook(_note_output, with_kwargs=True, prepend=True))


def _note_output(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
    if not are_remade():
        return
    # An input that needs no gradient isn't kept, and holding it would save nothing.
    simple = len(arguments) == 1 and not options and isinstance(output, Tensor) and arguments[0].requires_grad
    # A norm keeps an fp32 copy of a narrower input, so holding that input would only replace one tensor with another.
    simple = simple and (arguments[0].dtype == torch.float32 or not type(module).__name__.endswith("RMSNorm"))
    if simple and output._base is None and output is not arguments[0] and not _draws_lots(module):
        _Recipe(output, partial(_again, module, arguments[0].detach(), arguments[0]._version))


def _draws_lots(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Dropout | nn.RReLU) for part in module.modules())


def _again(module: nn.Module, source: Tensor, version: int) -> Tensor:
    if source._version != version:
        raise RuntimeError(f"the input of a {type(module).__name__} was changed in place. Set train.packing=off.")
    return module.forward(source)


def _watch_gated(mlp: Any, stack: ExitStack) -> None:
    def note_product(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        seen = _seen.get() or {}
        product, active, up = arguments[0], seen.pop("act_fn", None), seen.pop("up_proj", None)
        if active is None or up is None or up.grad_fn is None or not (recipe := _recipe_of(active)):
            return
        # The graph tells whether it is exactly the product of the two, with no scale or clamp between.
        node = product.grad_fn
        if (
            node
            and node.name() == "MulBackward0"
            and {one for one, _ in node.next_functions} == {active.grad_fn, up.grad_fn}
        ):
            kept = up.detach()
            _Recipe(product, lambda: recipe.value() * kept)

    def remember(name: str, module: nn.Module, arguments: object, output: Tensor) -> None:
        if (seen := _seen.get()) is not None:
            seen[name] = output

    if isinstance(mlp.act_fn, nn.Module):
        _watch(mlp.act_fn, stack)
        for name in ("act_fn", "up_proj"):
            stack.enter_context(getattr(mlp, name).register_forward_hook(partial(remember, name)))
        stack.enter_context(mlp.down_proj.register_forward_pre_hook(note_product))


def _recipe_of(tensor: Tensor) -> _Recipe | None:
    """None too if the tensor has since been changed in place."""
    recipe = getattr(tensor, _MARK, None)
    return recipe if recipe and recipe.version == tensor._version else None


def _pack(tensor: Tensor) -> Any:
    if (recipe := _recipe_of(tensor if tensor._base is None else tensor._base)) is None:
        return tensor.detach()
    recipe.owed += 1
    return recipe, tensor.shape, tensor.stride(), tensor.storage_offset()


def _unpack(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed[0].value(paying=True).as_strided(*packed[1:])
