"""One process, on whichever device accelerate offers, in fp32, bf16 or fp16."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tunerhub.config.schema import Settings
from tunerhub.data.packing import Batch
from tunerhub.engines.base import Engine, Stepped
from tunerhub.errors import UserError, some
from tunerhub.models import placement
from tunerhub.optim.optimizers import Optimizer
from tunerhub.trainers.base import Objective, Output

FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_PATIENCE = 2000


class AccelerateEngine(Engine):
    """Precision is torch's autocast, since accelerate's own is fixed for the life of a process, as in a notebook."""

    def __init__(self, settings: Settings) -> None:
        if (world := int(os.environ.get("WORLD_SIZE") or 1)) > 1:
            raise UserError(f"tunerhub was launched as {world} processes, but it trains in one. Start it directly.")
        self.device = placement.choose_device(settings.train.device)
        self.dtype = placement.choose_dtype(settings.model.dtype, self.device)
        # fp16 has too few small numbers for gradients, so they are computed at a multiple of their size.
        self.loss_scale = FIRST_LOSS_SCALE if self.dtype == torch.float16 else 1.0
        self.steps_at_scale = 0

    def prepare(
        self, objective: Objective, weights: dict[str, Tensor], optimizer: Optimizer, max_grad_norm: float | None
    ) -> None:
        self.objective, self.saved, self.max_grad_norm = objective, weights, max_grad_norm
        self.trained = {
            name: one for name, one in weights.items() if isinstance(one, nn.Parameter) and one.requires_grad
        }
        for parameter in self.trained.values():
            parameter.data = parameter.data.float()  # Most updates are smaller than a 16-bit weight's last digit.
            parameter.grad = None
        self.optimizer = optimizer.build(list(self.trained.values()))
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def forward(self, batch: Batch) -> Output:
        with placement.autocast(self.device, self.dtype):
            return self.objective(batch)

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale).backward()

    def step(self, factor: float) -> Stepped:
        gradients = [parameter.grad for parameter in self.trained.values() if parameter.grad is not None]
        if self.loss_scale != 1:
            for gradient in gradients:
                gradient /= self.loss_scale
        norm = nn.utils.get_total_norm(gradients)
        if math.isfinite(size := float(norm)):
            if self.max_grad_norm is not None:
                nn.utils.clip_grads_with_norm_(self.trained.values(), self.max_grad_norm, norm)
            for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
                group["lr"] = peak * factor
            self.optimizer.step()
            self.steps_at_scale += 1
            if self.dtype == torch.float16 and self.steps_at_scale >= LOSS_SCALE_PATIENCE:
                self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
        self.objective.zero_grad()
        return Stepped(self.peak_rates[0] * factor, size)

    def back_off(self) -> bool:
        if self.loss_scale <= 1:
            return False
        self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
        return True

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.saved.items())

    @torch.no_grad()
    def load_weights(self, saved: Mapping[str, Tensor]) -> None:
        if different := saved.keys() ^ self.saved.keys():
            raise UserError(f"the checkpoint and the model don't train the same weights: {some(sorted(different))}.")
        for name, tensor in self.saved.items():
            if (stored := saved[name]).shape != tensor.shape:
                raise UserError(f"{name} is {tuple(stored.shape)} in the checkpoint, but {tuple(tensor.shape)} now.")
            tensor.copy_(stored)
        self.objective.zero_grad()  # An update may have been abandoned half way.

    def optimizer_state(self) -> Iterator[tuple[str, Any]]:
        yield "loss_scale", [self.loss_scale, self.steps_at_scale]
        for name, parameter in self.trained.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                yield f"{name}/{key}", value

    def load_optimizer_state(self, saved: Mapping[str, Any]) -> None:
        if self.dtype == torch.float16 and "loss_scale" in saved:
            self.loss_scale, self.steps_at_scale = saved["loss_scale"]
        names = {parameter: name for name, parameter in self.trained.items()}
        in_order = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        index = {names[parameter]: at for at, parameter in enumerate(in_order)}
        state: dict[int, dict[str, Any]] = defaultdict(dict)
        for full in saved:
            name, _, key = full.rpartition("/")
            if name:
                state[index[name]][key] = saved[full]
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": dict(state)})
