"""A rough estimate of the memory that images take in a pass, as if every tower were a plain vision transformer."""

from typing import Any, NamedTuple

from tunerhub.models import parts

_FP32 = 4


class TowerNeeds(NamedTuple):
    """In bytes, for each token of a pass."""

    kept: float = 0
    kept_recomputing: float = 0
    working: float = 0


def estimate(model: Any, size: int, pixel_values: float) -> TowerNeeds:
    """`size` is a number's in the computation, and `pixel_values` are for each token."""
    if not pixel_values:
        return TowerNeeds()
    config = getattr(model.config, "vision_config", None)

    def first(*names: str, usual: int) -> int:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int)), usual)

    hidden = first("embed_dim", "hidden_size", usual=1024)
    inner = first("intermediate_size", usual=4 * hidden)
    patches = pixel_values / (3 * first("patch_size", usual=14) ** 2 * first("temporal_patch_size", usual=1))
    pixels = 2 * pixel_values * _FP32  # With their masks, and the model's own copy.
    layer = patches * (10 * hidden + 3 * inner) * size
    if not parts.any_trains(parts.vision_modules(model) - parts.projector(model)):
        return TowerNeeds(pixels, pixels, patches * (6 * hidden + 2 * inner) * size)
    layers = first("depth", "num_hidden_layers", usual=24)
    return TowerNeeds(pixels + layers * layer, pixels + layers * patches * hidden * _FP32, 2 * layer)
