"""ChatGLM-6B, which has a network of its own."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from tokenizers import AddedToken, processors
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tunerhub import Location, Placement, PortedFamily, SentencePieces, UserError
from tunerhub_chatglm.network import ChatGLM6BConfig
from tunerhub_chatglm.variants import require

_SETTINGS = (
    *("vocab_size", "hidden_size", "inner_hidden_size", "num_layers", "num_attention_heads", "layernorm_epsilon"),
    *("max_sequence_length", "bos_token_id", "eos_token_id", "pad_token_id", "mask_token_id", "gmask_token_id"),
)
_SPELLED = {"\n": "<n>", "\t": "<|tab|>"} | {" " * run: f"<|blank_{run}|>" for run in range(80, 1, -1)}
# Only the last answer follows <sop>. Earlier ones are part of the prompt, so each is trained in an example of its own.
_TEMPLATE = (
    "{% set rounds = messages | length > 2 %}"
    "{% for message in messages %}"
    "{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('ChatGLM-6B takes only questions and answers, in turn') }}"
    "{% elif message.role == 'user' and rounds %}"
    "{{ '[Round ' ~ loop.index0 // 2 ~ ']\\n问：' ~ message.content ~ '\\n答：' }}"
    "{% elif message.role == 'user' %}{{ message.content }}"
    "{% elif loop.last %}{{ '[gMASK]<sop>' ~ message.content ~ '<eop>' }}"
    "{% else %}{{ message.content ~ '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}[gMASK]<sop>{% endif %}"
)


class ChatGLM(PortedFamily):
    """ChatGLM-6B, which reads its prompt in both directions."""

    name = "chatglm"
    architecture = ChatGLM6BConfig
    tokenizer_classes = ("ChatGLMTokenizer",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "tuner.target_modules": ["query_key_value"],
        "preprocessor.plugins.chatglm_prompt.type": "chatglm_prompt",
    }

    @classmethod
    def is_original(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "chatglm" and "inner_hidden_size" in config

    def translate_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        require(config, position_encoding_2d=True)
        if config["vocab_size"] == 150528:
            raise UserError("it is an early revision, with rows for image tokens. Name the last one")
        return {key: config[key] for key in _SETTINGS}

    def convert_weights(
        self, tensors: dict[str, Tensor], config: PreTrainedConfig, placement: Placement
    ) -> dict[str, Tensor]:
        state = super().convert_weights(tensors, config, placement)
        head = state.get("lm_head.weight")
        embedding = state.get("transformer.word_embeddings.weight")
        # The config claims a tie, yet the release stores both matrices. Tying them is right only if they are equal.
        if config.tie_word_embeddings and head is not None and embedding is not None:
            config.tie_word_embeddings = torch.equal(head, embedding)
            if config.tie_word_embeddings:
                del state["lm_head.weight"]
        return state

    def build_tokenizer(self, location: Location, settings: Mapping[str, Any]) -> PreTrainedTokenizerBase:
        if settings.get("num_image_tokens", 20000):
            raise UserError(f"{location.name} is an early tokenizer: its config doesn't set num_image_tokens to 0.")
        pieces = SentencePieces(location, "ice_text.model")
        frame = ["[gMASK]", "<sop>", "<eop>"]
        # The frame keeps the white space beside it, as when a prompt and an answer are encoded apart.
        others = [AddedToken(text, lstrip=True, rstrip=True, special=True) for text in ("<unk>", "<pad>", "[MASK]")]
        backend = pieces.backend([*frame, *others], _SPELLED)
        backend.post_processor = processors.TemplateProcessing(
            single="$A [gMASK] <sop>",
            pair="$A [gMASK] <sop> $B <eop>",
            special_tokens=[(token, backend.token_to_id(token)) for token in frame],
        )
        roles = {"bos_token": "<sop>", "eos_token": "<eop>", "pad_token": "<pad>", "unk_token": "<unk>"}
        return pieces.tokenizer(backend, settings, chat_template=_TEMPLATE, padding_side="left", **roles)
