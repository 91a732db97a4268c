"""What the loop needs of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunerhub.data.packing import Batch
from tunerhub.optim.optimizers import Optimizer
from tunerhub.trainers.base import Objective, Output


class Stepped(NamedTuple):
    lr: float
    grad_norm: float
    """Before clipping. If it isn't finite, nothing was updated."""


class Engine(ABC):
    """Exists before the model is loaded, so that it can decide how that happens."""

    device: torch.device
    dtype: torch.dtype
    """The precision of the computation."""
    rank: int = 0

    @abstractmethod
    def prepare(
        self, objective: Objective, weights: dict[str, Tensor], optimizer: Optimizer, max_grad_norm: float | None
    ) -> None:
        """Take charge of the model. `weights` are the tensors that a checkpoint holds, by name."""

    @abstractmethod
    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        """Surrounds one micro-batch's forward and backward passes."""

    @abstractmethod
    def forward(self, batch: Batch) -> Output: ...

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add to the gradients, in fp32."""

    @abstractmethod
    def step(self, factor: float) -> Stepped:
        """Update the weights at this share of the peak rate, unless a gradient is not finite. Clears the gradients."""

    @abstractmethod
    def back_off(self) -> bool:
        """After gradients overflowed: whether another try at the same update could succeed."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors by name, one at a time."""

    @abstractmethod
    def load_weights(self, saved: Mapping[str, Tensor]) -> None: ...

    @abstractmethod
    def optimizer_state(self) -> Iterator[tuple[str, Any]]:
        """Tensors, one at a time, and JSON values. A parameter's are named `parameter/key`."""

    @abstractmethod
    def load_optimizer_state(self, saved: Mapping[str, Any]) -> None: ...
