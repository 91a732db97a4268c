"""Opening a model with a head that scores whole sequences, as transformers' sequence classifiers have."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from tunerhub.errors import UserError
from tunerhub.models import parts
from tunerhub.models.labels import Labels
from tunerhub.models.quiet import quiet_libraries

_AUTO_CLASS = AutoModelForSequenceClassification.__name__
_UNLOADED = "_tunerhub_unloaded"


def check_has_class(config: Any, name: str) -> None:
    own_code = getattr(config, "auto_map", None) or {}
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and _AUTO_CLASS not in own_code:
        raise UserError(
            f"transformers has no sequence classifier for {config.model_type} models, so {name} can't be given a "
            "head. Choose a model of another architecture."
        )


def configure(config: Any, labels: Labels) -> None:
    """From then on, the config loads as a classifier with these labels."""
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        name = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__
    else:
        name = config.auto_map[_AUTO_CLASS].rpartition(".")[2]
    config.architectures = [name]
    for key, value in labels.as_config().items():
        setattr(config, key, value)


def settle_padding(config: Any, tokenizer: Any, is_named: bool) -> None:
    """Make a decoder's scores the same in a padded batch as alone, wherever the result is opened.

    Its stock classifier reads the last token that isn't the config's padding id, so the tokenizer must pad with that.
    With `is_named`, the user has chosen the tokenizer's padding token.
    """
    text = config.get_text_config()
    added = tokenizer.get_added_vocab().values()
    # The base's own comes first, since an adapter may be opened with the base's config.
    own = None if is_named else getattr(text, "pad_token_id", None)
    offered = (own if own in added else None, tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    chosen = next((index for index in offered if index is not None and index < text.vocab_size), None)
    if chosen is None or (is_named and chosen != tokenizer.pad_token_id):
        raise UserError(
            "a classifier on a decoder must be padded with a token that its base already has. Name one in "
            "preprocessor.plugins.special_tokens.pad_token."
        )
    config.pad_token_id = text.pad_token_id = chosen
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(chosen)
    # Padding on the left would shift the positions, and GPT-2 would add embeddings for the token types.
    inputs = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
    for key, value in (("padding_side", "right"), ("model_input_names", inputs)):
        setattr(tokenizer, key, value)
        tokenizer.init_kwargs[key] = value


def unquantised_head(quantization: Any, config: Any) -> Any:
    """bitsandbytes' config, but leaving the whole head as it is, so that it can train."""
    if not (quantization and parts.classifies(config)):
        return quantization
    with quiet_libraries(), torch.device("meta"):
        empty = AutoModelForSequenceClassification.from_config(copy.deepcopy(config), trust_remote_code=False)
    quantization = copy.deepcopy(quantization)
    quantization.llm_int8_skip_modules = list(parts.head_modules(empty))
    return quantization


def note_unloaded(model: Any, lacking: Collection[str]) -> list[str]:
    """Remembers which of the head's weights the checkpoint didn't give, and returns all others that it didn't."""
    head = tuple(f"{name}." for name in parts.head_modules(model))
    setattr(model, _UNLOADED, {name.rpartition(".")[0] for name in lacking if name.startswith(head)})
    return [name for name in lacking if not name.startswith(head)]


def unloaded_layers(model: Any) -> set[str]:
    return set(getattr(model, _UNLOADED, ()))


@torch.no_grad()
def start_head(model: Any, seed: int, has_other_labels: bool) -> None:
    """New layers start as in transformers, but from the seed alone, so that no engine or device changes them."""
    head = parts.in_head(model)
    layers = {name: layer for name, layer in model.named_modules() if layer in head and isinstance(layer, nn.Linear)}
    new = unloaded_layers(model).union(list(layers)[-1:] if has_other_labels else ())
    spread = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    generator = torch.Generator().manual_seed(seed)
    for layer in (layer for name, layer in layers.items() if name in new):
        layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator) * spread)
        if layer.bias is not None:
            layer.bias.zero_()
