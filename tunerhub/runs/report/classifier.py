"""What the report shows of a classifier: each label's scores, what is confused with what, and the worst mistakes."""

from typing import Any

import numpy as np

from tunerhub.data.store import Examples
from tunerhub.metrics import mistakes
from tunerhub.metrics.base import Evaluation
from tunerhub.metrics.classification import Predictions

_MOST_DRAWN = 100
_LONGEST_TEXT = 600


def described(evaluation: Evaluation, rows: Examples, tokenizer: Any, count: int) -> dict[str, Any]:
    """As JSON values, with at most `count` mistakes."""
    predictions = Predictions.of(evaluation)
    problem = predictions.labels.problem
    worst = mistakes.most_confident(evaluation, count)
    shown: dict[str, Any] = {"problem": problem, "mistakes": []}
    for mistake in mistakes.beside_labels(evaluation, tokenizer, list(worst)):
        index, text = mistake["example"], mistake["text"]
        kept = {key: mistake[key] for key in ("reference", "prediction")}
        text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"
        shown["mistakes"].append({"row": str(rows.place(index)), "text": text, **kept, "size": worst[index]})
    if problem != "regression":
        shown["labels"] = {name: scores._asdict() for name, scores in predictions.by_label().items()}
    if problem == "single_label":
        shown["confusions"] = _confusions(predictions)
    return shown


def _confusions(predictions: Predictions) -> dict[str, Any]:
    """Of very many labels, those with the most mistakes."""
    numbers = np.array(predictions.occurring())
    is_wrong = predictions.true != predictions.predicted
    wrong = np.bincount(np.r_[predictions.true[is_wrong], predictions.predicted[is_wrong]], minlength=numbers.max() + 1)
    drawn = np.sort(numbers[np.argsort(-wrong[numbers], kind="stable")[:_MOST_DRAWN]]).tolist()
    names = [predictions.labels.names[number] for number in drawn]
    return {"names": names, "counts": predictions.confusions(drawn).tolist(), "is_whole": len(drawn) == len(numbers)}
