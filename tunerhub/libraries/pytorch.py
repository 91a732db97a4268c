"""What differs between PyTorch's releases."""

import inspect
from typing import Any

from torch.nn.attention.varlen import varlen_attn

GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
"""The arguments with which `varlen_attn` takes fewer heads of keys than of queries.

Its kernel always has, forward and backward. 2.11 asks for no permission, and has no such argument.
"""
