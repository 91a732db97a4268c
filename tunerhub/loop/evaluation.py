"""One pass over the validation data, on the same path as training."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tunerhub import registry
from tunerhub.data.examples import Example
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.loop import answering
from tunerhub.loop.passes import passes
from tunerhub.metrics.base import Evaluation, Metric
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.trainers.base import Objective

_EXAMPLES_AT_ONCE = 1024


def metric(name: str, subject: str | None = None) -> type[Metric]:
    found = registry.resolve("metrics", name, subject)
    assert issubclass(found, Metric)
    return found


def check_metrics(names: Iterable[str], examples: Iterable[Example]) -> None:
    """Refuse a metric that these examples can't give, before any weights load."""
    for name in names:
        if metric(name).generates:
            answering.check_askable(examples, f"the metric {name!r}")


def evaluate(
    objective: Objective,
    engine: Engine,
    preprocessor: Preprocessor,
    examples: Sequence[Example],
    generates: bool,
    max_new_tokens: int | None = None,
) -> Evaluation:
    scored = _score(objective, engine, examples)
    if not generates:
        return scored
    return replace(scored, answers=answering.answers(objective.scorer, engine, preprocessor, examples, max_new_tokens))


def compute(evaluation: Evaluation, names: Iterable[str]) -> dict[str, float]:
    return {name: float(metric(name)().compute(evaluation)) for name in names}


@torch.no_grad()
def _score(objective: Objective, engine: Engine, examples: Sequence[Example]) -> Evaluation:
    """Each example is scored on one rank, and every rank gets all the scores."""
    numbers = {example: number for number, example in enumerate(examples)}
    sums: dict[str, float] = defaultdict(float)
    scored: dict[int, Any] = {}
    with objective.scorer.mode(training=False):
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            for batch, counts in passes(objective.scorer, engine, examples[start : start + _EXAMPLES_AT_ONCE]):
                output = engine.forward(batch)
                if counts:
                    sums["loss"] += float(output.loss)
                    assert output.scores.hits is not None
                    both = torch.stack([output.scores.log_probs, output.scores.hits]).cpu().numpy()
                    edges = np.cumsum([example.targets for example in batch.examples])[:-1]
                    scored.update(
                        zip(map(numbers.__getitem__, batch.examples), np.split(both, edges, axis=1), strict=True)
                    )
    parts = ranks.gather((sums, scored))
    scored = {number: scores for _, part in parts for number, scores in part.items()}
    log_probs, hits = ([torch.tensor(scored[number][row]) for number in range(len(examples))] for row in (0, 1))
    loss = sum(part["loss"] for part, _ in parts) / objective.trainer.count(examples)
    return Evaluation(loss, examples, log_probs, [one.bool() for one in hits])
