"""The output head, applied only to the positions that have a target, a chunk at a time."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tunerhub.distributed import ranks
from tunerhub.distributed.sharded import is_sharded
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.readout import Readout

# On a CPU a chunk stays under the 32 MB past which glibc maps fresh pages for each one.
CHUNK_LOGITS = {"cpu": 7 * 2**20}
ACCELERATOR_CHUNK_LOGITS = 2**27


@dataclass(frozen=True)
class Head:
    layer: nn.Module
    vocabulary: int
    scale: float = 1.0
    cap: float | None = None

    def finish(self, raw: Tensor) -> Tensor:
        """What the model does to its head's output."""
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden, *self._of_trained_rows(hidden))

    def scores(self, hidden: Tensor, targets: Tensor, readout: Readout, inputs: Sequence[Tensor]) -> Tensor:
        """What the readout gives for the head's logits."""
        size = max(1, int(chunk_logits(hidden.device) * readout.chunk_share) // self.vocabulary)
        count = math.ceil(len(targets) / size)
        layer, _, _ = _trained_rows(self.layer)
        if any(is_sharded(weight) for part in layer.children() for weight in part.parameters()):
            count = max(ranks.gather(count))  # Under ZeRO-3, all ranks must call an adapter's parts equally often.
        chunks = zip(*(tensor.tensor_split(count) for tensor in (hidden, targets, *inputs)), strict=True)
        return torch.cat([self._chunk(readout, *chunk) for chunk in chunks])

    def _chunk(self, readout: Readout, hidden: Tensor, targets: Tensor, *inputs: Tensor) -> Tensor:
        def score(*states: Tensor) -> Tensor:
            return readout.read(self._logits(*states), targets, inputs, once=True)

        states = [hidden, *self._of_trained_rows(hidden)]
        if not torch.is_grad_enabled():
            return score(*states)
        layer, _, _ = _trained_rows(self.layer)
        if any(parameter.requires_grad for parameter in layer.parameters()):
            return checkpoint(score, *states, use_reentrant=False)
        return _differentiated_now(score, states)

    def _logits(self, hidden: Tensor, replaced: Tensor | None = None) -> Tensor:
        layer, ids, _ = _trained_rows(self.layer)
        raw = layer.forward(hidden)  # Past ZeRO-3's hooks, which every rank would have to run equally often.
        if replaced is not None:
            raw[:, ids] = replaced.to(raw.dtype)
        # A readout may overwrite the logits, and another kind of head may need its output for its gradient.
        return self.finish(raw.to(torch.float32, copy=type(layer) is not nn.Linear))

    def _of_trained_rows(self, hidden: Tensor) -> list[Tensor]:
        """The output of the rows that train in place of the layer's own, if any do."""
        layer, ids, rows = _trained_rows(self.layer)
        if rows is None:
            return []
        bias = None if layer.bias is None else layer.bias[ids]
        return [functional.linear(hidden, rows.to(hidden.dtype), bias)]


def chunk_logits(device: torch.device) -> int:
    return CHUNK_LOGITS.get(device.type, ACCELERATOR_CHUNK_LOGITS)


def _differentiated_now(score: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
    """Keep only the inputs' gradients, so that logits are neither stored nor computed twice.

    A token's score depends only on its own row of each input, so the gradient of the sum holds each token's own
    gradient, and that serves whatever loss is built on the scores later.
    """
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    scores = score(*leaves)
    by_token = torch.autograd.grad(scores[:, 0].sum(), leaves)
    return _Linearised.apply(scores.detach(), by_token, *inputs)


class _Linearised(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, by_token: tuple[Tensor, ...], *inputs: Tensor) -> Tensor:
        context.save_for_backward(*by_token)
        return scores.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradients[0][:, :1].to(saved.device) * saved for saved in context.saved_tensors)


def _trained_rows(layer: Any) -> tuple[Any, list[int], Tensor | None]:
    """A head's frozen layer, and the ids and weights of the rows that train in place of its own.

    This reads peft's internals, because its own forward copies the whole matrix, and takes its gradient, each call.
    """
    if not isinstance(layer, TrainableTokensWrapper):
        return layer, [], None
    adapter = layer.token_adapter
    if adapter.disable_adapters or len(adapter.active_adapters) != 1:
        return layer, [], None
    name = adapter.active_adapters[0]
    return adapter.base_layer, adapter.token_indices[name], adapter.trainable_tokens_delta[name]


@contextmanager
def intercepted(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Collect what the model passes to its head, and leave the head a single token to work on."""
    seen: list[Tensor] = []
    thread = threading.get_ident()

    def take(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if threading.get_ident() != thread:  # Another thread's pass.
            return None
        seen.append(arguments[0])
        return (arguments[0][..., :1, :].detach(),)

    with layer.register_forward_pre_hook(take, prepend=True):
        yield seen


@torch.no_grad()
def measure(layer: nn.Module | None, logits_of: Callable[[], Tensor]) -> Head:
    """Learn what the model does after its head, by putting known values in place of the head's output.

    Real logits are often too small to show a soft cap, and each architecture names its scale differently.
    """
    if layer is None:
        raise Unsupported("it has no separate head")
    fed: list[Tensor] = []

    def replace(module: nn.Module, arguments: object, output: Tensor) -> Tensor:
        values = torch.linspace(-200, 200, output.shape[-1], device=output.device)
        values[:2] = torch.tensor([2.0**-10, 2.0**40])
        fed.append(values)
        return values.expand(output.shape).clone()

    with layer.register_forward_hook(replace):
        logits = logits_of()[0, -1].float()
    if len(fed) != 1 or fed[0].shape != logits.shape:
        raise Unsupported("its logits are not the output of one call of its head")
    values = fed[0].to(logits.device)
    scale, ceiling = float(logits[0] / values[0]), float(logits[1])
    head = Head(layer, len(logits), scale, ceiling if ceiling < scale * 2**39 else None)
    if not torch.allclose(head.finish(values), logits, rtol=1e-5, atol=1e-6):
        raise Unsupported("it does more to its logits than scale and cap them")
    return head
