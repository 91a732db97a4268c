"""Telling kinds of model apart, and finding the language model inside one that also sees or hears."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torch import nn
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as SEEING
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES as MULTIMODAL

from tunerhub.distributed.sharded import whole_shape

HeadKind = Literal["causal", "seq2seq", "encoder"]
_CLASSIFIER = "ForSequenceClassification"
# What a projector is called where it is inside the tower.
_PROJECTORS = ("merger", "projector", "connector", "vision_adapter")


def head_kind(stored: Mapping[str, Any]) -> HeadKind:
    """From config.json, which leaves out what the architecture has by default."""
    kind = str(stored.get("model_type"))
    usual = kind in CONFIG_MAPPING and getattr(CONFIG_MAPPING[kind], "is_encoder_decoder", False)
    if stored.get("is_encoder_decoder", usual):
        return "seq2seq"
    is_decoder = stored.get("is_decoder") or stored.get("causal") or _is_stored_as(stored, CAUSAL.get(kind))
    return "encoder" if kind in MASKED and not is_decoder else "causal"


def is_encoder(config: PreTrainedConfig) -> bool:
    return head_kind(config.to_dict()) == "encoder"


def is_classifier_name(architecture: str) -> bool:
    return architecture.endswith(_CLASSIFIER)


def classifies(config: PreTrainedConfig) -> bool:
    """Whether its head scores whole sequences, as a classifier's and a reward model's do."""
    return any(map(is_classifier_name, getattr(config, "architectures", None) or ()))


def head_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By name, all that a classifier has after its last layer. BERT keeps a part of that inside, as its pooler."""
    if not classifies(model.config):
        return {}
    backbone = model.base_model
    head = {module for module in model.children() if module is not backbone} | {getattr(backbone, "pooler", None)}
    return {name: module for name, module in model.named_modules() if module in head and list(module.parameters())}


def in_head(model: PreTrainedModel) -> set[nn.Module]:
    """Those modules, and all inside them."""
    return {part for module in head_modules(model).values() for part in module.modules()}


def head_weights(model: PreTrainedModel) -> set[nn.Parameter]:
    return {weight for module in head_modules(model).values() for weight in module.parameters()}


def without_adapter(model: Any) -> PreTrainedModel:
    """The transformers model inside a peft model. Its layers are still adapted."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _is_stored_as(stored: Mapping[str, Any], architecture: str | None) -> bool:
    return architecture in (stored.get("architectures") or ())


def auto_class(config: PreTrainedConfig) -> Any:
    """For a multimodal checkpoint, AutoModelForCausalLM may drop the towers and rename the rest."""
    if classifies(config):
        return AutoModelForSequenceClassification
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    return AutoModelForMultimodalLM if config.model_type in MULTIMODAL else AutoModelForCausalLM


def task(config: PreTrainedConfig) -> str:
    """As the hubs and transformers' pipelines name it."""
    if classifies(config):
        return "text-classification"
    return "text2text-generation" if config.is_encoder_decoder else "text-generation"


def peft_task(model: PreTrainedModel) -> str | None:
    """None where the auto class of peft's task would load another architecture, and the adapter would do nothing."""
    if classifies(model.config):
        return "SEQ_CLS"
    if model.config.is_encoder_decoder:
        return "SEQ_2_SEQ_LM"
    kind, loaded = model.config.model_type, type(model).__name__
    return None if loaded == MULTIMODAL.get(kind) and loaded != CAUSAL.get(kind) else "CAUSAL_LM"


def language_model(model: PreTrainedModel) -> set[nn.Module]:
    """The modules that text goes through, with the head."""
    if model.config.model_type not in MULTIMODAL and not model.config.is_encoder_decoder:
        return set(model.modules())
    towers = [model.get_encoder(modality) for modality in ("image", "video", "audio")]
    towers = [tower for tower in towers if tower not in (None, model, model.base_model)]
    text = [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]
    text += head_modules(model).values()
    if model.config.is_encoder_decoder:
        text.append(model.get_encoder())
    in_text = {part for module in text if module is not None for part in module.modules()}
    return in_text - {part for tower in towers for part in tower.modules()}


def sees(config: PreTrainedConfig) -> bool:
    """Whether it is a decoder that writes about images."""
    return config.model_type in SEEING and not (config.is_encoder_decoder or classifies(config))


def vision_modules(model: PreTrainedModel) -> set[nn.Module]:
    """The tower and the projector: all that is neither for text nor for sound."""
    if not sees(model.config):
        return set()
    return {module for name, module in model.named_modules() if "audio" not in name} - language_model(model)


def projector(model: PreTrainedModel) -> set[nn.Module]:
    """What turns the tower's output into the language model's input."""
    tower = model.get_encoder("image")
    inside = () if tower in (None, model, model.base_model) else tower.named_modules()
    own = {module for name, module in inside if not any(word in name for word in _PROJECTORS)}
    return vision_modules(model) - own


def any_trains(modules: Iterable[nn.Module]) -> bool:
    return any(weight.requires_grad for module in modules for weight in module.parameters(recurse=False))


def expert_blocks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "experts" in dict(module.named_children())]


def fused_experts(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """By name, the language model's weights that are a stack of matrices, one for each expert."""
    text = language_model(model)
    return {
        f"{name}.{key}": weight
        for name, module in model.named_modules()
        if module in text and "Experts" in type(module).__name__
        for key, weight in module.named_parameters(recurse=False)
        if len(whole_shape(weight)) == 3
    }
