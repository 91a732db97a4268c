"""Rounding a vocabulary that has grown up to a multiple of 64. A GPU multiplies slowly by a head of an odd size."""

from typing import Any

import torch
from accelerate.hooks import add_hook_to_module, remove_hook_from_module
from peft.tuners.lora import LoraLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from tunerhub.models import embeddings

MULTIPLE = 64


def add_rows(model: Any) -> None:
    """For a model that is saved whole. The rows are part of it, here as under stock loading, and stand for no token.

    They start at the mean, so their logit starts as the mean logit, and the generation config bans them.
    """
    tokens = embeddings.size(model)
    embeddings.grow(model, _rounded_up(tokens))
    spare = list(range(tokens, embeddings.size(model)))
    if spare:
        config = model.generation_config
        config.suppress_tokens = [*(config.suppress_tokens or ()), *spare]


def add_hidden_rows(model: Any) -> None:
    """For a model with an adapter, which stock peft opens with a row for each token and no more.

    Only the matrices are padded. The logits, the config and `state_dict` stay as they were, and so does the softmax.
    """
    head = model.get_output_embeddings()
    tokens = embeddings.size(model)
    if head is None or tokens == _rounded_up(tokens) or not _is_plain(head):
        return
    parts = [*model.get_input_embeddings().modules(), *head.modules()]
    if any(isinstance(part, LoraLayer) for part in parts):
        return  # Its own matrices have a row or a column for each token.
    matrices = {part.weight for part in parts if isinstance(part, nn.Embedding | nn.Linear)}
    candidates = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.Linear)]
    layers = [layer for layer in candidates if layer.weight in matrices]
    for tensor in {tensor for layer in layers for tensor in layer.parameters(recurse=False)}:
        embeddings.extend(tensor, tokens, _rounded_up(tokens))
    for layer in layers:
        if isinstance(layer, nn.Linear):
            layer.out_features = tokens  # peft builds a tied copy of the head with its sizes the wrong way round.
        layer.register_state_dict_post_hook(_save_real_rows)
        layer.register_load_state_dict_pre_hook(_load_real_rows)
    for part in head.modules():
        if type(part) in _TRIMMING:
            _change_class(part, _TRIMMING[type(part)])


class _TrimmedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input)[..., : self.out_features].contiguous()


class _TrimmedRows(TrainableTokensWrapper):  # type: ignore[misc]
    """peft multiplies by the head's matrix itself, without calling the layer."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tokens = self.token_adapter.get_base_layer().out_features
        return super().forward(x, *args, **kwargs)[..., :tokens].contiguous()


_TRIMMING: dict[type, type] = {nn.Linear: _TrimmedLinear, TrainableTokensWrapper: _TrimmedRows}


def _rounded_up(rows: int) -> int:
    return rows + -rows % MULTIPLE


def _is_plain(head: nn.Module) -> bool:
    """A plugin's head may do anything with its rows, and a checkpoint with a padded bias would not open as a model."""
    layers = [part for part in head.modules() if isinstance(part, nn.Linear)]
    return bool(layers) and all(
        type(layer) in (nn.Linear, _TrimmedLinear) and not getattr(layer.bias, "requires_grad", False)
        for layer in layers
    )


def _change_class(module: nn.Module, new: type) -> None:
    """A hook on the module would rule out threads, and the chunked head calls `forward` past hooks."""
    hook = vars(module).get("_hf_hook")  # Under a device map, it has taken hold of the old `forward`.
    if hook:
        remove_hook_from_module(module)
    module.__class__ = new
    if hook:
        add_hook_to_module(module, hook)


def _real_rows(layer: Any) -> int:
    return layer.num_embeddings if isinstance(layer, nn.Embedding) else layer.out_features


def _save_real_rows(layer: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for name, _ in layer.named_parameters(recurse=False):
        state[prefix + name] = state[prefix + name][: _real_rows(layer)]


def _load_real_rows(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, padded in layer.named_parameters(recurse=False):
        given = state.get(prefix + name)
        if given is not None and len(given) == _real_rows(layer):
            state[prefix + name] = torch.cat([given, padded.detach()[len(given) :].to(given)])
