"""Weights that an engine has cut up over the ranks."""

import torch


def is_sharded(weight: torch.Tensor) -> bool:
    return hasattr(weight, "ds_id")


def whole_shape(weight: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a weight's own shape is (0,)."""
    return getattr(weight, "ds_shape", weight.shape)
