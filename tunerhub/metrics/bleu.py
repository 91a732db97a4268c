"""BLEU: the runs of words that answers share with their references."""

import regex
from sacrebleu.metrics import BLEU

from tunerhub.metrics.answers import HAN, OTHER_UNSPACED
from tunerhub.metrics.base import Evaluation, Metric


class Bleu(Metric):
    """sacreBLEU of all greedy answers, from 0 to 100, with its tokenizer for Chinese if the references have any."""

    generates = True
    reads_trainer = False

    def compute(self, evaluation: Evaluation) -> float:
        references = [answer.reference for answer in evaluation.answers]
        text = "".join(references)
        tokenize = "zh" if regex.search(HAN, text) else "13a"
        if 5 * len(regex.findall(f"[{OTHER_UNSPACED}]", text)) > len(text):
            tokenize = "char"
        predictions = [answer.prediction for answer in evaluation.answers]
        return BLEU(tokenize=tokenize, force=True).corpus_score(predictions, [references]).score
