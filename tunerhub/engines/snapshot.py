"""The trained weights as they once were."""

from collections.abc import Iterator
from contextlib import contextmanager

from tunerhub.engines.base import Engine


class Snapshot:
    """A copy on the host of only what trains, and under ZeRO-3 or FSDP of only this rank's part of that."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._others = [tensor.to("cpu", copy=True) for tensor in engine.own_weights()]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the block the model is as it was. Afterwards it has its own weights again, to the bit."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for number, tensor in enumerate(self._engine.own_weights()):
            other = self._others[number]
            self._others[number] = tensor.to("cpu", copy=True)
            tensor.copy_(other)
