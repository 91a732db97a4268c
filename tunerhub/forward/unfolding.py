"""Running a hybrid's mixers over the sequences of a packed row apart, so that no state passes between them.

A mixer's own code gets a rectangle with a whole sequence in each row, padded on the right. Its linear layers, which
are most of its work, get the rectangle folded again: no padding, and each shared token once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunerhub.data.packing import Batch, Index, Segment
from tunerhub.errors import RunError
from tunerhub.forward import attention, mixers
from tunerhub.forward.attention import Unsupported, holding
from tunerhub.models.placement import sent

_layout: ContextVar["Layout | None"] = ContextVar("unfolded layout", default=None)
_call: ContextVar["_Call | None"] = ContextVar("mixer's call", default=None)


class _Selection:
    """Takes some rows of a tensor, on whichever device that is."""

    def __init__(self, rows: Index) -> None:
        self._count = len(rows)
        self._is_in_order = np.array_equal(rows, np.arange(len(rows)))
        self._on = cache(partial(sent, rows))

    def __call__(self, values: Tensor) -> Tensor:
        is_all = self._is_in_order and len(values) == self._count
        return values if is_all else values.index_select(0, self._on(values.device))


class _Rectangle:
    def __init__(self, segments: Sequence[Segment]) -> None:
        width = max(len(segment.path) for segment in segments)
        width += width == len(segments) > 1  # In a square, tokens could not be told from sequences.
        # Padding repeats a sequence's last token, so it brings nothing of another's.
        places = np.stack([np.pad(path, (0, width - len(path)), "edge") for _, path in segments])
        different, firsts, spread = np.unique(places, return_index=True, return_inverse=True)
        self.shape = places.shape
        self.take = _Selection(different)
        """From the packed row, its folded tokens."""
        self._firsts, self._spread = _Selection(firsts), _Selection(spread.ravel())

    def holds(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == self.shape

    def folded(self, values: Tensor) -> Tensor:
        return self._firsts(values.flatten(0, 1))

    def unfolded(self, values: Tensor) -> Tensor:
        return self._spread(values).unflatten(0, self.shape)


class Layout:
    """Where a packed row's tokens are in its rectangles. All layers share it."""

    def __init__(self, batch: Batch) -> None:
        self._tokens = batch.input_ids.size
        self.rectangles = []
        places, start = {}, 0
        for numbers in batch.rectangles or [range(len(batch.segments))]:
            self.rectangles.append(_Rectangle([batch.segments[number] for number in numbers]))
            for number in numbers:
                shared, path = batch.segments[number]
                places[number] = start + np.arange(shared, len(path))
                start += self.rectangles[-1].shape[1]
        self._row = _Selection(np.concatenate([places[number] for number in sorted(places)]))

    def is_row(self, value: object) -> bool:
        """Whether an input has a value for each token, as hidden states and position embeddings do."""
        if isinstance(value, tuple):
            return all(map(self.is_row, value))
        return isinstance(value, Tensor) and value.shape[:2] == (1, self._tokens)

    def packed(self, outputs: Sequence[Any]) -> Any:
        """From a mixer's output for each rectangle. What is not a value a token, such as a last state, is left out."""
        if isinstance(outputs[0], tuple):
            return tuple(map(self.packed, zip(*outputs, strict=True)))
        if not all(map(_Rectangle.holds, self.rectangles, outputs)):
            return None
        flat = [output.flatten(0, 1) for output in outputs]
        return self._row(torch.cat(flat) if len(flat) > 1 else flat[0])[None]


def laid_out(layout: Layout | None) -> AbstractContextManager[None]:
    return holding(_layout, layout)


def current_layout() -> Layout | None:
    return _layout.get()


class Switch:
    """Makes mixers read packed rows, and ordinary ones again."""

    def __init__(self, found: Sequence[nn.Module]) -> None:
        self._mixers = {mixer: mixers.parameter_names(mixer) for mixer in found}
        self._projections = list(dict.fromkeys(layer for mixer in found for layer in mixers.projections(mixer)))

    @contextmanager
    def installed(self) -> Iterator[None]:
        """The block must include the backward pass. Others' hooks see a mixer's row, and a projection's rectangle."""
        with ExitStack() as stack:
            for mixer, names in self._mixers.items():
                stack.callback(_restore_forward, mixer, vars(mixer).get("forward"))
                mixer.forward = partial(_forward, type(mixer).__name__, names, mixer.forward)
            for layer in self._projections:
                stack.enter_context(layer.register_forward_pre_hook(_fold_input))
                stack.enter_context(layer.register_forward_hook(_unfold_output, prepend=True))
            yield


def _restore_forward(mixer: nn.Module, own: Callable[..., Any] | None) -> None:
    del mixer.forward
    if own:
        mixer.forward = own


@dataclass
class _Call:
    """A mixer at work on one rectangle."""

    rectangle: _Rectangle
    inputs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each as the mixer got it, and folded. Several projections read the same, and need only one copy."""
    is_folded: bool = False
    """Whether the projection that is running got a folded input."""

    def unfolded(self, row: Tensor) -> Tensor:
        folded = self.rectangle.take(row[0])
        self.inputs.append((self.rectangle.unfolded(folded), folded))
        return self.inputs[-1][0]


def _forward(kind: str, names: list[str], forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    layout = _layout.get()
    if layout is None:
        raise RunError(f"a {kind} was run apart from its packed row. Set train.packing=off.")
    given = {**dict(zip(names[: len(arguments)], arguments, strict=True)), **options}
    masks = [name for name in given if "mask" in name]
    if not all(_is_for_padding(given[name]) for name in masks):
        raise Unsupported(f"its {kind} takes attention's mask")
    given |= dict.fromkeys(masks)  # Padding on the right needs none.
    rows = {name: _each(attention.read, value) for name, value in given.items() if layout.is_row(value)}
    outputs = []
    for rectangle in layout.rectangles:
        call = _Call(rectangle)
        inputs = given | {name: _each(call.unfolded, value) for name, value in rows.items()}
        positional = [inputs.pop(name) for name in names[: len(arguments)]]
        with holding(_call, call):
            outputs.append(forward(*positional, **inputs))
    return layout.packed(outputs)


def _is_for_padding(mask: object) -> bool:
    """Attention's mask may also hold a window, whose loss no short probe would show."""
    return mask is None or (isinstance(mask, Tensor) and mask.ndim < 4)


def _each(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    return tuple(_each(change, item) for item in value) if isinstance(value, tuple) else change(value)


def _fold_input(layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    call = _call.get()
    if call is None:
        return None
    call.is_folded = len(arguments) == 1 and call.rectangle.holds(arguments[0])
    if not call.is_folded:
        return None
    known = [folded for unfolded, folded in call.inputs if unfolded is arguments[0]]
    return (known[0] if known else call.rectangle.folded(arguments[0]),)


def _unfold_output(layer: nn.Module, arguments: object, output: Tensor) -> Tensor | None:
    call = _call.get()
    return call.rectangle.unfolded(output) if call and call.is_folded else None
