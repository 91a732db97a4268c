"""A draw follows the distribution that transformers' own temperature and top-p give."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from tunerhub.generation.choosing import draw
from tunerhub.generation.samples import Decoding

DRAWS, LOGITS = 20_000, torch.tensor([0.3, 2.0, -1.0, 1.1, -torch.inf, 0.0, 1.7, -3.0])


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (2.0, 0.8), (1.0, 0.5), (1.0, 0.0)])
def test_tokens_come_as_often_as_their_probabilities_say(temperature, top_p):
    warped = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, LOGITS[None]))
    expected = warped[0].softmax(0)
    uniform = torch.rand(2 * DRAWS, len(LOGITS), generator=torch.Generator().manual_seed(0))
    decodings = [Decoding(1, temperature, top_p), Decoding(1, 3.0, 0.3)] * DRAWS  # Its neighbours' differ.
    tokens = draw(LOGITS.expand_as(uniform), uniform, decodings)[::2]
    shares = tokens.bincount(minlength=len(LOGITS)) / DRAWS
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / DRAWS).sqrt()).all()


def test_a_tiny_temperature_is_greedy_even_with_the_least_and_the_most_noise():
    uniform = torch.where(LOGITS.max() == LOGITS, 0.0, 1 - 2**-24)
    assert draw(LOGITS[None], uniform[None], [Decoding(1, 1e-300, 0.9)]).tolist() == [1]
