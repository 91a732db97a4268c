"""Tensors that know how to make their values, and take memory only while an operation uses them.

A model whose weights are such tensors runs in the libraries' own code, with one weight in memory at a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Fill = Callable[[Tensor], object]
"""Writes values into a tensor of their shape, whose dtype may be wider. It gives the same values each time."""

_aten = torch.ops.aten


@dataclass
class _Storage:
    """What a tensor and its views share."""

    shape: torch.Size
    fill: Fill
    held: Tensor | None = None
    """The values, once they have been changed in place and so can't be made again."""


class Deferred(Tensor):
    """Views, copies, widening and joining give another such tensor. Any other operation reads it."""

    source: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: _Storage, like: Tensor, device: torch.device) -> "Deferred":
        self: Deferred = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self.source = source
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (func.is_view and func is not _aten.view.dtype) or func is _aten._unsafe_view.default:
            return _view(func, *args, **kwargs)
        if func in _PUT_OFF and (result := _PUT_OFF[func](*args, **kwargs)) is not None:
            return result
        for at, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                _hold(func, args[at] if at < len(args) else kwargs.get(argument.name))
        args, kwargs = tree_map_only(Deferred, read, (args, kwargs))
        return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """torch's own setter would take the shape, and leave the old values."""
        value = defer(value)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.source = value.source

    def data_ptr(self) -> int:
        """Libraries compare these to tell which weights are tied."""
        return id(self.source) + int(self.storage_offset())

    def numpy(self, *, force: bool = False) -> Any:
        return read(self).numpy(force=force)

    def tolist(self) -> Any:
        return read(self).tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = defer(self.detach().clone())
        twin.requires_grad_(self.requires_grad)
        vars(twin).update(vars(self) | {"source": twin.source})
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"


def filled(shape: Sequence[int], dtype: torch.dtype, device: torch.device, fill: Fill) -> Deferred:
    return Deferred(_Storage(torch.Size(shape), fill), torch.empty(shape, dtype=dtype, device="meta"), device)


def computed(shape: Sequence[int], dtype: torch.dtype, device: torch.device, make: Callable[[], Tensor]) -> Deferred:
    """`make` returns a tensor of that shape and dtype."""
    return filled(shape, dtype, device, lambda out: out.copy_(read(make())))


def defer(tensor: Tensor) -> Deferred:
    """An ordinary tensor keeps its memory."""
    if isinstance(tensor, Deferred):
        return tensor
    held = tensor.detach().contiguous()
    result = filled(held.shape, held.dtype, held.device, lambda out: out.copy_(held))
    result.source.held = held
    return result


def read(tensor: Tensor) -> Tensor:
    """An ordinary tensor with its values."""
    if not isinstance(tensor, Deferred):
        return tensor
    source, values = tensor.source, tensor.source.held
    if values is None:
        make = _make_stack if len(source.shape) > 2 else _make
        values = make(source.fill, source.shape, tensor.dtype, tensor.device)
    return values.as_strided(tensor.shape, tensor.stride(), values.storage_offset() + tensor.storage_offset())


def forget() -> None:
    """Free what is kept for reading again."""
    _make_stack.cache_clear()


@torch.no_grad()
def _make(fill: Fill, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.autocast(device.type, enabled=False):
        fill(values := torch.empty(shape, dtype=dtype, device=device))
    return values


# A layer's experts lie in two stacks, and are read in turn, an expert at a time.
_make_stack = lru_cache(maxsize=2)(_make)


def _hold(func: Any, written: Any) -> None:
    for tensor in tree_leaves(written):
        if isinstance(tensor, Deferred):
            if torch.Tag.inplace_view in func.tags:
                raise NotImplementedError(f"{func} would change the shape of a weight that is read from its file")
            if (source := tensor.source).held is None:
                source.held = _make(source.fill, source.shape, tensor.dtype, tensor.device)


def _view(func: Any, tensor: Deferred, *args: Any, **kwargs: Any) -> Any:
    whole = torch.empty(math.prod(tensor.source.shape), dtype=tensor.dtype, device="meta")
    views = func(whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *args, **kwargs)
    return tree_map_only(Tensor, lambda view: Deferred(tensor.source, view, tensor.device), views)


def _is_whole(tensor: Deferred) -> bool:
    return tensor.shape == tensor.source.shape and tensor.is_contiguous()


def _as_it_is_now(tensor: Tensor) -> Fill:
    """Later changes to the tensor don't reach this."""
    if not isinstance(tensor, Deferred) or tensor.source.held is not None:
        values = read(tensor).clone()
    elif _is_whole(tensor):
        return tensor.source.fill
    else:
        values = Deferred(_Storage(tensor.source.shape, tensor.source.fill), tensor, tensor.device)
    return lambda out: out.numel() and out.copy_(read(values))


def _copy(tensor: Deferred, dtype: Any = None, device: Any = None, **layout: Any) -> Deferred | None:
    if device not in (None, tensor.device):
        return None
    dtype, fill, shape, own = dtype or tensor.dtype, _as_it_is_now(tensor), tensor.shape, tensor.dtype
    if dtype == own or (own in (torch.bfloat16, torch.float16) and dtype == torch.float32):
        return filled(shape, dtype, tensor.device, fill)
    device = tensor.device
    return computed(shape, dtype, device, lambda: _make(fill, shape, own, device).to(dtype))


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Deferred | None:
    first = tensors[0]
    dim %= first.ndim
    if len({(one.dtype, one.device, one.ndim, one.shape[:dim], one.shape[dim + 1 :]) for one in tensors}) > 1:
        return None
    shape, sizes = list(first.shape), [one.shape[dim] for one in tensors]
    fills = [_as_it_is_now(one) for one in tensors]
    shape[dim] = sum(sizes)

    def fill(out: Tensor) -> None:
        for part, fill_part in zip(out.split(sizes, dim), fills, strict=True):
            fill_part(part)

    return filled(shape, first.dtype, first.device, fill)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Deferred | None:
    if len({(one.dtype, one.device, one.shape) for one in tensors}) > 1:
        return None
    first, fills = tensors[0], [_as_it_is_now(one) for one in tensors]
    shape = list(first.shape)
    shape.insert(dim % (first.ndim + 1), len(tensors))

    def fill(out: Tensor) -> None:
        for part, fill_part in zip(out.unbind(dim), fills, strict=True):
            fill_part(part)

    return filled(shape, first.dtype, first.device, fill)


def _index_copy(tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Deferred:
    """How peft puts trained rows into an embedding."""
    fill_rest, index, rows = _as_it_is_now(tensor), read(index).clone(), read(source).clone()

    def fill(out: Tensor) -> None:
        fill_rest(out)
        out.index_copy_(dim, index, rows.to(out.dtype))

    return filled(tensor.shape, tensor.dtype, tensor.device, fill)


def _overwrite(tensor: Tensor, value: Tensor, *_: Any) -> Tensor | None:
    """How peft loads a module that was trained whole."""
    if not (isinstance(tensor, Deferred) and _is_whole(tensor) and tensor.shape == value.shape):
        return None
    if (converted := _copy(defer(value), tensor.dtype, tensor.device)) is None or tensor.source.held is not None:
        return None
    tensor.source.fill = converted.source.fill
    return tensor


def _replace(tensor: Tensor, value: Tensor) -> Tensor | None:
    """How torch sets a weight aside while peft's adapter on fused experts stands in for it."""
    if not isinstance(tensor, Deferred):
        return None
    if value is not tensor:
        tensor.data = value
    return tensor


_PUT_OFF: dict[Any, Callable[..., Tensor | None]] = {
    _aten.clone.default: _copy,
    _aten._to_copy.default: _copy,
    _aten.cat.default: _cat,
    _aten.stack.default: _stack,
    _aten.index_copy.default: _index_copy,
    _aten.copy_.default: _overwrite,
    _aten.set_.source_Tensor: _replace,
}
"""Each returns None for a case that has to be computed at once."""
