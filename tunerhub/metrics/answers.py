"""Metrics that count right answers."""

import json
from statistics import fmean
from typing import NoReturn

from tunerhub.metrics.base import Evaluation, Metric

# The scripts that are written without spaces between words, as classes for `regex`.
HAN = r"\p{Han}"
OTHER_UNSPACED = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


class ExactMatch(Metric):
    """The share of greedy answers that equal the reference, apart from white space at either end."""

    generates = True
    reads_trainer = False

    def compute(self, evaluation: Evaluation) -> float:
        return fmean(answer.prediction == answer.reference for answer in evaluation.answers)


class ValidJson(Metric):
    """The share of greedy answers that are one JSON value as they stand, with no code fence or other text."""

    generates = True
    reads_trainer = False

    def compute(self, evaluation: Evaluation) -> float:
        return fmean(_is_json(answer.prediction) for answer in evaluation.answers)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is Python's JSON only")
