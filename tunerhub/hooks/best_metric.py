"""A metric that a hook follows, and its best value over a run's evaluations."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator

from tunerhub import registry
from tunerhub.errors import UserError
from tunerhub.training.evaluation import metric


def _known(name: str) -> str:
    """metrics.jsonl's spelling, `eval_loss`, is taken too."""
    name = name if name in registry.names("metrics") else name.removeprefix("eval_")
    try:
        metric(name, f"names {name!r}, which")
    except UserError as error:
        raise ValueError(str(error)) from None
    return name


MetricName = Annotated[str, AfterValidator(_known)]


class Best:
    """The best value so far."""

    def __init__(self, name: str, margin: float = 0.0) -> None:
        self.name = name
        self.margin = margin
        self.sign = 1 if metric(name).higher_is_better else -1
        self.value: float | None = None

    def improved_by(self, metrics: dict[str, float]) -> bool:
        value = metrics.get(self.name, math.nan)
        better = math.isfinite(value) and (self.value is None or (value - self.value) * self.sign > self.margin)
        if better:
            self.value = value
        return better

    def state(self) -> dict[str, Any]:
        return {"metric": self.name, "best": self.value}

    def restore(self, state: dict[str, Any]) -> bool:
        """False if the state is of another metric: hooks may change on resume."""
        if state.get("metric") != self.name:
            return False
        self.value = state["best"]
        return True
