"""One pass over the validation data, on the same path as training."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tunerhub import registry
from tunerhub.config.schema import Settings
from tunerhub.data.examples import Example
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.forward.scorer import Scores
from tunerhub.metrics.base import Evaluation, Metric
from tunerhub.metrics.preference import TrainerMeasure
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.trainers.base import Trainer
from tunerhub.training import answering
from tunerhub.training.executor import EXAMPLES_AT_ONCE, Executor


def metric(name: str, subject: str | None = None) -> type[Metric]:
    component = registry.resolve("metrics", name, subject)
    assert issubclass(component, Metric)
    return component


def check_metrics(names: Iterable[str], examples: Examples, settings: Settings) -> None:
    """Refuse a metric that these examples or this trainer can't give, before any weights load."""
    measures_nothing = getattr(settings.trainer.component, "measure", None) is Trainer.measure
    for name in names:
        component = metric(name)
        if component.generates:
            answering.check_askable(examples, f"the metric {name!r}")
        if component.compares and not examples.are_pairs:
            raise UserError(f"the metric {name!r} needs preference pairs, and a trainer for them such as dpo.")
        if issubclass(component, TrainerMeasure) and measures_nothing:
            raise UserError(
                f"the metric {name!r} needs rewards, but trainer.type = {settings.trainer.name!r} has none."
            )


@torch.no_grad()
def evaluate(
    executor: Executor,
    preprocessor: Preprocessor,
    examples: Sequence[Example],
    generates: bool,
    max_new_tokens: int | None = None,
    asks_trainer: bool = True,
) -> Evaluation:
    scored = executor.score(examples)
    measures = _trainers_means(executor, examples, scored) if asks_trainer else {"loss": math.nan}
    chosen = [example.sides[0] for example in examples]
    log_probs, hits, rejected_log_probs = [], [], []
    for example, (all_log_probs, all_hits) in zip(chosen, scored, strict=True):
        log_probs.append(all_log_probs[: example.targets])
        hits.append(all_hits[: example.targets].bool())
        if len(all_log_probs) > example.targets:  # A pair's rejected tokens follow its chosen ones.
            rejected_log_probs.append(all_log_probs[example.targets :])
    answers = answering.answers(executor, preprocessor, examples, max_new_tokens) if generates else ()
    return Evaluation(measures.pop("loss"), chosen, log_probs, hits, answers, rejected_log_probs, measures)


def compute(evaluation: Evaluation, names: Iterable[str]) -> dict[str, float]:
    return {name: float(metric(name)().compute(evaluation)) for name in names}


def _trainers_means(executor: Executor, examples: Sequence[Example], scored: list[Tensor]) -> dict[str, float]:
    trainer = executor.trainer
    sums: dict[str, float] = defaultdict(float)
    for start in range(0, len(examples), EXAMPLES_AT_ONCE):
        part = slice(start, start + EXAMPLES_AT_ONCE)
        log_probs, hits = torch.cat(scored[part], 1).to(executor.engine.device)
        scores = Scores(examples[part], log_probs, hits=hits)
        loss = trainer.loss(scores)
        for name, value in (trainer.measure(scores) | {"loss": loss}).items():
            sums[name] += float(value)
    count = trainer.count(examples)
    return {name: value / count for name, value in sums.items()}
