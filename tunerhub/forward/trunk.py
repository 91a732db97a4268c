"""A prefix that all of an update's examples share, computed once however many passes the rest of them take."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from tunerhub.forward import attention


class Trunk:
    """Its keys and values stand in front of each pass's own. Their gradients add up, and go back through it once."""

    def __init__(self, forward: Callable[[], object]) -> None:
        self._made: list[Tensor] = []
        with attention.reading(self._keep):
            forward()
        self._copies = [one.detach().requires_grad_(one.requires_grad) for one in self._made]
        self.leaves = [one for one in self._copies if one.requires_grad]

    def _keep(self, states: Tensor) -> Tensor:
        self._made.append(states)
        return states

    def in_front(self) -> AbstractContextManager[None]:
        """Surrounds one forward pass."""
        copies = iter(self._copies)
        return attention.reading(lambda states: torch.cat([next(copies), states], 1))

    def backward(self) -> None:
        pairs = zip(self._made, self._copies, strict=True)
        if used := {made: copy.grad for made, copy in pairs if copy.grad is not None}:
            torch.autograd.backward(list(used), list(used.values()))
