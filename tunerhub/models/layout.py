"""A publisher's names for layers, where the architecture that runs them has others."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from tunerhub.errors import UserError


@dataclass(frozen=True)
class Layout:
    """One table serves checkpoints, `tuner.target_modules` and adapters. A key is whole parts of a dotted name."""

    renamed: Mapping[str, str] = field(default_factory=dict)
    """The publisher's name and the architecture's, replaced in order."""
    fused: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """Layers that stack the rows of several: for each, its parts in order, and how many rows each has."""

    def names(self, *names: str) -> list[str]:
        """What the architecture calls these layers or tensors. A fused one has several names."""
        return [part for name in names for part in self._parts(name)]

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint's or an adapter's tensors under the architecture's names. Nothing is copied."""
        result: dict[str, Tensor] = {}
        for key, tensor in tensors.items():
            parts = self._parts(key)
            # B A x, cut by rows, is each block of B times the same A x.
            if len(parts) == 1 or ".lora_A." in key:
                result |= dict.fromkeys(parts, tensor)
            elif tensor.shape[:1] == (sum(parts.values()),):
                result |= zip(parts, tensor.split(list(parts.values())), strict=True)
            else:
                raise UserError(
                    f"{key} has the shape {tuple(tensor.shape)}, but the model's layer has {sum(parts.values())} rows."
                )
        return result

    def _parts(self, name: str) -> dict[str, int]:
        for old, new in self.renamed.items():
            name = _whole(old).sub(new, name)
        for old, parts in self.fused.items():
            if _whole(old).search(name):
                return {_whole(old).sub(part, name): rows for part, rows in parts.items()}
        return {name: 0}


def _whole(parts: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^.]){re.escape(parts)}(?![^.])")
