"""The start-up self-check for classifiers, whose few outputs would show too little of a fault."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tunerhub.data import packing
from tunerhub.data.examples import Example, pooled
from tunerhub.forward import mixers, probe
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.head import Head
from tunerhub.forward.readout import POOLED_LOGITS
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.models import parts


def choose_path(
    model: Any, data: Iterable[Example], mode: str, dtype: torch.dtype, longest: int, budget: int
) -> ForwardPath:
    """As `probe.choose_path`."""
    trial = _Probe(model, data, dtype, longest)
    config = model.config.get_text_config()
    if mode == "on" or (mode == "auto" and not parts.is_encoder(model.config)):
        with probe.or_plain("packed attention", mode):
            packed = packed_path(model, longest, budget)
            trial.check_outputs(replace(packed, packed=False))
            trial.check_agreement(packed, packing.tree(trial.examples))
            trial.check_isolation(packed)
            return packed
    return probe.padded_if(lambda: trial.check_outputs(ForwardPath()), ForwardPath(), config, longest)


def packed_path(model: Any, longest: int, budget: int) -> ForwardPath:
    """Raises `Unsupported` for what the config and the modules show."""
    if parts.is_encoder(model.config):
        raise Unsupported("it is an encoder")
    probe.check_config(model.config.get_text_config(), longest, budget)
    head = list(parts.head_modules(parts.without_adapter(model)).values())
    if len(head) != 1:
        raise Unsupported("its head is not one module")
    return ForwardPath(packed=True, head=Head(head[0], model.config.num_labels), mixing=mixers.mixing_of(model))


class _Probe(probe.Probe):
    """Where a language model's logits are compared, it compares what the head reads, at every token."""

    @torch.no_grad()
    def check_outputs(self, path: ForwardPath) -> None:
        """In a padded batch, the path must give each example what the stock model gives it alone."""
        padding = self.model.config.get_text_config().pad_token_id
        # A decoder's own pooling would pass over a last token that is the padding id. No real example ends so.
        rows = [[*ids[:-1], ids[-1] ^ (ids[-1] == padding)] for ids in (each.input_ids for each in self.examples)]
        examples = [Example.of([pooled(row)]) for row in rows]
        expected = torch.cat([self._outputs(ForwardPath(), [example]) for example in examples])
        difference = self._outputs(path, examples) - expected
        # Outputs are often near zero by chance, but are then used on a scale of one.
        self.check_gap(float(difference.abs().max() / expected.abs().max().clamp_min(1)), expected)

    def _outputs(self, path: ForwardPath, examples: list[Example]) -> Tensor:
        scorer = Scorer(self.model, path)
        with scorer.mode(training=False):
            return scorer.read(packing.rectangle(examples), POOLED_LOGITS)[0]

    def _loss_of_last(self, scorer: Scorer, batch: packing.Batch) -> Tensor:
        return scorer.states_before_targets(batch)[-self.examples[-1].targets :, 0].sum()

    def _logits(self, path: ForwardPath, batch: packing.Batch) -> Tensor:
        scorer = Scorer(self.model, replace(path, head=Head(torch.nn.Identity(), 0)))
        with scorer.mode(training=False):
            return scorer.states_before_targets(batch).float()
