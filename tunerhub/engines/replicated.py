"""Each rank holds the whole model: one process, or data-parallel training in several."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from tunerhub.distributed import ranks
from tunerhub.engines import pieces
from tunerhub.engines.base import Engine, Rates, Stepped
from tunerhub.engines.footprint import trained_as
from tunerhub.models import parts
from tunerhub.optim.optimizers import Optimizer
from tunerhub.tuners.base import Tuner

BUCKET_VALUES = 1 << 23
_FUSABLE = (torch.optim.AdamW, torch.optim.Adam)


class Replicated(Engine):
    """Gradients are summed once an update, so ranks may make any number of passes and leave any weight unused.

    Precision is torch's autocast, since accelerate's own is fixed for the life of a process, as in a notebook.
    """

    @property
    def name(self) -> str:  # type: ignore[override]
        return "DDP" if ranks.size() > 1 else "one process"

    def prepare(self, model: Any, tuner: Tuner, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        super().prepare(model, tuner, optimizer, max_grad_norm)
        for parameter in self.trained.values():
            parameter.data = parameter.data.to(trained_as(parameter.dtype, optimizer, self.dtype))
            parameter.grad = None
            if ranks.size() > 1:
                distributed.broadcast(parameter.data, 0, ranks.group_for(self.device))
        self.optimizer = self.build_optimizer(optimizer)
        self.max_grad_norm = max_grad_norm
        # An expert that got no token has a gradient of zero, as it has under ZeRO and where experts share a tensor.
        blocks = parts.expert_blocks(model)
        self._experts = [weight for block in blocks for weight in block.parameters() if weight.requires_grad]
        # torch's fused optimizers take GradScaler's `found_inf`, and leave out an update without asking the host.
        self._skips_on_device = type(self.optimizer) in _FUSABLE and bool(self.optimizer.defaults["fused"])
        self._rates = Rates(self.optimizer)

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale).backward()

    def step(self, factor: float) -> Stepped:
        for parameter in self._experts:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if ranks.size() > 1:
            self._sum_gradients()
        gradients = [parameter.grad for parameter in self.trained.values() if parameter.grad is not None]
        if self.loss_scale != 1 and gradients:
            torch._foreach_div_(gradients, self.loss_scale)
        norm = _norm(gradients)
        rate = self._rates.set(factor)
        if self._skips_on_device:
            self.optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        if self._skips_on_device or norm.isfinite():
            if self.max_grad_norm is not None:
                nn.utils.clip_grads_with_norm_(self.trained.values(), self.max_grad_norm, norm)
            self.optimizer.step()
        self.forget_gradients()
        grad_norm = float(norm)  # Only here does the host wait, with the whole update queued.
        if math.isfinite(grad_norm):
            self.count_update()
        return Stepped(rate, grad_norm)

    def optimizer_state(self) -> Iterator[tuple[str, Any]]:
        yield from super().optimizer_state()
        yield from pieces.of_optimizer(self.optimizer, self.trained, self.piece)

    def load_optimizer_state(self, saved: pieces.Stored) -> None:
        super().load_optimizer_state(saved)
        pieces.load_optimizer(self.optimizer, self.trained, self.piece, saved)

    def _sum_gradients(self) -> None:
        """A weight that no rank used keeps no gradient, as in one process."""
        parameters = list(self.trained.values())
        unused = {number for number, parameter in enumerate(parameters) if parameter.grad is None}
        unused = unused.intersection(*ranks.gather(unused))  # Between the hosts, so that none waits for its device.
        buckets: list[list[Tensor]] = []
        size = BUCKET_VALUES
        for number, parameter in enumerate(parameters):
            if number in unused:
                continue
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
            size += parameter.numel()
            if size > BUCKET_VALUES:
                buckets.append([])
                size = parameter.numel()
            buckets[-1].append(parameter.grad.view(-1))
        for bucket in buckets:
            flat = (torch.cat(bucket) if len(bucket) > 1 else bucket[0]).float()
            distributed.all_reduce(flat, group=ranks.group_for(self.device))
            for gradient, summed in zip(bucket, flat.split([len(part) for part in bucket]), strict=True):
                gradient.copy_(summed)


def _norm(gradients: list[Tensor]) -> Tensor:
    """In fp32. torch would round the norm of each bf16 gradient to three digits."""
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return nn.utils.get_total_norm([gradient if gradient.itemsize == 4 else norm(gradient) for gradient in gradients])
