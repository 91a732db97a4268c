"""Liger's fused kernels in place of a model's norms, rotary embeddings and gated activations.

Liger's own patches go by a model's name. Here a kernel takes an operation's place only once it has given the same
values and gradients as the model's own code, so a model with a norm or a rotation of its own keeps that.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tunerhub.distributed import ranks
from tunerhub.errors import RunError, cause
from tunerhub.forward import activations
from tunerhub.forward.replacing import replaced
from tunerhub.models import parts
from tunerhub.models.placement import is_out_of_memory

DEVICES = ("cuda",)
# The largest relative difference that rounding explains, in one operation.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 0.004, torch.bfloat16: 0.03}
Operation = Callable[..., Any]


def kernels_for(model: Any) -> list["Kernel"]:
    """Those that the model has a use for, untried. None unless every rank has Liger."""
    device = next(model.get_input_embeddings().parameters()).device
    if device.type not in DEVICES or not all(ranks.gather(find_spec("liger_kernel") is not None)):
        return []
    text = parts.language_model(parts.without_adapter(model))
    kernels = (kind([module for module in model.modules() if module in text]) for kind in (Norms, Rotations, Gates))
    return [kernel for kernel in kernels if kernel.places]


def _function(name: str) -> Operation:
    return getattr(import_module("liger_kernel.ops"), name).apply


class Kernel(ABC):
    name: ClassVar[str]
    scales: ClassVar[Sequence[float]] = (1.0,)
    """Of the random inputs that it is tried on."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.places = self._find(modules)
        self.why_unused = "it doesn't call its own as Liger's are called"
        self._chosen: dict[Hashable, Operation | None] = {}

    @abstractmethod
    def _find(self, modules: Sequence[nn.Module]) -> list[Any]:
        """Where the operation is."""

    @abstractmethod
    def installed(self) -> AbstractContextManager[None]:
        """The block must include the backward pass."""

    @property
    def is_used(self) -> bool:
        return any(self._chosen.values())

    def _proved(
        self,
        place: Hashable,
        stock: Operation,
        candidates: Sequence[Operation],
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor] = (),
    ) -> Operation | None:
        """The first that agrees with `stock`. That is found out once for each place and kind of input."""
        key = (place, *((tensor.dtype, tensor.shape[-1]) for tensor in inputs))
        if key not in self._chosen:
            self._chosen[key] = None
            try:
                agreeing = (fused for fused in candidates if _agree(stock, fused, inputs, weights, self.scales))
                self._chosen[key] = next(agreeing, None)
                self.why_unused = "its own give other values"
            except Exception as error:  # Triton compiles a kernel at its first call, and has errors of its own.
                if is_out_of_memory(error):
                    raise
                self.why_unused = f"the kernel failed ({cause(error)})"
        return self._chosen[key]


class Norms(Kernel):
    name = "norms"
    scales = (1.0, 1e-3)  # Only small values show where epsilon goes.

    def _find(self, modules: Sequence[nn.Module]) -> list[Any]:
        norms = (module for module in modules if type(module).__name__.endswith("RMSNorm"))
        return [norm for norm in norms if norm._parameters.get("weight") is not None and _epsilon(norm)]

    def installed(self) -> AbstractContextManager[None]:
        return replaced({norm: partial(self._forward, norm) for norm in self.places})

    def _forward(self, norm: Any, *arguments: Any, **options: Any) -> Any:
        stock = partial(type(norm).forward, norm)
        if options or len(arguments) != 1 or arguments[0].dtype != norm.weight.dtype:
            return stock(*arguments, **options)
        # Llama's, and Gemma's, whose weights are one less than what they multiply by.
        candidates = [partial(_normed, norm, 0.0, "llama"), partial(_normed, norm, 1.0, "gemma")]
        fused = self._proved(norm, stock, candidates, arguments, [norm.weight])
        # Liger keeps the input as it is, so the output need not be kept too.
        return activations.cheap(fused, *arguments) if fused else stock(*arguments)


def _epsilon(norm: nn.Module) -> float | None:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


def _normed(norm: Any, offset: float, casting: str, hidden: Tensor) -> Tensor:
    in_place = False  # A residual connection may have the same gradient.
    return _function("LigerRMSNormFunction")(hidden, norm.weight, _epsilon(norm), offset, casting, in_place)


class Rotations(Kernel):
    name = "rotary embeddings"
    _FUNCTION = "apply_rotary_pos_emb"

    def _find(self, modules: Sequence[nn.Module]) -> list[Any]:
        """transformers has a function for it in each model's source file."""
        files = dict.fromkeys(map(inspect.getmodule, dict.fromkeys(map(type, modules))))
        return [file for file in files if hasattr(file, self._FUNCTION)]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for file in self.places:
                stock = getattr(file, self._FUNCTION)
                stack.callback(setattr, file, self._FUNCTION, stock)
                setattr(file, self._FUNCTION, partial(self._rotate, stock))
            yield

    def _rotate(self, stock: Operation, *arguments: Any, **options: Any) -> Any:
        if options or [getattr(tensor, "ndim", None) for tensor in arguments] != [4, 4, 3, 3]:
            return stock(*arguments, **options)
        query, key, cos, sin = arguments
        if cos.requires_grad or not (1, query.shape[2]) == (1, key.shape[2]) == cos.shape[:2]:
            return stock(*arguments)
        fused = partial(_rotated, cos=cos, sin=sin)
        proved = self._proved((stock, cos.shape[2]), lambda q, k: stock(q, k, cos, sin), [fused], (query, key))
        return fused(query, key) if proved else stock(*arguments)


def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Liger's usual kernel would overwrite its inputs, which may be a norm's output that is to be made again."""
    by_token = query.transpose(1, 2), key.transpose(1, 2)
    rotated = _function("LigerStridedRopeFunction")(*by_token, cos[0], sin[0], cos.shape[2], 1)
    return tuple(states.transpose(1, 2) for states in rotated)


class Gates(Kernel):
    """An MLP keeps its own code, with any clamp or scale in it. Only its activation waits for the other factor."""

    name = "gated activations"
    _FUNCTIONS: ClassVar = {
        **dict.fromkeys(("SiLU", "SiLUActivation"), "LigerSiLUMulFunction"),
        "GELUTanh": "LigerGELUMulFunction",
    }

    def _find(self, modules: Sequence[nn.Module]) -> list[Any]:
        mlps = (module for module in modules if "down_proj" in module._modules)
        return [part for mlp in mlps for part in mlp.children() if type(part).__name__ in self._FUNCTIONS]

    def installed(self) -> AbstractContextManager[None]:
        return replaced({activation: partial(_Factor, self._product, activation) for activation in self.places})

    def _product(self, activation: nn.Module, gate: Tensor, up: Any) -> Tensor:
        def stock(gate: Tensor, up: Any) -> Tensor:
            return type(activation).forward(activation, gate) * up

        if not (isinstance(up, Tensor) and (up.shape, up.dtype) == (gate.shape, gate.dtype) and gate.numel()):
            return stock(gate, up)
        name = self._FUNCTIONS[type(activation).__name__]
        fused = self._proved(name, stock, [partial(_gated, name)], (gate, up))
        return activations.cheap(fused, gate, up) if fused else stock(gate, up)


class _Factor:
    """An activation's output that is not yet computed. Any use but a product fails, which the probe then sees."""

    def __init__(self, product: Callable[..., Tensor], activation: nn.Module, gate: Tensor) -> None:
        self._times = partial(product, activation, gate)

    def __mul__(self, other: object) -> Tensor:
        return self._times(other)

    __rmul__ = __mul__


def _gated(name: str, gate: Tensor, up: Tensor) -> Tensor:
    product = _function(name)(gate, up)
    has_run = False

    def only_once(gradients: object) -> None:
        """Liger's backward pass overwrites the two factors, unknown to autograd."""
        nonlocal has_run
        if has_run:
            raise RunError("Liger's kernels allow one backward pass for each forward pass. Set train.liger=false.")
        has_run = True

    if product.grad_fn:
        product.grad_fn.register_prehook(only_once)
    return product


def _agree(
    stock: Operation, fused: Operation, like: Sequence[Tensor], weights: Sequence[Tensor], scales: Sequence[float]
) -> bool:
    """In their outputs and gradients, on random inputs. The real ones may be too small to show a difference."""

    def results(operation: Operation, scale: float) -> list[Tensor]:
        random = torch.Generator().manual_seed(0)
        inputs = [(torch.randn(each.shape, generator=random) * scale).to(each).requires_grad_() for each in like]
        made = operation(*inputs)
        outputs = list(made) if isinstance(made, tuple) else [made]
        directions = [torch.randn(output.shape, generator=random).to(output) for output in outputs]
        leaves = [*inputs, *(weight for weight in weights if weight.requires_grad)]
        return [tensor.detach().float() for tensor in (*outputs, *torch.autograd.grad(outputs, leaves, directions))]

    tolerance = max(_TOLERANCE[tensor.dtype] for tensor in like)
    with activations.kept_as_usual():
        pairs = [pair for scale in scales for pair in zip(results(stock, scale), results(fused, scale), strict=True)]
    return all(bool((actual - expected).norm() <= tolerance * expected.norm()) for expected, actual in pairs)
