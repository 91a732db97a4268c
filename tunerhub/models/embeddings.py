"""The rows of a model's input embedding and output head."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tunerhub.distributed.sharded import whole_shape
from tunerhub.models import parts

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BLOCK = 8192


def size(model: "PreTrainedModel") -> int:
    layer = model.get_input_embeddings()
    layer = getattr(layer, "original_module", layer)  # peft's wrapper would make a copy with its rows in.
    rows = whole_shape(layer.weight)[0]
    return min(rows, getattr(layer, "num_embeddings", rows))  # Beside an adapter, the matrix may be padded.


def is_tied(model: "PreTrainedModel") -> bool:
    head = model.get_output_embeddings()
    return head is None or head.weight is model.get_input_embeddings().weight


def only_claims_a_tie(model: "PreTrainedModel") -> bool:
    """The config says tied, but the checkpoint has a head of its own. transformers reads every T5 v1.1 so."""
    head = model.get_output_embeddings()
    is_apart = head is not None and all(head.weight is not layer.weight for layer in _input_layers(model))
    return is_apart and bool(getattr(model.config, "tie_word_embeddings", False))


def layers(model: "PreTrainedModel") -> list[Any]:
    """The input embedding, and the head and a decoder's embedding where they don't share its matrix."""
    first, *others = [*_input_layers(model), model.get_output_embeddings()]
    return [first, *(layer for layer in others if layer is not None and layer.weight is not first.weight)]


def _input_layers(model: "PreTrainedModel") -> list[Any]:
    halves = [model, model.get_decoder()] if model.config.is_encoder_decoder else [model]
    return [layer for half in halves if (layer := half.get_input_embeddings()) is not None]


def input_and_head(model: "PreTrainedModel") -> dict[str, Any]:
    """The two layers by name, whether or not they share a matrix."""
    both = {model.get_input_embeddings(), model.get_output_embeddings()}
    return {name: module for name, module in model.named_modules() if module in both}


def matrices(model: "PreTrainedModel") -> list[Tensor]:
    return list(dict.fromkeys(layer.weight for layer in layers(model)))


@torch.no_grad()
def grow(model: "PreTrainedModel", rows: int) -> None:
    """Make room for this many rows. Many models have spare ones, and a plain resize would cut those off.

    New rows are the mean of the old ones.
    """
    old = size(model)
    if rows <= old:
        return
    # A resize would build each matrix anew, in memory. It is left with the config, and what else a model has by token.
    for layer in model.modules():
        if isinstance(layer, nn.Embedding) and any(layer.weight is matrix for matrix in matrices(model)):
            layer.num_embeddings = rows
    for matrix in matrices(model):
        extend(matrix, old, rows)
    bias = getattr(model.get_output_embeddings(), "bias", None)
    if bias is not None:  # An adapter doesn't store it, so the mean matters here: it is what a stock resize gives.
        extend(bias, old, rows)
    claims_a_tie = only_claims_a_tie(model)
    if claims_a_tie:
        model.config.tie_word_embeddings = False  # Or the resize would overwrite the head with the embedding.
    model.resize_token_embeddings(rows, mean_resizing=False)
    if claims_a_tie:
        model.config.tie_word_embeddings = True
    encoder, decoder = getattr(model.config, "encoder", None), getattr(model.config, "decoder", None)
    if encoder or decoder:  # transformers grows both halves of a T5Gemma, and records that for only one.
        for config in (encoder, decoder, getattr(encoder, "text_config", None), model.config):
            if config and getattr(config, "vocab_size", None) == old:
                config.vocab_size = rows


@torch.no_grad()
def extend(tensor: Tensor, old: int, rows: int) -> None:
    """Lengthen a parameter in place, with the mean of its old rows."""
    tensor.grad = None
    kept = tensor.detach()[:old]
    tensor.data = torch.cat([kept, kept.mean(0).expand(rows - len(kept), *kept.shape[1:])])


def lift_ban(model: "PreTrainedModel", tokens: int) -> None:
    """The rows that pad a saved model are banned in its generation config. Those below `tokens` are tokens now."""
    if parts.classifies(model.config):
        return
    config = model.generation_config
    banned = config.suppress_tokens or ()
    start = size(model)
    while start - 1 in banned:
        start -= 1
    if banned:
        config.suppress_tokens = [index for index in banned if not start <= index < tokens]


@torch.no_grad()
def start_rows(model: "PreTrainedModel", pieces: Mapping[int, Sequence[int]], real: int) -> None:
    """Set each row to the mean of its pieces' rows, or with no pieces to the mean of the first `real` rows."""
    if not pieces:
        return
    for matrix in matrices(model):
        mean = sum(block.float().sum(0) for block in matrix[:real].split(_BLOCK)) / real
        for index, ids in pieces.items():
            known = [piece for piece in ids if piece < real]
            matrix[index] = matrix[known].float().mean(0) if known else mean


@torch.no_grad()
def never_trained(model: "PreTrainedModel", ids: Sequence[int], real: int) -> list[int]:
    """The tokens that pre-training never saw. Their rows are nearly zero, or nearly equal to other such rows."""
    if not ids:
        return []
    untrained: set[int] = set()
    for matrix in matrices(model):
        rows = matrix[list(ids)].float()
        norms = []
        matches = torch.zeros(len(ids), dtype=torch.long, device=matrix.device)
        for block in matrix[:real].split(_BLOCK):
            norms.append(block.float().norm(dim=1))
            cosines = rows @ block.float().T / (rows.norm(dim=1)[:, None] * norms[-1]).clamp_min(1e-30)
            matches += (cosines > 0.999).sum(1)
        is_faint = rows.norm(dim=1) < 0.01 * torch.cat(norms).median()
        # Each row matches itself, and one more match may be a deliberate copy.
        untrained.update(compress(ids, (is_faint | (matches > 2)).tolist()))
    return sorted(untrained)
