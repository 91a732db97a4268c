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
        result = _DEFERRABLE[func](*args, **kwargs) if func in _DEFERRABLE else None
        if result is not None:
            return result
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                _hold(func, args[position] if position < len(args) else kwargs.get(argument.name))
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
        copy = defer(self.detach().clone())
        copy.requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | {"source": copy.source})
        return copy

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
    source = tensor.source
    values = source.held
    if values is None:
        make = _make_stack if len(source.shape) > 2 else _make
        values = make(source.fill, source.shape, tensor.dtype, tensor.device)
    return values.as_strided(tensor.shape, tensor.stride(), values.storage_offset() + tensor.storage_offset())


def forget() -> None:
    """Free what is kept for reading again."""
    _make_stack.cache_clear()


@torch.no_grad()
def _make(fill: Fill, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    values = torch.empty(shape, dtype=dtype, device=device)
    with torch.autocast(device.type, enabled=False):
        fill(values)
    return values


# A layer's experts lie in two stacks, and are read in turn, an expert at a time.
_make_stack = lru_cache(maxsize=2)(_make)


def _hold(func: Any, written: Any) -> None:
    for tensor in tree_leaves(written):
        if isinstance(tensor, Deferred):
            if torch.Tag.inplace_view in func.tags:
                raise NotImplementedError(f"{func} would change the shape of a weight that is read from its file")
            source = tensor.source
            if source.held is None:
                source.held = _make(source.fill, source.shape, tensor.dtype, tensor.device)


def _view(func: Any, tensor: Deferred, *args: Any, **kwargs: Any) -> Any:
    whole = torch.empty(math.prod(tensor.source.shape), dtype=tensor.dtype, device="meta")
    views = func(whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *args, **kwargs)
    return tree_map_only(Tensor, lambda view: Deferred(tensor.source, view, tensor.device), views)


def _is_whole(tensor: Deferred) -> bool:
    return tensor.shape == tensor.source.shape and tensor.is_contiguous()


def _snapshot(tensor: Tensor) -> Fill:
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
    fill = _snapshot(tensor)
    shape, old_dtype, device = tensor.shape, tensor.dtype, tensor.device
    dtype = dtype or old_dtype
    if dtype == old_dtype or (old_dtype in (torch.bfloat16, torch.float16) and dtype == torch.float32):
        return filled(shape, dtype, device, fill)
    return computed(shape, dtype, device, lambda: _make(fill, shape, old_dtype, device).to(dtype))


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Deferred | None:
    first = tensors[0]
    dim %= first.ndim
    if len({(part.dtype, part.device, part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in tensors}) > 1:
        return None
    sizes = [part.shape[dim] for part in tensors]
    shape = list(first.shape)
    shape[dim] = sum(sizes)
    return _joined(tensors, shape, lambda out: out.split(sizes, dim))


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Deferred | None:
    if len({(part.dtype, part.device, part.shape) for part in tensors}) > 1:
        return None
    shape = list(tensors[0].shape)
    shape.insert(dim % (len(shape) + 1), len(tensors))
    return _joined(tensors, shape, lambda out: out.unbind(dim))


def _joined(tensors: Sequence[Tensor], shape: list[int], cut: Callable[[Tensor], Sequence[Tensor]]) -> Deferred:
    """`cut` gives each tensor's place in the result."""
    fills = [_snapshot(tensor) for tensor in tensors]

    def fill(out: Tensor) -> None:
        for part, fill_part in zip(cut(out), fills, strict=True):
            fill_part(part)

    return filled(shape, tensors[0].dtype, tensors[0].device, fill)


def _index_copy(tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Deferred:
    """How peft puts trained rows into an embedding."""
    fill_rest = _snapshot(tensor)
    index, rows = read(index).clone(), read(source).clone()

    def fill(out: Tensor) -> None:
        fill_rest(out)
        out.index_copy_(dim, index, rows.to(out.dtype))

    return filled(tensor.shape, tensor.dtype, tensor.device, fill)


def _overwrite(tensor: Tensor, value: Tensor, *_: Any) -> Tensor | None:
    """How peft loads a module that was trained whole."""
    if not (isinstance(tensor, Deferred) and _is_whole(tensor) and tensor.shape == value.shape):
        return None
    converted = _copy(defer(value), tensor.dtype, tensor.device)
    if converted is None or tensor.source.held is not None:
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


_DEFERRABLE: dict[Any, Callable[..., Tensor | None]] = {
    _aten.clone.default: _copy,
    _aten._to_copy.default: _copy,
    _aten.cat.default: _cat,
    _aten.stack.default: _stack,
    _aten.index_copy.default: _index_copy,
    _aten.copy_.default: _overwrite,
    _aten.set_.source_Tensor: _replace,
}
"""Each returns None for a case that has to be computed at once."""
