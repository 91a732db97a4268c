"""AdamW on weights, gradients and averages in bf16, with stochastic rounding (Zamirai et al., 2020).

Most updates are smaller than a bf16 weight's last digit, so rounding to the nearest value would undo them. Rounding up
with the probability that the lost digits give keeps each update on average.
"""

import math
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunerhub.optim.optimizers import AdamOptions, Optimizer

# How many values are widened to fp32 at a time.
_BLOCK = 1 << 22
_LOW_BITS = (1 << 16) - 1


class AdamWBf16(Optimizer):
    """AdamW in bf16 with stochastic rounding. Full tuning in bf16 then takes 8 bytes a weight, and not 16."""

    state_bytes = 4
    updates_bf16 = True

    class Options(AdamOptions):
        pass

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return _RoundingAdamW(parameters, self.options.model_dump())


class _RoundingAdamW(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, self.state[weight], group)

    def _update(self, weight: Tensor, state: dict[str, Any], options: dict[str, Any]) -> None:
        step = state["step"] = state.get("step", 0) + 1
        for key in ("exp_avg", "exp_avg_sq"):  # torch loads a saved state in its weight's precision.
            state[key] = state[key].bfloat16() if key in state else weight.new_zeros(weight.shape, dtype=torch.bfloat16)
        beta1, beta2 = options["betas"]
        rate = options["lr"]
        shifts = random.Random(step)
        weight.data = weight.data.contiguous()
        tensors = (weight.view(-1), weight.grad.reshape(-1), state["exp_avg"].view(-1), state["exp_avg_sq"].view(-1))  # type: ignore[union-attr]
        for values, gradient, mean, square in zip(*(tensor.split(_BLOCK) for tensor in tensors), strict=True):
            gradient = gradient.float()
            new_mean = mean.float().lerp_(gradient, 1 - beta1)
            new_square = square.float().lerp_(gradient.square(), 1 - beta2)
            denominator = new_square.sqrt().div_(math.sqrt(1 - beta2**step)).add_(options["eps"])
            new_values = values.float() * (1 - rate * options["weight_decay"])
            new_values.addcdiv_(new_mean, denominator, value=-rate / (1 - beta1**step))
            for stored, exact in ((values, new_values), (mean, new_mean), (square, new_square)):
                _store(stored, exact, shifts.getrandbits(16))


def _store(stored: Tensor, exact: Tensor, shift: int) -> None:
    """bf16 is the upper half of fp32's bits. Noise is added to the lower half, which is then cut off."""
    if stored.dtype == torch.bfloat16:
        noise = (_noise(exact.device)[: len(exact)] + shift).bitwise_and_(_LOW_BITS)
        exact.view(torch.int32).add_(noise).bitwise_and_(~_LOW_BITS)
    stored.copy_(exact)


@cache
def _noise(device: torch.device) -> Tensor:
    """A table that each step shifts. A device's own generator could differ between ranks, and their weights with it."""
    return torch.from_numpy(np.random.RandomState(0).randint(0, _LOW_BITS + 1, _BLOCK, np.int32)).to(device)
