"""The metric of a trainer with rewards."""

from tunerhub.metrics.base import Evaluation, Metric


class MeanReward(Metric):
    """The mean of the trainer's weighted rewards, over greedy answers."""

    def compute(self, evaluation: Evaluation) -> float:
        return evaluation.measures["reward"]
