"""Passes side by side on a CPU, each on one core.

When cores share each operation they wait for each other, and for Python, thousands of times a pass. A lane waits once.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tunerhub.engines.base import Engine

Item = TypeVar("Item")
Value = TypeVar("Value")

# A pass holds Python's lock for about a tenth of its time.
MOST_LANES = 4
# Each lane has gradients of its own.
MOST_TRAINED = 2**26
_STATELESS = ("tunerhub.", "torch.", "transformers.", "peft.", "bitsandbytes.")


def offered(model: nn.Module, device: torch.device) -> int:
    threads = torch.get_num_threads()
    trained = sum(one.numel() for one in model.parameters() if one.requires_grad)
    return threads if device.type == "cpu" and threads <= MOST_LANES and trained <= MOST_TRAINED else 1


def are_safe(engine: Engine) -> bool:
    """A plugin's module, hook or loss may keep state from one call to the next, and so may an int8 layer."""
    parts: list[Any] = [engine.objective.trainer, *engine.objective.modules()]
    return not any(map(_is_changed, [*parts, *engine.objective.parameters()])) and all(
        type(part).__module__.startswith(_STATELESS) and type(part).__name__ != "Linear8bitLt" for part in parts
    )


def _is_changed(part: object) -> bool:
    """torch has no public way to ask for a module's hooks."""
    if isinstance(part, Tensor):
        return bool(part._backward_hooks or part._post_accumulate_grad_hooks)
    names = ("forward", "loss", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(map(vars(part).get, names))


class Gradients:
    """One lane's sums. They are added in the lanes' order, so the result doesn't depend on which is faster."""

    def __init__(self, leaves: Sequence[Tensor], scale: float) -> None:
        self.leaves, self.scale = leaves, scale
        self.sums: dict[Tensor, Tensor] = {}

    def backward(self, loss: Tensor) -> None:
        found = torch.autograd.grad(loss * self.scale, self.leaves, allow_unused=True)
        for leaf, gradient in zip(self.leaves, found, strict=True):
            if gradient is not None:
                self.sums[leaf] = self.sums[leaf].add_(gradient) if leaf in self.sums else _own(gradient, leaf)

    def hand_over(self) -> None:
        for leaf, gradient in self.sums.items():
            leaf.grad = gradient if leaf.grad is None else leaf.grad.add_(gradient)


def _own(gradient: Tensor, leaf: Tensor) -> Tensor:
    """autograd may give two leaves one tensor, or give it other strides, which a fused optimizer would misread."""
    return torch.empty_like(leaf).copy_(gradient)


def side_by_side(lanes: Sequence[Sequence[Item]], work: Callable[[int, Item], Value]) -> list[Value]:
    """`work(lane's number, item)` for each item, in order within a lane. The first lane is the caller's thread."""
    threads, with_gradients, failed = torch.get_num_threads(), torch.is_grad_enabled(), threading.Event()

    def run(number: int) -> list[Value]:
        torch.get_num_threads()  # A new thread's first use of torch takes on the count that was set last.
        torch.set_num_threads(1)
        try:
            with torch.set_grad_enabled(with_gradients):
                return [work(number, item) for item in lanes[number] if not failed.is_set()]
        except BaseException:
            failed.set()
            raise

    try:
        with ThreadPoolExecutor(len(lanes) - 1, "lane") as pool:
            others = [pool.submit(run, number) for number in range(1, len(lanes))]
            return [*run(0), *(value for other in others for value in other.result())]
    finally:
        torch.set_num_threads(threads)
