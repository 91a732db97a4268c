"""How an engine gives its tensors to a checkpoint and takes them back: each rank its own pieces, in place."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Piece:
    """What one rank holds of a tensor: a run of its values, counted row after row.

    Two ranks' pieces of a tensor are either copies of each other or have no value in common.
    """

    shape: torch.Size
    """The whole tensor's."""
    start: int
    values: Tensor
    """The engine's own memory, since a resume writes to it. Of any shape, on any device, and perhaps empty."""
    saved_as: torch.dtype | None = None
    """If the checkpoint is to have it in another precision."""

    @classmethod
    def whole(cls, tensor: Tensor) -> "Piece":
        return cls(tensor.shape, 0, tensor.detach())

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.values.numel())


class Stored(Protocol):
    """A checkpoint's weights or optimizer state, by name."""

    @property
    def outline(self) -> Mapping[str, Any]:
        """JSON values and tensors of no dimensions as they are. Other tensors are on the meta device."""

    def fill(self, pieces: Mapping[str, Piece]) -> None:
        """Read the stored values into these pieces. All ranks call it together, with the same names."""


def has_dimensions(value: object) -> bool:
    """Unlike a counter, such a value of an optimizer's is cut up with its weight."""
    return isinstance(value, Tensor) and value.ndim > 0


def of_optimizer(
    optimizer: torch.optim.Optimizer, trained: Mapping[str, nn.Parameter], piece: Callable[[Tensor], Piece]
) -> Iterator[tuple[str, Any]]:
    """The state of an optimizer that holds the model's own parameters."""
    for name, parameter in trained.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            yield f"{name}/{key}", piece(value) if isinstance(value, Tensor) else value


def load_optimizer(
    optimizer: torch.optim.Optimizer,
    trained: Mapping[str, nn.Parameter],
    piece: Callable[[Tensor], Piece],
    saved: Stored,
) -> None:
    """The state is made where its weights are and cut as they are, and then read in place."""
    in_order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = {parameter: number for number, parameter in enumerate(in_order)}
    optimizer.state.clear()
    state: dict[int, dict[str, Any]] = defaultdict(dict)
    pieces = {}
    for full_name, value in saved.outline.items():
        name, _, key = full_name.rpartition("/")
        if not name:
            continue
        parameter = trained[name]
        if has_dimensions(value):
            value = _room_for(value, parameter)
            pieces[full_name] = piece(value)
        state[numbers[parameter]][key] = value
    saved.fill(pieces)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(state)})


def _room_for(stored: Tensor, parameter: Tensor) -> Tensor:
    if stored.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=stored.dtype, memory_format=torch.contiguous_format)
    return torch.empty_like(stored, device=parameter.device)
