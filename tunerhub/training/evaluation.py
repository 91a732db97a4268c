"""One pass over the validation data, on the same path as training."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunerhub import registry
from tunerhub.data.examples import Example
from tunerhub.data.store import Examples
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.errors import UserError
from tunerhub.forward.scorer import Scores
from tunerhub.metrics.base import Evaluation, Metric
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.training import answering
from tunerhub.training.passes import Pass, divide, perform

_EXAMPLES_AT_ONCE = 1024


def metric(name: str, subject: str | None = None) -> type[Metric]:
    found = registry.resolve("metrics", name, subject)
    assert issubclass(found, Metric)
    return found


def check_metrics(names: Iterable[str], examples: Examples) -> None:
    """Refuse a metric that these examples can't give, before any weights load."""
    for name in names:
        if metric(name).generates:
            answering.check_askable(examples, f"the metric {name!r}")
        if metric(name).compares and not examples.are_pairs:
            raise UserError(f"the metric {name!r} needs preference pairs, and a trainer for them such as dpo.")


@torch.no_grad()
def evaluate(
    engine: Engine,
    preprocessor: Preprocessor,
    examples: Sequence[Example],
    generates: bool,
    max_new_tokens: int | None = None,
    asks_trainer: bool = True,
) -> Evaluation:
    scored, chosen = _scores(engine, examples), [example.sides[0] for example in examples]
    means = _trainers_means(engine, examples, scored) if asks_trainer else {"loss": math.nan}
    own, rejected = zip(
        *(both.tensor_split([one.targets], 1) for both, one in zip(scored, chosen, strict=True)), strict=True
    )
    return Evaluation(
        means.pop("loss"),
        chosen,
        log_probs=[both[0] for both in own],
        hits=[both[1].bool() for both in own],
        answers=answering.answers(engine, preprocessor, examples, max_new_tokens) if generates else (),
        rejected_log_probs=[both[0] for both in rejected if both.numel()],
        measures=means,
    )


def compute(evaluation: Evaluation, names: Iterable[str]) -> dict[str, float]:
    return {name: float(metric(name)().compute(evaluation)) for name in names}


@torch.no_grad()
def log_probs(engine: Engine, examples: Sequence[Example]) -> list[Tensor]:
    return [both[0] for both in _scores(engine, examples)]


def _trainers_means(engine: Engine, examples: Sequence[Example], scored: list[Tensor]) -> dict[str, float]:
    objective, sums = engine.objective, defaultdict[str, float](float)
    for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
        part = slice(start, start + _EXAMPLES_AT_ONCE)
        tokens, hits = torch.cat(scored[part], 1).to(engine.device)
        output = objective.judge(Scores(examples[part], tokens, hits=hits))
        for name, value in (output.measures | {"loss": output.loss}).items():
            sums[name] += float(value)
    count = objective.trainer.count(examples)
    return {name: value / count for name, value in sums.items()}


def _scores(engine: Engine, examples: Sequence[Example]) -> list[Tensor]:
    """For each example, its targets' log-probabilities over their hits. One rank computes them, and all get them."""
    numbers = {example: number for number, example in enumerate(examples)}

    def make(one: Pass) -> dict[int, Any]:
        scores = engine.call(partial(engine.objective.scorer, one.batch))
        assert scores.hits is not None
        both = torch.stack([scores.log_probs, scores.hits]).cpu().numpy()
        parts = np.split(both, np.cumsum([example.targets for example in one.batch.examples])[:-1], axis=1)
        return dict(zip(map(numbers.__getitem__, one.batch.examples), parts, strict=True)) if one.counts else {}

    scored: dict[int, Any] = {}
    for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
        for part in perform(engine, divide(engine, examples[start : start + _EXAMPLES_AT_ONCE]), False, make):
            scored |= part
    scored = {number: both for part in ranks.gather(scored) for number, both in part.items()}
    return [torch.tensor(scored[number]) for number in range(len(examples))]
