"""Giving modules another forward pass for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    """A module whose forward pass someone else has replaced, as accelerate does for a device map, keeps that."""
    # A module's own way to set an attribute takes several times as long, while the device waits.
    free = {module: vars(module) for module in forwards if "forward" not in vars(module)}
    for module, attributes in free.items():
        attributes["forward"] = forwards[module]
    try:
        yield
    finally:
        for attributes in free.values():
            del attributes["forward"]
