"""Metrics of preference pairs."""

import torch

from tunerhub.metrics.base import Evaluation, Metric


class RewardMargin(Metric):
    """The mean of the chosen side's reward less the rejected side's, by the trainer's own rewards."""

    compares = True

    def compute(self, evaluation: Evaluation) -> float:
        return evaluation.measures["reward_margin"]


class RewardAccuracy(Metric):
    """The share of the pairs whose chosen side has the higher reward. A tie counts half."""

    compares = True

    def compute(self, evaluation: Evaluation) -> float:
        return evaluation.measures["reward_accuracy"]


class PreferenceAccuracy(Metric):
    """The share of the pairs whose chosen side has the higher mean log-probability. A tie counts half."""

    compares = True
    reads_trainer = False

    def compute(self, evaluation: Evaluation) -> float:
        sides = zip(evaluation.log_probs, evaluation.rejected_log_probs, strict=True)
        leads = torch.stack([chosen.mean() - rejected.mean() for chosen, rejected in sides])
        return float(leads.sign().double().mean() + 1) / 2
