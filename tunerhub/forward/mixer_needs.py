"""The memory that a hybrid's mixers take, beside their projections' inputs and adapters.

What they keep differs tenfold between families, and between transformers' releases. So one of each shape is run on
tensors without values, and what that allocates is counted.
"""

import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tunerhub.distributed.sharded import whole_shape
from tunerhub.forward import mixers

_FEWEST_TOKENS = 64
# A model's code imports whichever of these it uses and finds.
_FUSED_SCANS = ("fla", "mamba_ssm")
# What is kept and the peak, in multiples of the projections' outputs, where they can't be counted. The first pair is
# calculated from the tensors that a fused delta rule needs. The second is about that of transformers' own delta rule.
_FUSED, _UNKNOWN = (2.5, 5.5), (20, 25)


class MixerNeeds(NamedTuple):
    """In bytes for each token of a pass's rectangles."""

    kept: float = 0
    """By all the mixers, for the backward pass."""
    working: float = 0
    """What one's backward pass takes on top of that."""
    alone: float = 0
    """The peak of one that is run again."""


def estimate(found: Sequence[nn.Module], hidden: int, dtype: torch.dtype, device: torch.device) -> MixerNeeds:
    is_fused = device.type == "cuda" and any(map(sys.modules.get, _FUSED_SCANS))
    counts = Counter(map(_shape, found))
    one_of_each = {_shape(mixer): mixer for mixer in found}
    each = {shape: _of_one(mixer, hidden, dtype, is_fused) for shape, mixer in one_of_each.items()}
    return MixerNeeds(
        kept=sum(one.kept * counts[shape] for shape, one in each.items()),
        working=max((one.working for one in each.values()), default=0),
        alone=max((one.alone for one in each.values()), default=0),
    )


def _shape(mixer: nn.Module) -> tuple[Any, ...]:
    return type(mixer), *(layer.out_features for layer in mixers.projections(mixer))


def _of_one(mixer: nn.Module, hidden: int, dtype: torch.dtype, is_fused: bool) -> MixerNeeds:
    outputs = (sum(layer.out_features for layer in mixers.projections(mixer)) or hidden) * dtype.itemsize
    kept, peak = (outputs * times for times in (_FUSED if is_fused else _UNKNOWN))
    if not is_fused:
        with suppress(Exception):  # A kernel, or whatever else in a model's code needs values.
            kept, peak = _traced(_without_values(mixer, dtype), hidden, dtype)
    return MixerNeeds(kept, peak - kept, peak)


def _traced(mixer: nn.Module, hidden: int, dtype: torch.dtype) -> tuple[float, float]:
    """For each token, the bytes that are held after the forward pass, and the most until the backward pass ends."""
    tokens = max(_FEWEST_TOKENS, getattr(mixer, "chunk_size", 0))
    states = torch.empty(1, tokens, hidden, dtype=dtype, device="meta", requires_grad=True)
    _, *others = inspect.signature(mixer.forward).parameters.values()
    required = [one.name for one in others if one.default is one.empty and one.kind == one.POSITIONAL_OR_KEYWORD]
    with torch.enable_grad(), _NoKernels(), _Allocations() as allocations:
        output = mixer(states, **dict.fromkeys(required))
        total = (output[0] if isinstance(output, tuple) else output).sum()
        del output
        kept = allocations.alive
        total.backward()
    return kept / tokens, allocations.peak / tokens


def _without_values(module: Any, dtype: torch.dtype) -> nn.Module:
    """A copy without hooks or adapters, whose projections don't train. Its weights may be sharded or quantised."""
    if mixers.is_projection(module):
        return nn.Linear(module.in_features, module.out_features, device="meta", dtype=dtype).requires_grad_(False)
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    left_out = {*vars(copy), "forward", "_hf_hook"}  # accelerate's hook would put real weights on a real device.
    vars(copy).update({name: value for name, value in vars(module).items() if name not in left_out})
    for name, weight in module._parameters.items():  # The public lists leave out a bias that is None.
        if weight is not None:
            weight = nn.Parameter(torch.empty(whole_shape(weight), dtype=dtype, device="meta"), weight.requires_grad)
        copy.register_parameter(name, weight)
    for name, buffer in module.named_buffers(recurse=False):
        copy.register_buffer(name, buffer.to("meta", dtype if buffer.is_floating_point() else None))
    for name, child in module.named_children():
        copy.add_module(name, _without_values(child, dtype))
    return copy.train()


class _NoKernels(TorchFunctionMode):
    """A tensor without values has the address 0, which Triton would hand to the GPU."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is Tensor.data_ptr:
            raise NotImplementedError("a kernel asked for a tensor's address")
        return function(*arguments, **options or {})


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        self._known.update(_storages(arguments))  # So that a view of a weight is not taken for new.
        result = function(*arguments, **options or {})
        for storage in _storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


def _storages(value: Any) -> list[torch.UntypedStorage]:
    if isinstance(value, list | tuple):
        return [storage for item in value for storage in _storages(item)]
    return [value.untyped_storage()] if isinstance(value, Tensor) else []
