"""A classifier's predictions beside the labels, and those that it got most wrong."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tunerhub.metrics.base import Evaluation
from tunerhub.metrics.classification import Predictions
from tunerhub.models.labels import rounded


def beside_labels(evaluation: Evaluation, tokenizer: Any, indices: list[int] | None = None) -> Iterator[dict[str, Any]]:
    """For these examples or all, as JSON values. The text is as the model read it."""
    labels = evaluation.labels
    assert labels is not None
    for index in range(len(evaluation.examples)) if indices is None else indices:
        example, logits = evaluation.examples[index], evaluation.logits[index]
        row = {"example": index, "text": tokenizer.decode(example.input_ids.tolist())}
        if "label" in example.extras:
            label = example.extras["label"]
            row["reference"] = labels.target(label) if labels.problem == "regression" else label
        row["prediction"] = labels.prediction(logits)
        yield row if labels.problem == "regression" else row | {"scores": labels.scores_by_name(logits)}


def most_confident(evaluation: Evaluation, count: int) -> dict[int, float]:
    """By the index of each of the worst mistakes, the score that the model gave it, or for a number its error."""
    sizes = _sizes(evaluation)
    worst = np.argsort(-sizes, kind="stable")[:count]
    return {int(index): rounded(float(sizes[index])) for index in worst if sizes[index] > 0}


def _sizes(evaluation: Evaluation) -> NDArray[Any]:
    """0 for an example that is right."""
    predictions = Predictions.of(evaluation)
    true, predicted, labels = predictions.true, predictions.predicted, predictions.labels
    if labels.problem == "regression":
        return np.abs(predicted - true)
    scores = labels.scores(torch.stack(list(evaluation.logits)).double()).numpy()
    if labels.problem == "single_label":
        return np.where(predicted != true, scores.max(1), 0)
    return np.where(predicted != true, np.abs(scores - true), 0).max(1)
