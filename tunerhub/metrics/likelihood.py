"""Metrics of how likely the model finds the targets."""

import torch

from tunerhub.metrics.base import Evaluation, Metric


class Loss(Metric):
    """The trainer's loss."""

    higher_is_better = False

    def compute(self, evaluation: Evaluation) -> float:
        return evaluation.loss


class Perplexity(Metric):
    """The exponential of the mean cross-entropy of the target tokens."""

    higher_is_better = False
    reads_trainer = False

    def compute(self, evaluation: Evaluation) -> float:
        return float(torch.cat(list(evaluation.log_probs)).double().mean().neg().exp())


class TokenAccuracy(Metric):
    """The share of the target tokens that the model finds likeliest, given the true tokens before them."""

    reads_trainer = False

    def compute(self, evaluation: Evaluation) -> float:
        return float(torch.cat(list(evaluation.hits)).double().mean())
