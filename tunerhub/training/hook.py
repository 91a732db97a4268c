"""The base class of hooks, and intervals."""

import re
import time
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, PositiveInt

from tunerhub.component import Component
from tunerhub.config.schema import Settings
from tunerhub.config.spans import EPOCHS, in_steps
from tunerhub.distributed import ranks
from tunerhub.preprocessors.pipeline import Data

if TYPE_CHECKING:
    from tunerhub.training.run import Run

Phase = Literal["measure", "decide", "record"]

_TIME = re.compile(r"(\d+(?:\.\d+)?)([smh])")


class Hook(Component):
    """Acts between updates. For each event, hooks run phase by phase, and within a phase in the config's order.

    Every rank runs every hook.
    """

    kind = "hooks"
    phase: ClassVar[Phase] = "record"
    needs_samples: ClassVar[bool] = False
    """Whether it is refused with a trainer that leaves `run.rollouts` empty."""

    def check(self, settings: Settings, data: Data) -> None:
        """Raise `UserError` for what would make this hook fail later. Called before the model is loaded."""

    def watches(self) -> list[str]:
        """The metrics that this hook needs from every evaluation."""
        return []

    def before_train(self, run: "Run") -> None:
        """Called on every start, after `load_state_dict` if the run resumes."""

    def after_step(self, run: "Run") -> None:
        """`run.update` describes the step."""

    def after_epoch(self, run: "Run") -> None:
        """Follows `after_step` for an epoch's last step."""

    def after_eval(self, run: "Run") -> None:
        """Follows the other events of a step in which a hook evaluated. The results are in `run.metrics`."""

    def after_last_step(self, run: "Run") -> None:
        """Follows them when the run is about to finish, at its planned end or because a hook stopped it."""

    def after_train(self, run: "Run") -> None:
        """Called however the run ends; `run.status` is finished, stopped or failed."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values for a checkpoint to keep."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


def _interval(value: int | str) -> int | str:
    if isinstance(value, str) and not (EPOCHS.fullmatch(value) or _TIME.fullmatch(value)):
        raise ValueError(
            "is not an interval: expected a number of steps, epoch, `2 epochs`, or a time such as 90s or 2h"
        )
    return value


Interval = Annotated[PositiveInt | str, AfterValidator(_interval)]


class Clock:
    """Says when an interval has passed. Every rank must ask, and all go by rank 0's time."""

    def __init__(self, interval: int | str) -> None:
        self.interval = interval
        self.since = time.monotonic()

    def is_due(self, run: "Run") -> bool:
        match = _TIME.fullmatch(str(self.interval))
        if not match:
            return run.step % in_steps(self.interval, run.feed.steps_per_epoch) == 0
        seconds = float(match.group(1)) * {"s": 1, "m": 60, "h": 3600}[match.group(2)]
        if ranks.on_main(lambda: time.monotonic() - self.since < seconds):
            return False
        self.since = time.monotonic()
        return True
