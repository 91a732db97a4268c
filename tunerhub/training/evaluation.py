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
from tunerhub.forward.readout import LOG_PROBS, POOLED_LOGITS, Readout
from tunerhub.metrics.base import Evaluation, Metric
from tunerhub.metrics.preference import TrainerMeasure
from tunerhub.metrics.reward import MeanReward
from tunerhub.models import parts
from tunerhub.models.labels import Labels
from tunerhub.trainers.base import Prepared, Trainer
from tunerhub.training import answering
from tunerhub.training.executor import Executor
from tunerhub.training.policy import LivePolicy


def metric(name: str, subject: str | None = None) -> type[Metric]:
    component = registry.resolve("metrics", name, subject)
    assert issubclass(component, Metric)
    return component


def check_metrics(names: Iterable[str], examples: Examples, settings: Settings, labels: Labels | None) -> None:
    """Refuse a metric that these examples or this trainer can't give, before any weights load."""
    trainer = settings.trainer.component
    assert issubclass(trainer, Trainer)
    for name in names:
        component = metric(name)
        _check_suits_head(name, component, examples, labels)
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


def _check_suits_head(name: str, component: type[Metric], examples: Examples, labels: Labels | None) -> None:
    if component.problems and not (labels and examples.all_have("label")):
        raise UserError(f"the metric {name!r} is for classifiers, which trainer.type=classify trains.")
    if labels and component.problems and labels.problem not in component.problems:
        raise UserError(f"the metric {name!r} is for {' and '.join(component.problems)}, not for {labels.problem}.")
    if labels and not component.problems and (component.generates or not component.reads_trainer):
        raise UserError(f"the metric {name!r} is of a language model's tokens, but this model scores whole texts.")


@torch.no_grad()
def evaluate(
    policy: LivePolicy, rows: Examples, generates: bool, max_new_tokens: int | None = None, asks_trainer: bool = True
) -> Evaluation:
    executor = policy.executor
    if asks_trainer:
        readout, prepared = executor.readout, executor.trainer.examples_to_evaluate(rows, policy, max_new_tokens)
    else:
        readout = POOLED_LOGITS if parts.classifies(executor.model.config) else LOG_PROBS
        prepared = Prepared(list(rows.select(~rows.are_unanswered)), {"loss": math.nan})
    examples, measures = prepared.examples, dict(prepared.measures)
    scored = executor.score(examples, readout)
    if "loss" not in measures:
        measures |= _trainers_means(executor, readout, examples, scored)
    chosen = [example.sides[0] for example in examples]
    if parts.classifies(executor.model.config):
        labels = Labels.in_config(executor.model.config.to_dict())
        logits = [read[0] for read in scored]
        return Evaluation(measures.pop("loss"), chosen, (), measures=measures, logits=logits, labels=labels)
    log_probs, hits, rejected_log_probs = [], [], []
    for example, read in zip(chosen, scored, strict=True):
        scores = readout.scores([example], read)
        assert scores.hits is not None
        wanted = example.targets if executor.trainer.is_wanted(example) else 0
        log_probs.append(scores.log_probs[:wanted])
        hits.append(scores.hits[:wanted].bool())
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
