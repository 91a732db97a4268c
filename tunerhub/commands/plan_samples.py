"""For `plan`: the samples that a trainer may draw, and the memory that drawing them takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tunerhub.build.builder import Builder
from tunerhub.data import packing
from tunerhub.data.examples import IGNORE, Example, TokenSequence, last_answer
from tunerhub.data.store import Examples, unkept
from tunerhub.forward import needs
from tunerhub.generation.cache import KEPT_TOKENS
from tunerhub.generation.limits import Limits
from tunerhub.models import embeddings

# The cache grows by half at a time.
_GROWTH = 1.5
# The logits in fp32, the noise, and what `choosing.draw` makes of them.
_BYTES_A_LOGIT = 7 * 4


def largest_update(builder: Builder, rows: Examples) -> list[Example]:
    """What the trainer makes of these rows if all samples go to their limit, and share only their prompts."""
    trainer, limit = builder.trainer, builder.length_limit
    examples = []
    for row, most in zip(rows, np.broadcast_to(trainer.new_tokens(rows), len(rows)).tolist(), strict=True):
        start = last_answer(row.labels)[0] if most else 0
        new = max(1, min(most, limit - start)) if limit else most
        if not most or len(row) >= start + new:  # Its own answer is what it trains on, or is the longer.
            examples.append(row)
            continue
        for _ in range(trainer.examples_per_row):
            sample = np.full(new, len(examples))
            examples.append(Example(np.r_[row.input_ids[:start], sample], np.r_[np.full(start, IGNORE), sample]))
    return examples


def longest_to_come(sample: Examples) -> Examples:
    """The longest example of a stream's sample, repeated to the length that a later one may have."""
    example = sample[int(sample.records["length"].argmax())]

    def stretched(part: TokenSequence) -> TokenSequence:
        if len(part.encoder_ids):
            return replace(part, encoder_ids=np.resize(part.encoder_ids, sample.bound))
        ids, labels = (np.resize(values, sample.bound) for values in (part.input_ids, part.labels))
        labels[-1] = part.labels[-1]  # What follows the last target is not computed.
        return replace(part, input_ids=ids, labels=labels)

    return unkept([Example.of(map(stretched, example.sequences), example.extras)])


def sampling_peak(
    shares: Sequence[Sequence[Example]],
    model: Any,
    needed: needs.Needs,
    dtype: torch.dtype,
    limits: Limits,
    room: int,
) -> int:
    """Of one rank's cache and pass. The sampler makes do with less `room`, until it is down to one sequence."""
    token_bytes = needs.cached_bytes(model, dtype)
    peak = 0
    for share in shares:
        _, lengths, common = packing.in_order(share)
        running = min(len(share), limits.sequences)
        added = lengths - common
        tokens = min(int(added.sum()), int(np.sort(added)[-running:].sum()) + KEPT_TOKENS)
        cache = min(int(tokens * _GROWTH) * token_bytes, limits.cache_bytes)
        logits = embeddings.size(model) * _BYTES_A_LOGIT
        wanted = cache + needed.without_gradients(min(tokens, limits.pass_tokens)) + running * logits
        least = int(lengths.max()) * token_bytes + needed.without_gradients(1) + logits
        peak = max(peak, least, min(wanted, room))
    return peak
