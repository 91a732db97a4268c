"""From logits to the next token. A sample draws from a generator of its own, so no other sample changes it."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tunerhub.generation.samples import Decoding, Sample
from tunerhub.generation.stopping import stop_ids


class Chooser:
    """Takes the stop tokens from the model's generation config, and none of its penalties, bans or sampling."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._stops = set(stop_ids(model))
        # The rows that pad a vocabulary stand for no token, so that ban holds.
        self._spare = [token for token in model.generation_config.suppress_tokens or () if token >= len(tokenizer)]
        self._generators: WeakKeyDictionary[Sample, torch.Generator] = WeakKeyDictionary()

    def advance(self, samples: Sequence[Sample], logits: Tensor) -> Tensor:
        """Give each sample that hasn't ended a token from its row of logits. Returns a token for every row."""
        logits = logits.float()
        spare = [token for token in self._spare if token < logits.shape[1]]
        if spare:
            logits[:, spare] = -torch.inf
        tokens = logits.argmax(1)
        is_finite = logits.amax(1).isfinite()
        rows = [row for row, sample in enumerate(samples) if sample.decoding.temperature and not sample.end]
        if rows:
            noise = torch.stack([self._uniform(samples[row], logits[row]) for row in rows])
            tokens[rows] = draw(logits[rows], noise, [samples[row].decoding for row in rows])
        for sample, token in zip(samples, tokens.where(is_finite, -1).tolist(), strict=True):
            if token < 0:
                sample.fail("the model's logits are not finite. If it computes in fp16, try model.dtype=bf16 or fp32.")
            elif not sample.end:
                sample.append(token, token in self._stops)
        return tokens

    def _uniform(self, sample: Sample, like: Tensor) -> Tensor:
        if sample not in self._generators:
            [seed] = np.random.SeedSequence(sample.seed).generate_state(1, np.uint64)
            self._generators[sample] = torch.Generator(like.device).manual_seed(int(seed))
        return torch.rand(like.shape, generator=self._generators[sample], device=like.device)


def draw(logits: Tensor, uniform: Tensor, decodings: Sequence[Decoding]) -> Tensor:
    """The likeliest token after Gumbel noise, which is a draw from the softmax.

    Rounding changes it only where two tokens all but tie. A draw from the running sum of the probabilities would move
    with the rounding of every token before it, and so with the batch.
    """
    temperature, top_p = logits.new_tensor([(each.temperature, each.top_p) for each in decodings]).T[:, :, None]
    least = torch.finfo(logits.dtype).tiny
    scaled = (logits - logits.amax(1, keepdim=True)) / temperature.clamp_min(least)
    noisy = scaled - uniform.clamp_min(least).log().neg().log()
    tokens = noisy.argmax(1, keepdim=True)
    if all(decoding.top_p >= 1 for decoding in decodings):
        return tokens[:, 0]
    # A token outside the nucleus rules out all that are no likelier. A few rounds of that cost less than a sort.
    probabilities = scaled.softmax(1)
    while True:
        is_likelier = scaled > scaled.gather(1, tokens)
        before = (probabilities * is_likelier).sum(1, keepdim=True)
        is_outside = (before >= top_p) & (before > 0) & (top_p < 1)
        if not is_outside.any():
            return tokens[:, 0]
        tokens = noisy.masked_fill_(is_outside & ~is_likelier, -torch.inf).argmax(1, keepdim=True)
