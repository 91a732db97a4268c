"""Metrics of preference pairs."""

from typing import ClassVar

import torch

from tunerhub.errors import UserError
from tunerhub.metrics.base import Evaluation, Metric


class TrainerMeasure(Metric):
    """One of the trainer's own measures."""

    compares = True
    measure: ClassVar[str]

    def compute(self, evaluation: Evaluation) -> float:
        if self.measure not in evaluation.measures:
            raise UserError(f"the metric {self.measure!r} needs a trainer whose `measure` gives it, as dpo's does.")
        return evaluation.measures[self.measure]


class RewardMargin(TrainerMeasure):
    """The mean of the chosen side's reward less the rejected side's, by the trainer's own rewards."""

    measure = "reward_margin"


class RewardAccuracy(TrainerMeasure):
    """The share of the pairs whose chosen side has the higher reward. A tie counts half."""

    measure = "reward_accuracy"


class PreferenceAccuracy(Metric):
    """The share of the pairs whose chosen side has the higher mean log-probability. A tie counts half."""

    compares = True
    reads_trainer = False

    def compute(self, evaluation: Evaluation) -> float:
        sides = zip(evaluation.log_probs, evaluation.rejected_log_probs, strict=True)
        leads = torch.stack([chosen.mean() - rejected.mean() for chosen, rejected in sides])
        return float(leads.sign().double().mean() + 1) / 2
