"""Telling kinds of model apart, and finding the language model inside one that also sees or hears."""

from collections.abc import Mapping
from typing import Any, Literal

from torch import nn
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES as MULTIMODAL

HeadKind = Literal["causal", "seq2seq"]


def head_kind(stored: Mapping[str, Any]) -> HeadKind:
    """From config.json, which leaves out what the architecture has by default."""
    kind = str(stored.get("model_type"))
    usual = kind in CONFIG_MAPPING and getattr(CONFIG_MAPPING[kind], "is_encoder_decoder", False)
    return "seq2seq" if stored.get("is_encoder_decoder", usual) else "causal"


def auto_class(config: PreTrainedConfig) -> Any:
    """For a multimodal checkpoint, AutoModelForCausalLM may drop the towers and rename the rest."""
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    return AutoModelForMultimodalLM if config.model_type in MULTIMODAL else AutoModelForCausalLM


def peft_task(model: PreTrainedModel) -> str | None:
    """None where the auto class of peft's task would load another architecture, and the adapter would do nothing."""
    if model.config.is_encoder_decoder:
        return "SEQ_2_SEQ_LM"
    kind, loaded = model.config.model_type, type(model).__name__
    return None if loaded == MULTIMODAL.get(kind) and loaded != CAUSAL.get(kind) else "CAUSAL_LM"


def language_model(model: PreTrainedModel) -> set[nn.Module]:
    """The modules that text goes through, with the head."""
    if model.config.model_type not in MULTIMODAL and not model.config.is_encoder_decoder:
        return set(model.modules())
    towers = [model.get_encoder(modality) for modality in ("image", "video", "audio")]
    towers = [tower for tower in towers if tower not in (model, model.base_model)]
    text = [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]
    if model.config.is_encoder_decoder:
        text.append(model.get_encoder())
    in_text = {part for module in text if module is not None for part in module.modules()}
    return in_text - {part for tower in towers for part in tower.modules()}


def expert_blocks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "experts" in dict(module.named_children())]
