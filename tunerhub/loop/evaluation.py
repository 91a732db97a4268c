"""One pass over the validation data, on the same path as training."""

from typing import Any

import numpy as np
import torch

from tunerhub.data.examples import Examples
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.loop.passes import passes
from tunerhub.metrics.base import Evaluation
from tunerhub.trainers.base import Objective

_EXAMPLES_AT_ONCE = 1024


@torch.no_grad()
def evaluate(objective: Objective, engine: Engine, data: Examples) -> Evaluation:
    """Each example is scored on one rank, and every rank gets all the scores."""
    loss, examples = 0.0, list(data)
    numbers = {example: number for number, example in enumerate(examples)}
    scored: dict[int, Any] = {}
    with objective.scorer.mode(training=False):
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            for batch, counts in passes(objective.scorer, engine, examples[start : start + _EXAMPLES_AT_ONCE]):
                output = engine.forward(batch)
                if counts:
                    loss += float(output.loss)
                    for example, scores in zip(batch.examples, output.scores.by_example(), strict=True):
                        scored[numbers[example]] = np.array(scores.cpu().numpy())
    losses, parts = zip(*ranks.gather((loss, scored)), strict=True)
    scored = {number: scores for part in parts for number, scores in part.items()}
    log_probs = [torch.from_numpy(scored[number]) for number in range(len(examples))]
    return Evaluation(sum(losses) / objective.trainer.count(examples), examples, log_probs)
