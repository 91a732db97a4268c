"""How much a sampler takes on at once."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from tunerhub.models import placement


@dataclass(frozen=True)
class Limits:
    sequences: int
    pass_tokens: int
    """A long prompt is read in several passes, while the other sequences go on."""
    keys_a_call: int
    """How many cached tokens attention gathers at once. On a CPU they should stay in the processor's own cache."""
    cache_bytes: int

    @classmethod
    def of(cls, model: Any, device: torch.device, models: int = 1) -> Self:
        """`models` is how many samplers share the free memory."""
        return cls.within(placement.free_bytes(model, device) // models, device)

    @classmethod
    def within(cls, free: int, device: torch.device) -> Self:
        if device.type == "cpu":  # A host that runs out kills without warning.
            return cls(sequences=64, pass_tokens=512, keys_a_call=4096, cache_bytes=free // 4)
        return cls(sequences=256, pass_tokens=4096, keys_a_call=2**18, cache_bytes=free // 2)

    def halved(self) -> Self:
        return replace(self, **{name: max(1, value // 2) for name, value in vars(self).items()})
