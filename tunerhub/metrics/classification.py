"""Metrics of classifiers, by scikit-learn and SciPy."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from sklearn import metrics

from tunerhub.metrics.base import Evaluation, Metric
from tunerhub.models.labels import Labels, Problem


class LabelScores(NamedTuple):
    precision: float
    recall: float
    f1: float
    support: int
    """How many examples have the label."""


@dataclass(frozen=True)
class Predictions:
    """The true labels and the model's, in the form of `Labels.targets`."""

    labels: Labels
    true: NDArray[Any]
    predicted: NDArray[Any]

    @classmethod
    def of(cls, evaluation: Evaluation) -> Self:
        labels = evaluation.labels
        assert labels is not None
        true = labels.targets([example.extras["label"] for example in evaluation.examples])
        logits = torch.stack(list(evaluation.logits)).numpy()
        if labels.problem == "regression":
            return cls(labels, true.astype(float), logits[:, 0].astype(float))
        return cls(labels, true, logits.argmax(1) if labels.problem == "single_label" else logits > 0)

    def occurring(self) -> list[int]:
        """The labels that some example has or is given. Others would have a precision and a recall of nothing."""
        if self.labels.problem == "multi_label":
            return np.flatnonzero(self.true.any(0) | self.predicted.any(0)).tolist()
        return np.union1d(self.true, self.predicted).tolist()

    def by_label(self) -> dict[str, LabelScores]:
        numbers = self.occurring()
        if not numbers:
            return {}
        columns = metrics.precision_recall_fscore_support(self.true, self.predicted, labels=numbers, zero_division=0)
        *shares, support = columns
        rows = zip(*(column.tolist() for column in (*shares, support.astype(int))), strict=True)
        return {self.labels.names[number]: LabelScores(*row) for number, row in zip(numbers, rows, strict=True)}

    def confusions(self, numbers: list[int]) -> NDArray[np.int64]:
        """For single labels: how often each of these, a row each, is taken for each of them."""
        return metrics.confusion_matrix(self.true, self.predicted, labels=numbers)


class _OfLabels(Metric):
    problems: ClassVar[tuple[Problem, ...]] = ("single_label", "multi_label")


class Accuracy(_OfLabels):
    """The share of the examples whose label is the likeliest; with several labels, that get just their own."""

    def compute(self, evaluation: Evaluation) -> float:
        predictions = Predictions.of(evaluation)
        return float(metrics.accuracy_score(predictions.true, predictions.predicted))


class _MacroAverage(_OfLabels):
    of: ClassVar[str]

    def compute(self, evaluation: Evaluation) -> float:
        values = [getattr(scores, self.of) for scores in Predictions.of(evaluation).by_label().values()]
        return float(np.mean(values)) if values else 0.0


class Precision(_MacroAverage):
    """The mean over the labels of how often one is right when it is given."""

    of = "precision"


class Recall(_MacroAverage):
    """The mean over the labels of how often one is given when it is right."""

    of = "recall"


class F1(_MacroAverage):
    """The mean over the labels of each one's F1, so that a rare label counts as much as any."""

    of = "f1"


class _OfNumbers(Metric):
    problems: ClassVar[tuple[Problem, ...]] = ("regression",)

    def compute(self, evaluation: Evaluation) -> float:
        predictions = Predictions.of(evaluation)
        is_finite = np.isfinite(predictions.predicted).all()
        return float(self.measure(predictions.true, predictions.predicted)) if is_finite else float("nan")

    def measure(self, true: NDArray[Any], predicted: NDArray[Any]) -> float:
        raise NotImplementedError


class Rmse(_OfNumbers):
    """The root of the mean squared error of the predicted numbers."""

    higher_is_better = False

    def measure(self, true: NDArray[Any], predicted: NDArray[Any]) -> float:
        return metrics.root_mean_squared_error(true, predicted)


class Mae(_OfNumbers):
    """The mean absolute error of the predicted numbers."""

    higher_is_better = False

    def measure(self, true: NDArray[Any], predicted: NDArray[Any]) -> float:
        return metrics.mean_absolute_error(true, predicted)


class Pearson(_OfNumbers):
    """The correlation of the predicted numbers with the true ones. It has no value if either are all the same."""

    def measure(self, true: NDArray[Any], predicted: NDArray[Any]) -> float:
        return stats.pearsonr(true, predicted).statistic if np.ptp(true) and np.ptp(predicted) else float("nan")


class Spearman(Pearson):
    """The same, of their ranks."""

    def measure(self, true: NDArray[Any], predicted: NDArray[Any]) -> float:
        return super().measure(stats.rankdata(true), stats.rankdata(predicted))
