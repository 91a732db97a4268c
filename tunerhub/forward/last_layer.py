"""The last layer's output projection and MLP, run only at the positions that are read.

No attention comes after them, so what they make at the others reaches nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from tunerhub.data.packing import Batch
from tunerhub.forward.attention import holding
from tunerhub.models import parts
from tunerhub.models.placement import sent


@dataclass(frozen=True)
class LastLayer:
    modules: Sequence[nn.Module]
    filler: float = 0.0
    """Their output at the other positions. The probe puts NaN there, which shows wherever it reaches."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Surrounds any number of passes. Others' hooks get the whole row."""
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(module.register_forward_pre_hook(_narrow))
                stack.enter_context(module.register_forward_hook(partial(_widen, self.filler), prepend=True))
            yield


def find(model: Any) -> LastLayer | None:
    """By the usual names. Experts are left alone, since a router's loss and its statistics count every token."""
    text = parts.language_model(parts.without_adapter(model))
    layers = [module for module in model.modules() if module in text and "mlp" in module._modules]
    if not layers:
        return None
    projection = getattr(getattr(layers[-1], "self_attn", None), "o_proj", None)
    mlp = None if parts.expert_blocks(layers[-1]) else layers[-1].mlp
    found = [module for module in (projection, mlp) if module is not None]
    return LastLayer(found) if found else None


class Positions:
    """Those of a packed row that predict a target."""

    def __init__(self, batch: Batch) -> None:
        self.row_length = batch.size
        self.on = cache(partial(sent, np.unique(batch.predictors)))


_positions: ContextVar[Positions | None] = ContextVar("positions", default=None)


def narrowed_to(positions: Positions | None) -> AbstractContextManager[None]:
    """Surrounds one forward pass, in the thread that makes it."""
    return holding(_positions, positions)


def current_positions() -> Positions | None:
    return _positions.get()


def _narrow(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    positions = _positions.get()
    if positions is None:
        return None
    [states] = arguments
    return (states.index_select(1, positions.on(states.device)),)


def _widen(filler: float, module: nn.Module, arguments: object, output: Tensor) -> Tensor | None:
    positions = _positions.get()
    if positions is None:
        return None
    row = output.new_full((1, positions.row_length, output.shape[-1]), filler)
    return row.index_copy_(1, positions.on(output.device), output)
