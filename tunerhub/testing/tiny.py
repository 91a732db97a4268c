"""Tiny random models, for the tests of tunerhub and of its plugins. Nothing is downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from tunerhub.models import parts
from tunerhub.preprocessors.templates import BUILT_IN

_TEXT = (
    "system\nuser\nassistant\n\nWhat is the sum of one and two? The answer is three. Answer: yes. Answer: no. "
    "Hello there, how are you? I am well, thank you. Tell me a story about the quick brown fox and the lazy dog."
)
_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    **dict.fromkeys(("d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("num_decoder_layers", "decoder_layers", "depth"), 2),
    **dict.fromkeys(("decoder_attention_heads", "num_heads"), 4),
    **dict.fromkeys(("cross_attention_hidden_size", "out_hidden_size"), 32),
    # Large enough that attention and positions have a say in the output, so that a fault in either shows.
    **dict.fromkeys(("initializer_range", "init_std"), 0.15),
}


def tiny_tokenizer(
    special: Sequence[str] = ("<|im_start|>", "<|im_end|>"),
    eos_token: str | None = "<|im_end|>",
    pad_token: str | None = "<pad>",
    bos_token: str | None = None,
    chat_template: str | None = BUILT_IN["chatml"],
) -> Any:
    """A byte-level BPE tokenizer of about 350 tokens. If it has a BOS, it puts that in front of every text."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokens = list(dict.fromkeys(token for token in (pad_token, bos_token, eos_token, *special) if token))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=346 + len(tokens), special_tokens=tokens, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([_TEXT], trainer)
    if bos_token:
        first = [(bos_token, backend.token_to_id(bos_token))]
        backend.post_processor = processors.TemplateProcessing(single=f"{bos_token} $A", special_tokens=first)
    roles = {"eos_token": eos_token, "pad_token": pad_token, "bos_token": bos_token}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **roles)


def tiny_model(
    folder: str | Path, model_type: str = "llama", tokenizer: Any = None, seed: int = 0, **config: Any
) -> Path:
    """Save a two-layer model of one of transformers' architectures, with a tokenizer. `config` changes its config."""
    tokenizer = tiny_tokenizer() if tokenizer is None else tokenizer
    usual = AutoConfig.for_model(model_type)
    ids = {key: getattr(tokenizer, key) for key in ("eos_token_id", "pad_token_id", "bos_token_id")}
    settings = _shrunk(usual, ids | {"vocab_size": len(tokenizer)})
    if usual.is_encoder_decoder and not usual.sub_configs:
        with_eos = getattr(usual, "decoder_start_token_id", None) == usual.eos_token_id
        settings["decoder_start_token_id"] = tokenizer.eos_token_id if with_eos else tokenizer.pad_token_id
    for key, value in config.items():
        settings[key] = settings[key] | value if key in usual.sub_configs else value
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        tiny = AutoConfig.for_model(model_type, **settings)
        parts.auto_class(tiny).from_config(tiny).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def _shrunk(usual: Any, vocabulary: dict[str, Any]) -> dict[str, Any]:
    shape = {key: value for key, value in _SHAPE.items() if key in vars(usual) or key in usual.attribute_map}
    settings = shape | vocabulary
    for key in usual.sub_configs:
        inner = getattr(usual, key, None)
        if inner:
            settings[key] = _shrunk(inner, vocabulary if hasattr(inner.get_text_config(), "vocab_size") else {})
    return settings
