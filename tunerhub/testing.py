"""Tiny random models, for the tests of tunerhub and of its plugins. Nothing is downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tunerhub.preprocessors.templates import BUILT_IN

__all__ = ["tiny_model", "tiny_tokenizer"]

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
    # Large enough that attention and positions have a say in the output, so that a fault in either shows.
    "initializer_range": 0.15,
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
    shape = {key: value for key, value in _SHAPE.items() if key in vars(usual) or key in usual.attribute_map}
    ids = {key: getattr(tokenizer, key) for key in ("eos_token_id", "pad_token_id", "bos_token_id")}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        settings = shape | ids | {"vocab_size": len(tokenizer)} | config
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)
