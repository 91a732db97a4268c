"""Training some of the model's own weights."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import nn
from transformers import PreTrainedModel

from tunerhub import console
from tunerhub.distributed.sharded import whole_shape
from tunerhub.errors import UserError, suggest
from tunerhub.models import embeddings
from tunerhub.models.parts import classifies, head_weights
from tunerhub.models.placement import Placement
from tunerhub.models.source import ModelSource
from tunerhub.tuners.full import Full


class Freeze(Full):
    """Train the last layers, or the weights that patterns name, and freeze the rest. The result is a whole model."""

    class Options(Full.Options):
        last_layers: PositiveInt | None = None
        """How many of the decoder's last layers train. With no patterns either, 2."""
        train: list[str] = Field(default_factory=list)
        """What else trains, by whole parts of a name, in which * is a wildcard: `lm_head`, `layers.*.mlp`."""
        frozen: list[str] = Field(default_factory=list)
        """What stays frozen even so. Given alone, everything else trains."""

    options: Options

    def place(self, placement: Placement) -> Placement:
        return replace(placement, trains_base=True)  # Only what trains is widened to fp32.

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int], source: ModelSource) -> nn.Module:
        super().apply(model, token_ids, source)
        options = self.options
        everything = {weight for weight in model.parameters() if weight.requires_grad}
        count = options.last_layers or (0 if options.train or options.frozen else 2)
        chosen = _last_layers(model, count) | self._matching(model, "train") if count or options.train else everything
        chosen |= {weight for module in options.vision_modules(model) for weight in module.parameters(recurse=False)}
        frozen = self._matching(model, "frozen")
        tables = set(embeddings.matrices(model))
        if set(token_ids) - {_padding_id(model)}:
            if tables & frozen:
                raise UserError(
                    "tuner.frozen holds the embeddings, but the data has tokens that are new to the model, or ends "
                    "answers with one that it doesn't stop on. Take the embeddings out of tuner.frozen, or do "
                    "without those tokens."
                )
            if tables - chosen:
                console.note("the embeddings train too, for the sake of the added tokens.")
            chosen |= tables
        trained = (chosen & everything) - frozen | head_weights(model)
        for parameter in model.parameters():
            parameter.requires_grad = parameter in trained
        return model

    def save(self, model: Any, folder: Path) -> None:
        super().save(model, folder)
        self.describe(model, folder)

    def describe(self, model: Any, folder: Path) -> None:
        model.config.dtype = torch.float32  # Loaded as its frozen weights are stored, it would lose its training.
        super().describe(model, folder)

    def _matching(self, model: PreTrainedModel, option: str) -> set[nn.Parameter]:
        named = dict(model.named_parameters(remove_duplicate=False))
        chosen = set()
        for pattern in self.layout.names(*getattr(self.options, option)):
            matches = {weight for name, weight in named.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
            if not matches:
                parts = dict.fromkeys(part for name in named for part in name.split(".") if not part.isdigit())
                raise UserError(f"tuner.{option}: {pattern!r} matches no weight. {suggest(pattern, parts)}")
            chosen |= matches
        return chosen


def _padding_id(model: PreTrainedModel) -> int | None:
    return (model.config.get_text_config() if classifies(model.config) else model.generation_config).pad_token_id


def _last_layers(model: PreTrainedModel, count: int) -> set[nn.Parameter]:
    """The stack of layers is the list of modules that has the most weights."""
    decoder = model.get_decoder()
    inside = model if isinstance(decoder, nn.Linear) else decoder
    lists = (module for module in inside.modules() if isinstance(module, nn.ModuleList))
    stack = max(lists, key=_weight_count, default=nn.ModuleList())
    if count > len(stack):
        raise UserError(f"tuner.last_layers is {count}, but the model has {len(stack)} layers.")
    return {parameter for layer in list(stack)[len(stack) - count :] for parameter in layer.parameters()}


def _weight_count(module: nn.Module) -> int:
    return sum(whole_shape(weight).numel() for weight in module.parameters())
