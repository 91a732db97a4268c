"""Making bitsandbytes' frozen int8 layers let go of their inputs.

Their autograd functions hold the input as a plain attribute, where gradient checkpointing can't drop it. Only the
gradient of the weight would need it.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def keeping_no_inputs(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Surrounds any number of passes. Layers are known by name, so that bitsandbytes need not be imported."""
    with ExitStack() as stack:
        for module in modules:
            if type(module).__name__ == "Linear8bitLt" and type(module).__module__.startswith("bitsandbytes."):
                # Ahead of any other hook, which might put a node of its own behind the output.
                stack.enter_context(module.register_forward_hook(_forget_input, prepend=True))
        yield


def _forget_input(layer: Any, arguments: object, output: Tensor) -> None:
    """The attributes are private, but emptying them leaves the forward and backward passes bitsandbytes' own."""
    node: Any = output.grad_fn
    if node is None or layer.weight.requires_grad or not output.numel():
        return
    if node.name() == "MatMul8bitLtBackward":
        node.tensors = (None,) * len(node.tensors)
    elif node.name() == "MatMul8bitFpBackward":  # In training on a CPU or an XPU.
        node.A = None
