"""End a run whose loss has blown up, before it spends more time or overwrites its sound checkpoints.

train:
  hooks:
    guard: {type: hooks/spike_guard.py:SpikeGuard, factor: 2, patience: 3}
"""

import statistics
from functools import cached_property
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

import tunerhub


class SpikeGuard(tunerhub.Hook):
    """Act when the training loss stays far above its recent median."""

    phase = "decide"

    class Options(tunerhub.Hook.Options):
        window: PositiveInt = 20
        """How many earlier steps the median is taken over. The guard is idle until it has seen that many."""
        factor: float = Field(default=2.0, ge=1)
        """A spike is more than this many times the median."""
        margin: NonNegativeFloat = 0.5
        """It must also be this much above the median, since a loss near zero doubles by chance."""
        patience: PositiveInt = 3
        """How many spikes in a row it takes. A single one is often just a hard batch."""
        action: Literal["fail", "stop", "warn"] = "fail"
        """fail saves nothing more. stop finishes the run, which suits checkpoint.best. warn lets it go on."""

    options: Options
    spikes = 0

    @cached_property
    def losses(self) -> list[float]:
        """The latest that were no spikes, which would otherwise drag the median after them."""
        return []

    def after_step(self, run: tunerhub.Run) -> None:
        assert run.update is not None
        loss = run.update.loss
        options = self.options
        usual = statistics.median(self.losses) if len(self.losses) == options.window else float("inf")
        if loss <= max(usual * options.factor, usual + options.margin):
            self.losses = [*self.losses, loss][-options.window :]
            self.spikes = 0
            return
        self.spikes += 1
        if self.spikes < options.patience:
            return
        message = f"the loss has spiked since step {run.step - self.spikes + 1}: it is {loss:.4g}, from {usual:.4g}"
        self.losses = []  # If the run goes on, it is judged by its new level.
        self.spikes = 0
        if options.action == "fail":
            raise tunerhub.RunError(f"step {run.step}: {message}. A lower train.optimizer.lr may help.")
        if run.is_main:
            tunerhub.warn(f"{message}.")
        if options.action == "stop":
            run.stop(message)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses, "spikes": self.spikes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"][-self.options.window :]
        self.spikes = state["spikes"]
