"""How far a run has come. A checkpoint saves it whole."""

from dataclasses import dataclass, field
from typing import Any

from tunerhub.data.stream.position import Position


@dataclass(frozen=True)
class Update:
    """One step, as a row of metrics.jsonl."""

    step: int
    epoch: float
    loss: float
    """The mean over the update's target tokens, before the update."""
    lr: float
    grad_norm: float
    """Before clipping."""
    tokens_per_second: float
    measures: dict[str, float] = field(default_factory=dict)
    """What else the trainer reports, such as a reward margin."""

    def row(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "measures"} | self.measures


@dataclass
class State:
    step: int = 0
    examples: int = 0
    tokens: int = 0
    target_tokens: int = 0
    computed_tokens: int = 0
    train_seconds: float = 0.0
    stop_reason: str | None = None
    owes_evaluation: bool = False
    """Whether this step's evaluation failed, so that a resume begins with it."""
    best_step: int | None = None
    former_bests: list[int] = field(default_factory=list)
    """Steps that were the best by a metric that the run no longer follows."""
    metrics: dict[int, dict[str, float | None]] = field(default_factory=dict)
    """The loss and any evaluation of the last step and of the best one."""
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    """Of each metric so far, for whoever reads the folder without its plugin."""
    stream: Position | None = None
    """With `dataset.streaming`, where the next update's rows are."""

    @property
    def spared(self) -> list[int]:
        """The steps whose checkpoints stay however old they are."""
        return [*self.former_bests, *filter(None, [self.best_step])]
