"""Passes side by side on a CPU, each in a thread with one core.

When cores share each operation they wait for each other, and for Python, thousands of times a pass. These wait once.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor, nn

Item = TypeVar("Item")
Value = TypeVar("Value")
Backward = Callable[[Tensor], None]

# A pass holds Python's lock for about a tenth of its time.
MOST_THREADS = 4
# Each thread has gradients of its own.
MOST_TRAINED = 2**26
_STATELESS_PACKAGES = ("tunerhub.", "torch.", "transformers.", "peft.", "bitsandbytes.")
_STATEFUL = {("bitsandbytes", "Linear8bitLt"), ("peft", "ParamWrapper")}


def available(model: nn.Module, device: torch.device) -> int:
    """How many passes may run at once."""
    threads = torch.get_num_threads()
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return threads if device.type == "cpu" and threads <= MOST_THREADS and trained <= MOST_TRAINED else 1


def are_safe(model: nn.Module, trainer: object) -> bool:
    """A plugin's module, hook or loss may keep state from one call to the next, and so do some known layers."""
    if any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in model.parameters()):
        return False
    return all(map(_is_stateless, [trainer, *model.modules()]))


def _is_stateless(part: object) -> bool:
    """torch has no public way to ask for a module's hooks."""
    changes = ("forward", "loss", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    module = type(part).__module__
    is_known = (
        module.startswith(_STATELESS_PACKAGES) and (module.partition(".")[0], type(part).__name__) not in _STATEFUL
    )
    return is_known and not any(map(vars(part).get, changes))


class Gradients:
    """One thread's sums."""

    def __init__(self, leaves: Sequence[Tensor], scale: float) -> None:
        self.leaves = leaves
        self.scale = scale
        self.sums: dict[Tensor, Tensor] = {}

    def backward(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss * self.scale, self.leaves, allow_unused=True)
        for leaf, gradient in zip(self.leaves, gradients, strict=True):
            if gradient is None:
                continue
            if leaf in self.sums:
                self.sums[leaf].add_(gradient)
            else:  # autograd may give two leaves one tensor, or other strides, which a fused optimizer would misread.
                self.sums[leaf] = torch.empty_like(leaf).copy_(gradient)

    def add_to_leaves(self) -> None:
        for leaf, gradient in self.sums.items():
            leaf.grad = gradient if leaf.grad is None else leaf.grad.add_(gradient)


def side_by_side(
    queues: Sequence[Sequence[Item]], run: Callable[[Item, Backward], Value], leaves: Sequence[Tensor], scale: float
) -> list[Value]:
    """`run(item, backward)` for each item, with a thread for each queue. The first is the caller's own.

    Gradients reach the leaves in the queues' order, so the result doesn't depend on which thread is faster.
    """
    cores = torch.get_num_threads()
    with_gradients = torch.is_grad_enabled()
    gradients = [Gradients(leaves, scale) for _ in queues]
    failed = threading.Event()

    def run_queue(number: int) -> list[Value]:
        torch.get_num_threads()  # A new thread's first use of torch takes on the count that was set last.
        torch.set_num_threads(1)
        try:
            with torch.set_grad_enabled(with_gradients):
                return [run(item, gradients[number].backward) for item in queues[number] if not failed.is_set()]
        except BaseException:
            failed.set()
            raise

    try:
        with ThreadPoolExecutor(len(queues) - 1, "passes") as pool:
            others = [pool.submit(run_queue, number) for number in range(1, len(queues))]
            values = [*run_queue(0), *(value for other in others for value in other.result())]
    finally:
        torch.set_num_threads(cores)
    for sums in gradients:
        sums.add_to_leaves()
    return values
