"""The rows of a model's input embedding and output head."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BLOCK = 8192


def size(model: "PreTrainedModel") -> int:
    layer = model.get_input_embeddings()
    weight = getattr(layer, "original_module", layer).weight  # peft's wrapper would make a copy with its rows in.
    return getattr(weight, "ds_shape", weight.shape)[0]  # Under ZeRO-3 its own shape is (0,).


def is_tied(model: "PreTrainedModel") -> bool:
    head = model.get_output_embeddings()
    return head is None or head.weight is model.get_input_embeddings().weight


def only_claims_a_tie(model: "PreTrainedModel") -> bool:
    """The config says tied, but the checkpoint has a head of its own. transformers reads every T5 v1.1 so."""
    both = (
        model.get_input_embeddings(),
        model.get_decoder().get_input_embeddings() if model.config.is_encoder_decoder else None,
    )
    head = model.get_output_embeddings()
    apart = head is not None and all(layer is None or head.weight is not layer.weight for layer in both)
    return apart and bool(getattr(model.config, "tie_word_embeddings", False))


def layers(model: "PreTrainedModel") -> list[Any]:
    """The input embedding, and the head and a decoder's embedding where they don't share its matrix."""
    first, others = model.get_input_embeddings(), [model.get_output_embeddings()]
    if model.config.is_encoder_decoder:
        others.insert(0, model.get_decoder().get_input_embeddings())
    return [first, *(layer for layer in others if layer is not None and layer.weight is not first.weight)]


def matrices(model: "PreTrainedModel") -> list[Tensor]:
    return list(dict.fromkeys(layer.weight for layer in layers(model)))


@torch.no_grad()
def grow(model: "PreTrainedModel", rows: int) -> None:
    """Make room for this many rows. Many models have spare ones, and a plain resize would cut those off."""
    old = size(model)
    if rows <= old:
        return
    if claims := only_claims_a_tie(model):
        model.config.tie_word_embeddings = False  # Or the resize would overwrite the head with the embedding.
    model.resize_token_embeddings(rows, mean_resizing=False)
    if claims:
        model.config.tie_word_embeddings = True
    halves = [getattr(model.config, key, None) for key in ("encoder", "decoder")]
    for half in [*halves, getattr(halves[0], "text_config", None), model.config if any(halves) else None]:
        if half and getattr(half, "vocab_size", None) == old:
            half.vocab_size = rows  # transformers grows both halves of a T5Gemma, and records that for only one.
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        # An adapter doesn't store a head's bias, so this must be what a stock resize gives.
        bias[old:] = bias[:old].float().mean()


@torch.no_grad()
def start_rows(model: "PreTrainedModel", pieces: Mapping[int, Sequence[int]], real: int) -> None:
    """Set each row to the mean of its pieces' rows, or with no pieces to the mean of the first `real` rows."""
    for matrix in matrices(model) if pieces else ():
        mean = sum(block.float().sum(0) for block in matrix[:real].split(_BLOCK)) / real
        for index, ids in pieces.items():
            known = [piece for piece in ids if piece < real]
            matrix[index] = matrix[known].float().mean(0) if known else mean


@torch.no_grad()
def never_trained(model: "PreTrainedModel", ids: Sequence[int], real: int) -> list[int]:
    """The tokens that pre-training never saw. Their rows are nearly zero, or nearly equal to other such rows."""
    found: set[int] = set()
    for matrix in matrices(model) if ids else ():
        rows = matrix[list(ids)].float()
        lengths, twins = [], torch.zeros(len(ids), dtype=torch.long, device=matrix.device)
        for block in matrix[:real].split(_BLOCK):
            lengths.append(block.float().norm(dim=1))
            cosines = rows @ block.float().T / (rows.norm(dim=1)[:, None] * lengths[-1]).clamp_min(1e-30)
            twins += (cosines > 0.999).sum(1)
        faint = rows.norm(dim=1) < 0.01 * torch.cat(lengths).median()
        # Each row matches itself, and one more match may be a deliberate copy.
        found.update(index for index, untrained in zip(ids, (faint | (twins > 2)).tolist(), strict=True) if untrained)
    return sorted(found)
