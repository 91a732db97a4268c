"""Supervised fine-tuning."""

from torch import Tensor

from tunerhub.forward.readout import Scores
from tunerhub.trainers.base import Trainer


class Sft(Trainer):
    """Cross-entropy on the target tokens."""

    def loss(self, scores: Scores) -> Tensor:
        return -scores.log_probs.sum()


class Seq2Seq(Sft):
    """Cross-entropy on the target tokens of an encoder-decoder, given its source."""
