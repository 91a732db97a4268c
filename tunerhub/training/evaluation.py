"""One pass over the validation data, on the same path as training."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tunerhub import registry
from tunerhub.config.schema import Settings
from tunerhub.data.examples import Example
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.forward.readout import LOG_PROBS, Readout
from tunerhub.metrics.base import Evaluation, Metric
from tunerhub.metrics.preference import TrainerMeasure
from tunerhub.metrics.reward import MeanReward
from tunerhub.trainers.base import Prepared, Trainer
from tunerhub.training import answering
from tunerhub.training.executor import Executor
from tunerhub.training.policy import LivePolicy


def metric(name: str, subject: str | None = None) -> type[Metric]:
    component = registry.resolve("metrics", name, subject)
    assert issubclass(component, Metric)
    return component


def check_metrics(names: Iterable[str], examples: Examples, settings: Settings) -> None:
    """Refuse a metric that these examples or this trainer can't give, before any weights load."""
    trainer = settings.trainer.component
    assert issubclass(trainer, Trainer)
    for name in names:
        component = metric(name)
        if component.generates:
            answering.check_askable(examples, f"the metric {name!r}")
        if component.compares and not examples.are_pairs:
            raise UserError(f"the metric {name!r} needs preference pairs, and a trainer for them such as dpo.")
        lacks_margins = issubclass(component, TrainerMeasure) and trainer.measure is Trainer.measure
        if lacks_margins or (component is MeanReward and "reward" not in trainer.metrics):
            raise UserError(
                f"the metric {name!r} needs rewards, but trainer.type = {settings.trainer.name!r} has none."
            )
        if not (component.generates or component.reads_trainer) and examples.are_unanswered.any():
            place = examples.place(int(examples.are_unanswered.argmax()))
            raise UserError(
                f"the metric {name!r} is of the rows' own answers, but trainer.type = {settings.trainer.name!r} "
                f"reads {place} as a prompt alone. `tunerhub eval` gives it with --data and --cfg trainer.type=sft."
            )


@torch.no_grad()
def evaluate(
    policy: LivePolicy, rows: Examples, generates: bool, max_new_tokens: int | None = None, asks_trainer: bool = True
) -> Evaluation:
    executor = policy.executor
    if asks_trainer:
        readout, prepared = executor.readout, executor.trainer.examples_to_evaluate(rows, policy, max_new_tokens)
    else:
        readout, prepared = LOG_PROBS, Prepared(list(rows.select(~rows.are_unanswered)), {"loss": math.nan})
    examples, measures = prepared.examples, dict(prepared.measures)
    scored = executor.score(examples, readout)
    if "loss" not in measures:
        measures |= _trainers_means(executor, readout, examples, scored)
    chosen = [example.sides[0] for example in examples]
    log_probs, hits, rejected_log_probs = [], [], []
    for example, read in zip(chosen, scored, strict=True):
        scores = readout.scores([example], read)
        assert scores.hits is not None
        log_probs.append(scores.log_probs[: example.targets])
        hits.append(scores.hits[: example.targets].bool())
        if len(read) > example.targets:  # A pair's rejected tokens follow its chosen ones.
            rejected_log_probs.append(scores.log_probs[example.targets :])
    answers = prepared.answers
    if generates and not answers:
        new_tokens = int(np.max(executor.trainer.new_tokens(rows))) if rows.are_unanswered.any() else None
        answers = answering.answers(policy, list(rows), max_new_tokens or new_tokens)
    return Evaluation(measures.pop("loss"), chosen, log_probs, hits, answers, rejected_log_probs, measures)


def compute(evaluation: Evaluation, names: Iterable[str], trainer: Trainer) -> dict[str, float]:
    """The metrics, and what the trainer reports. Where both have a name, it is the trainer's."""
    reported = {name: evaluation.measures[name] for name in trainer.reported if name in evaluation.measures}
    return {name: float(metric(name)().compute(evaluation)) for name in names if name not in reported} | reported


def directions(names: Iterable[str], trainer: Trainer) -> dict[str, bool]:
    """For each of the names that `compute` gave, whether higher is better."""
    reported = trainer.reported
    return {name: reported[name] if name in reported else metric(name).higher_is_better for name in names}


def _trainers_means(
    executor: Executor, readout: Readout, examples: Sequence[Example], scored: list[Tensor]
) -> dict[str, float]:
    trainer = executor.trainer
    sums: dict[str, float] = defaultdict(float)
    for start in range(0, len(examples), readout.examples_at_once):
        part = slice(start, start + readout.examples_at_once)
        scores = readout.scores(examples[part], torch.cat(scored[part]).to(executor.engine.device))
        loss = trainer.loss(scores)
        for name, value in (trainer.measure(scores) | {"loss": loss}).items():
            sums[name] += float(value)
    count = trainer.count(examples)
    return {name: value / count for name, value in sums.items()}
