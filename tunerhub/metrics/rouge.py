"""ROUGE: the words that an answer shares with its reference."""

from statistics import fmean
from typing import ClassVar

import regex
from rouge_score.rouge_scorer import RougeScorer

from tunerhub.metrics.answers import HAN, OTHER_UNSPACED
from tunerhub.metrics.base import Evaluation, Metric

_WORD = regex.compile(rf"(?V1)[{HAN}{OTHER_UNSPACED}]|[\p{{L}}\p{{M}}\p{{N}}--{HAN}{OTHER_UNSPACED}]+")


class _Words:
    """rouge-score's own tokenizer drops all but a-z and 0-9. This one agrees with it on such text."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


class RougeL(Metric):
    """ROUGE-L of greedy answers: the mean F1, from 0 to 1. In Chinese, each character counts as a word."""

    generates = True
    reads_trainer = False
    variant: ClassVar[str] = "rougeL"

    def compute(self, evaluation: Evaluation) -> float:
        scorer = RougeScorer([self.variant], tokenizer=_Words())
        scores = (scorer.score(answer.reference, answer.prediction) for answer in evaluation.answers)
        return fmean(score[self.variant].fmeasure for score in scores)


class Rouge1(RougeL):
    """ROUGE-1 of greedy answers: the mean F1 of their words, from 0 to 1."""

    variant = "rouge1"


class Rouge2(RougeL):
    """ROUGE-2 of greedy answers: the mean F1 of their pairs of words, from 0 to 1."""

    variant = "rouge2"
