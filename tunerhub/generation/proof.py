"""The cached attention's own check, on the model and the device as they are. The probe has seen only training's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunerhub.forward import probe
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.scorer import ForwardPath
from tunerhub.generation.limits import Limits
from tunerhub.generation.packed import PackedBatcher
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.models.placement import computed_in

LONGEST, _NEW_TOKENS = 12, 3


class _Dictation:
    """Stands in for the choice of tokens: each sample goes on as its row does, and its logits are kept."""

    def __init__(self, rows: Sequence[list[int]]) -> None:
        self.rows = {Sample(Prompt(row[:-_NEW_TOKENS]), Decoding(_NEW_TOKENS)): row for row in rows}
        self.logits: dict[Sample, list[Tensor]] = {sample: [] for sample in self.rows}
        for sample in self.rows:
            sample.room = _NEW_TOKENS

    def __call__(self, samples: Sequence[Sample], logits: Tensor) -> None:
        for sample, own in zip(samples, logits, strict=True):
            self.logits[sample].append(own.float())
            sample.append(self.rows[sample][len(sample.tokens)], is_stop=False)


def check(model: Any, path: ForwardPath, limits: Limits, text: Sequence[int]) -> None:
    """Raises `Unsupported` unless two sequences that share a prefix each get the stock model's logits."""
    ids = np.resize(text, LONGEST).tolist()
    dictation = _Dictation([ids, ids[:4] + ids[7:]])
    batcher = PackedBatcher(model, path, dictation, replace(limits, pass_tokens=2 * LONGEST), LONGEST)
    batcher.waiting.extend(dictation.rows)
    while batcher.waiting or batcher.running:
        batcher.step()
    device = next(model.get_input_embeddings().parameters()).device
    inputs = [torch.tensor([row[:-1]], device=device) for row in dictation.rows.values()]
    outputs = [model(input_ids=row, attention_mask=torch.ones_like(row), use_cache=False) for row in inputs]
    expected = torch.cat([output.logits[0, -_NEW_TOKENS:].float() for output in outputs])
    actual = torch.stack([logits for own in dictation.logits.values() for logits in own])
    gap = float(probe.gaps(expected, actual).mean())
    if expected.isfinite().all() and not gap <= probe.tolerance(model, computed_in(device)):
        raise Unsupported(f"its logits differ by {gap:.2g} of their size")
