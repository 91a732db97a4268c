"""A weight with a low-rank update, which a model's own code multiplies by without the two ever being added."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_PRODUCTS = {"mm", "bmm", "matmul", "__matmul__"}
_GROUPED_PRODUCTS = {"grouped_mm", "_grouped_mm", "grouped_mm_fallback"}
_AS_OF_THE_BASE = {"device", "dim", "dtype", "ndim", "numel", "shape", "size"}
_ALIGNED_BYTES = 16
"""Grouped products take only matrices whose rows are a multiple of this long."""


@dataclass(frozen=True, eq=False)
class Factored:
    """Stands for `base + scale * left @ right`, a matrix or a stack of them.

    Picking from the stack and transposing give another. A product is made with each term apart. Any other operation
    gets the sum. It is no tensor, so that a kernel which reads memory directly can't take the base for the sum.
    """

    base: Tensor
    left: Tensor
    right: Tensor
    scale: float

    def whole(self) -> Tensor:
        return self.base + self.scale * (self.left @ self.right).to(self.base.dtype)

    @property
    def requires_grad(self) -> bool:
        return any(part.requires_grad for part in (self.base, self.left, self.right))

    def transpose(self, first: int, second: int) -> "Factored | Tensor":
        rank = self.base.ndim
        if {first % rank, second % rank} != {rank - 2, rank - 1}:
            return self.whole().transpose(first, second)
        return Factored(self.base.mT, self.right.mT, self.left.mT, self.scale)

    def __getitem__(self, index: Any) -> "Factored | Tensor":
        picks_matrices = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim < 2)
        if self.base.ndim < 3 or not picks_matrices:
            return self.whole()[index]
        return Factored(self.base[index], self.left[index], self.right[index], self.scale)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries look for these to learn what kind of object they have.
            raise AttributeError(name)
        return getattr(self.base if name in _AS_OF_THE_BASE else self.whole(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {key: value for key, value in (kwargs or {}).items() if value is not None}
        name = getattr(function, "__name__", None)
        match args:
            case (Tensor() as rows, Factored() as weight, *bias) if name == "linear":
                low_rank = function(rows, weight.right) * weight.scale
                return function(rows, weight.base, *bias, **options).add_(function(low_rank, weight.left))
            case (Tensor() as rows, Factored() as weight) if name in _GROUPED_PRODUCTS and set(options) == {"offs"}:
                return weight._aligned()._after(rows, lambda first, second: function(first, second, **options))
            case (Tensor() as rows, Factored() as weight) if name in _PRODUCTS and not options:
                return weight._after(rows, function)
            case (Factored() as weight, Tensor() as columns) if name in _PRODUCTS and not options:
                low_rank = function(weight.right, columns) * weight.scale
                return function(weight.base, columns).add_(function(weight.left, low_rank))
        args, kwargs = tree_map_only(Factored, Factored.whole, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _after(self, rows: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return multiply(rows, self.base).add_(multiply(multiply(rows, self.left) * self.scale, self.right))

    def _aligned(self) -> "Factored":
        """With zeros added to the rank, and each matrix in one piece of memory."""
        left, right = self.left, self.right
        missing = -left.shape[-1] % (_ALIGNED_BYTES // left.itemsize)
        if missing:
            left, right = functional.pad(left, (0, missing)), functional.pad(right, (0, 0, 0, missing))
        left, right = (part if part.mT.is_contiguous() else part.contiguous() for part in (left, right))
        return Factored(self.base, left, right, self.scale)


def admit_to_linear() -> None:
    """ZeRO-3 replaces `functional.linear` for good, by a function that takes only tensors. torch's own is private."""
    stock, current = torch._C._nn.linear, functional.linear
    if current is stock or current.__module__ == __name__:
        return

    def linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        return (stock if isinstance(weight, Factored) else current)(input, weight, bias)

    functional.linear = linear
