"""A model with shapes and no weights, built from its config alone, and the path that it would probably take."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunerhub import console
from tunerhub.config.schema import ModelOptions
from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.forward import classifier_probe, mixers, probe
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.head import Head
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.models import embeddings, parts, quantised
from tunerhub.models.family import loading
from tunerhub.models.placement import Placement


def model_of(config: Any, options: ModelOptions, placement: Placement) -> Any:
    attention = "eager" if options.attn_implementation == "eager" else None  # Others may need a GPU to be named.
    with loading("architecture", str(options.name)), torch.device("meta"):
        model = parts.auto_class(config).from_config(
            copy.deepcopy(config),
            dtype=placement.dtype,
            attn_implementation=attention,
            trust_remote_code=options.trust_remote_code,
        )
    stored = getattr(config, "quantization_config", None)
    bits = _bits(dict(stored or placement.quantization or {}))
    if bits:
        for module in set(model.modules()) - parts.in_head(model) - {model.get_output_embeddings()}:
            if isinstance(module, nn.Linear | Conv1D):
                quantised.sketch(module, bits)
    elif stored:
        console.note("the model is stored quantised, but its weights are counted as if it were not.")
    return model


def likely_path(model: Any, mode: str, longest: int, budget: int) -> ForwardPath:
    """What the probe would find, as far as a model without weights can tell. `mode` is train.packing."""
    if mode == "off":
        return ForwardPath()
    if parts.classifies(model.config):
        with suppress(Unsupported):
            if model.is_backend_compatible() or mixers.find(model):
                return classifier_probe.packed_path(model, longest, budget)
        return ForwardPath()
    head = Head(model.get_output_embeddings(), embeddings.size(model))
    if not model.config.is_encoder_decoder:
        with suppress(Unsupported):
            probe.check_config(model.config.get_text_config(), longest, budget)
            packed = ForwardPath(packed=True, head=head, mixing=mixers.mixing_of(model))
            if packed.mixing or mixers.attends(model):
                _rehearse(model, packed)
                return packed
    return ForwardPath(head=head)


@torch.no_grad()
def _rehearse(model: Any, path: ForwardPath) -> None:
    """Begin a pass without values, since what a model gives its attention or its mixers only shows there."""
    scorer = Scorer(model, path)
    try:
        with scorer.mode(training=False):
            scorer.states(packing.tree([Example(np.arange(3))]))
    except Unsupported:
        raise
    except Exception:
        return  # It has come to a kernel, or whatever else needs values, and was not refused on the way.


def _bits(quantization: dict[str, Any]) -> int | None:
    if quantization.get("load_in_4bit") or quantization.get("_load_in_4bit"):
        return 4
    if quantization.get("load_in_8bit") or quantization.get("_load_in_8bit"):
        return 8
    return quantization.get("bits")
