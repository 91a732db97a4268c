"""Not keeping the activations that cost almost nothing to make again, or that the backward pass never reads.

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
        self._make = make
        self.version = tensor._version
        self.readers = 0
        """How many have saved the tensor, and not yet had it back."""
        self._autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._made: Tensor | None = None
        setattr(tensor, _MARK, self)

    def value(self) -> Tensor:
        made = self._made
        if made is None:
            with torch.no_grad(), self._autocast():
                made = self._make()
        self._made = made if self.readers > 0 else None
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


@contextmanager
def kept_as_usual() -> Iterator[None]:
    """For a check within a pass. That may be saving tensors in its own way, or recomputing, and must see none."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        yield


def are_remade() -> bool:
    return _seen.get() is not None


def cheap(make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """`make(*sources)`, which is cheap to make again, and so need not be kept beside them."""
    made = make(*sources)
    if are_remade() and made is not sources[0]:
        _Recipe(made, partial(make, *(source.detach() for source in sources)))
    return made


def _watch(module: nn.Module, stack: ExitStack) -> None:
    """Ahead of any other hook, since what that puts in the output's place is not what `forward` makes."""
    stack.enter_context(module.register_forward_hook(_note_output, with_kwargs=True, prepend=True))


def _note_output(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
    if not are_remade():
        return
    # An input that needs no gradient isn't kept, and holding it would save nothing.
    if len(arguments) != 1 or options or not isinstance(output, Tensor) or not arguments[0].requires_grad:
        return
    source = arguments[0]
    # A norm keeps an fp32 copy of a narrower input, so holding that input would only replace one tensor with another.
    if source.dtype != torch.float32 and type(module).__name__.endswith("RMSNorm"):
        return
    if output._base is None and output is not source and not _is_random(module):
        _Recipe(output, partial(_again, module, source.detach(), source._version))


def _is_random(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Dropout | nn.RReLU) for part in module.modules())


def _again(module: nn.Module, source: Tensor, version: int) -> Tensor:
    if source._version != version:
        raise RuntimeError(f"the input of a {type(module).__name__} was changed in place. Set train.packing=off.")
    return module.forward(source)


def _watch_gated(mlp: Any, stack: ExitStack) -> None:
    def note_product(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        seen = _seen.get() or {}
        product = arguments[0]
        active, up = seen.pop("act_fn", None), seen.pop("up_proj", None)
        if active is None or up is None or up.grad_fn is None:
            return
        recipe = _recipe_of(active)
        # The graph tells whether it is exactly the product of the two, with no scale or clamp between.
        node = product.grad_fn
        if not (recipe and node and node.name() == "MulBackward0"):
            return
        if {factor for factor, _ in node.next_functions} == {active.grad_fn, up.grad_fn}:
            kept = up.detach()
            _Recipe(product, lambda: recipe.value() * kept)

    def remember(name: str, module: nn.Module, arguments: object, output: Tensor) -> None:
        seen = _seen.get()
        if seen is not None:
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
    recipe = _recipe_of(tensor if tensor._base is None else tensor._base)
    if recipe is None:
        return tensor.detach()
    recipe.readers += 1
    return recipe, tensor.shape, tensor.stride(), tensor.storage_offset()


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    recipe, shape, stride, offset = packed
    recipe.readers -= 1
    return recipe.value().as_strided(shape, stride, offset)


@contextmanager
def keeping_no_int8_inputs(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Surrounds any number of passes. Layers are known by name, so that bitsandbytes need not be imported.

    Their autograd functions hold the input as a plain attribute, where gradient checkpointing can't drop it. Only the
    gradient of the weight would need it.
    """
    with ExitStack() as stack:
        for module in modules:
            if type(module).__name__ == "Linear8bitLt" and type(module).__module__.startswith("bitsandbytes."):
                # Ahead of any other hook, which might put a node of its own behind the output.
                stack.enter_context(module.register_forward_hook(_forget_int8_input, prepend=True))
        yield


def _forget_int8_input(layer: Any, arguments: object, output: Tensor) -> None:
    """The attributes are private, but emptying them leaves the forward and backward passes bitsandbytes' own."""
    node: Any = output.grad_fn
    if node is None or layer.weight.requires_grad or not output.numel():
        return
    if node.name() == "MatMul8bitLtBackward":
        node.tensors = (None,) * len(node.tensors)
    elif node.name() == "MatMul8bitFpBackward":  # In training on a CPU or an XPU.
        node.A = None
