"""Baichuan2's head, which uses each row divided by its length.

Frozen rows are divided once, on loading. Rows that train are divided in every pass, with gradients through the
division, and again when they are saved, so that what is saved is right in a plain Llama.
"""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from torch.nn import functional

from tunerhub import UserError

_SHORTEST = 1e-12
_BLOCK = 8192


def unit_rows(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Divided in fp32, a block at a time, since the whole head would take 2 GB so."""
    blocks = [functional.normalize(block.float(), dim=-1, eps=_SHORTEST).to(dtype) for block in rows.split(_BLOCK)]
    return torch.cat(blocks)


def normalise_what_trains(head: nn.Module) -> None:
    if isinstance(head, BaseTunerLayer):
        raise UserError("tuner.target_modules names lm_head, but Baichuan2's normalised head can't take an adapter.")
    if isinstance(head, TrainableTokensWrapper):
        rows = head.token_adapter.trainable_tokens_delta
        rows.__class__ = _UnitRows
        rows.register_state_dict_post_hook(_save_unit_rows)
    for layer in head.modules():
        # A model that is passed as an object may have been through here before.
        if type(layer) is nn.Linear and layer.weight.requires_grad:
            layer.__class__ = _UnitHead
            layer.register_state_dict_post_hook(_save_unit_rows)


class _UnitHead(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # Dividing the logits is the same as dividing the rows, and needs no second matrix.
        return super().forward(input) / self.weight.norm(dim=1).clamp_min(_SHORTEST)


class _UnitRows(nn.ParameterDict):
    """peft's store of the added tokens' rows. peft multiplies by them itself, without calling the head, and offers no
    hook there; but every pass and every merge takes them from here by the adapter's name."""

    def __getitem__(self, key: str) -> Tensor:
        rows = super().__getitem__(key)
        return unit_rows(rows, rows.dtype)

    def items(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters themselves, which peft freezes and thaws through this."""
        return self.named_parameters()


def _save_unit_rows(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for name, _ in module.named_parameters():
        state[prefix + name] = unit_rows(state[prefix + name], state[prefix + name].dtype)
