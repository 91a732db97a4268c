"""One pass over the validation data, on the same path as training."""

import numpy as np
import torch

from tunerhub.data.examples import Example, Examples
from tunerhub.engines.base import Engine
from tunerhub.metrics.base import Evaluation
from tunerhub.trainers.base import Objective

_EXAMPLES_AT_ONCE = 1024


@torch.no_grad()
def evaluate(objective: Objective, engine: Engine, data: Examples) -> Evaluation:
    loss, examples, log_probs = 0.0, [], []
    with objective.scorer.mode(training=False):
        for start in range(0, len(data), _EXAMPLES_AT_ONCE):
            part = list(data.select(np.arange(start, min(len(data), start + _EXAMPLES_AT_ONCE))))
            scored: dict[Example, torch.Tensor] = {}
            for batch in objective.scorer.micro_batches(part):
                output = engine.forward(batch)
                loss += float(output.loss)
                scored.update(zip(batch.examples, output.scores.by_example(), strict=True))
            examples += part
            log_probs += [scored[example].cpu() for example in part]
    return Evaluation(loss / objective.trainer.count(examples), examples, log_probs)
