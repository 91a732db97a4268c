"""Weights that an update's passes didn't use. torch's optimizers skip them, but to ZeRO their gradient is zero."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from tunerhub.distributed import ranks
from tunerhub.engines.zero import state
from tunerhub.engines.zero.library import deepspeed


class IdleWeights:
    def __init__(self, zero: Any, trained: Mapping[str, nn.Parameter]) -> None:
        self.zero, self.trained = zero, trained
        self._used: set[Tensor] = set()
        for parameter in trained.values():
            parameter.register_post_accumulate_grad_hook(self._used.add)

    @contextmanager
    def held_still(self) -> Iterator[None]:
        """Around the optimizer's step. It undoes the weight decay and momentum of those that no rank used."""
        unused = {name for name, parameter in self.trained.items() if parameter not in self._used}
        self._used.clear()
        idle = {name: self.trained[name] for name in sorted(unused.intersection(*ranks.gather(unused)))}
        weights = {name: deepspeed.utils.safe_get_full_fp32_param(weight).clone() for name, weight in idle.items()}
        moments = state.read(self.zero, idle) if idle else ()
        kept = {key: value.clone() for key, value in moments if isinstance(value, Tensor) and value.ndim}
        yield
        for name, value in weights.items():
            state.overwrite(idle[name], value)
        for full, value in kept.items():
            name, _, key = full.rpartition("/")
            state.assign(idle[name], value, key)
