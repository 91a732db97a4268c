"""A prefix that all of an update's examples share, computed once however many passes the rest of them take."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from tunerhub.forward import attention


class SharedPrefix:
    """Its keys and values stand in front of each pass's own. Their gradients add up, and go back through it once.

    So it is with the inputs of a hybrid's mixers.
    """

    def __init__(self) -> None:
        self._states: list[Tensor] = []
        self._copies: list[Tensor] = []

    @property
    def leaves(self) -> list[Tensor]:
        """Where the passes' gradients arrive."""
        return [copy for copy in self._copies if copy.requires_grad]

    def recording(self) -> AbstractContextManager[None]:
        """Surrounds the prefix's own forward pass."""

        def keep(states: Tensor) -> Tensor:
            self._states.append(states)
            self._copies.append(states.detach().requires_grad_(states.requires_grad))
            return states

        return attention.reading(keep)

    def in_front(self) -> AbstractContextManager[None]:
        """Surrounds the forward pass of a micro-batch."""
        copies = iter(self._copies)
        return attention.reading(lambda states: torch.cat([next(copies), states], 1))

    def backward(self) -> None:
        pairs = zip(self._states, self._copies, strict=True)
        gradients = {states: copy.grad for states, copy in pairs if copy.grad is not None}
        if gradients:
            torch.autograd.backward(list(gradients), list(gradients.values()))
