"""ChatGLM-6B's network, which transformers lacks. Its modules have the publisher's names."""

import math
from dataclasses import fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Cache,
    DynamicCache,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from tunerhub import UserError
from tunerhub_chatglm.positions import locate, rotary_angles, rotate, visible

# Meant as the root of twice the depth, but the publisher's code takes the depth as 28 whatever the config says.
_RESIDUAL_SCALE = math.sqrt(56)
# transformers has renamed this, in a model's arguments and in its output.
_CACHE = "cache" if any(field.name == "cache" for field in fields(CausalLMOutputWithPast)) else "past_key_values"


class ChatGLM6BConfig(PreTrainedConfig):  # type: ignore[misc]
    # Not "chatglm": transformers would then read the configs of ChatGLM2, ChatGLM3 and GLM-4 with this class.
    model_type = "chatglm_6b"
    attribute_map: ClassVar[dict[str, str]] = {
        "num_hidden_layers": "num_layers",
        "intermediate_size": "inner_hidden_size",
        "max_position_embeddings": "max_sequence_length",
    }

    vocab_size: int = 130528
    hidden_size: int = 4096
    inner_hidden_size: int = 16384
    num_layers: int = 28
    num_attention_heads: int = 32
    layernorm_epsilon: float = 1e-5
    max_sequence_length: int = 2048
    bos_token_id: int = 130004
    eos_token_id: int | list[int] = 130005
    pad_token_id: int = 3
    mask_token_id: int = 130000
    gmask_token_id: int = 130001
    tie_word_embeddings: bool = True
    use_cache: bool = True


class Attention(nn.Module):
    """It stays outside transformers' attention interface, so that nothing can swap in a causal kernel."""

    def __init__(self, config: ChatGLM6BConfig, layer_index: int) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.layer_index = layer_index
        self.query_key_value = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, states: Tensor, angles: Tensor, mask: Tensor, cache: Cache | None) -> Tensor:
        query, key, value = self.query_key_value(states).unflatten(-1, (self.heads, 3, -1)).transpose(1, 2).unbind(3)
        query, key = rotate(query, angles), rotate(key, angles)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_index)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask.to(query.device))
        return self.dense(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: ChatGLM6BConfig) -> None:
        super().__init__()
        self.dense_h_to_4h = nn.Linear(config.hidden_size, config.inner_hidden_size)
        self.dense_4h_to_h = nn.Linear(config.inner_hidden_size, config.hidden_size)

    def forward(self, states: Tensor) -> Tensor:
        return self.dense_4h_to_h(functional.gelu(self.dense_h_to_4h(states), approximate="tanh"))


class Block(GradientCheckpointingLayer):  # type: ignore[misc]
    def __init__(self, config: ChatGLM6BConfig, layer_index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.attention = Attention(config, layer_index)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.mlp = Mlp(config)

    def forward(self, states: Tensor, angles: Tensor, mask: Tensor, layer_past: Cache | None = None) -> Tensor:
        """Under this name, every release of transformers withholds the cache from a layer that is checkpointed."""
        # Each residual is taken after its norm.
        states = self.input_layernorm(states)
        attended = self.attention(states, angles, mask, layer_past)
        states = self.post_attention_layernorm(_RESIDUAL_SCALE * states + attended)
        return _RESIDUAL_SCALE * states + self.mlp(states)


class Stack(nn.Module):
    def __init__(self, config: ChatGLM6BConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, layer_index) for layer_index in range(config.num_layers))
        self.final_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)

    def forward(self, input_ids: Tensor, angles: Tensor, mask: Tensor, cache: Cache | None) -> Tensor:
        states = self.word_embeddings(input_ids)
        for layer in self.layers:
            states = layer(states, angles, mask, layer_past=cache)
        return self.final_layernorm(states)


class ChatGLM6BForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = ChatGLM6BConfig
    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ("Block",)
    _tied_weights_keys = {"lm_head.weight": "transformer.word_embeddings.weight"}  # noqa: RUF012

    def __init__(self, config: ChatGLM6BConfig) -> None:
        super().__init__(config)
        self.transformer = Stack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.transformer.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.transformer.word_embeddings = value

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """The mask and both positions follow from the ids. `attention_mask` marks padding, on either side.

        Behind a cache the ids no longer show where the prompt was, so `position_ids`, [batch, 2, tokens], must.
        """
        cache = past_key_values if cache is None else cache
        past = 0 if cache is None else cache.get_seq_length()
        if position_ids is None and not past:
            position_ids = locate(input_ids, attention_mask, self.config)
        if position_ids is None or position_ids.ndim != 3:
            raise ValueError("ChatGLM-6B takes two positions a token, as position_ids of shape [batch, 2, tokens]")
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        angles = rotary_angles(position_ids, self.config.hidden_size // self.config.num_attention_heads)
        states = self.transformer(input_ids, angles, visible(position_ids, attention_mask, past), cache)
        logits = self.lm_head(states[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{_CACHE: cache})

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        if not torch.eq(input_ids, self.config.bos_token_id).any(1).all():
            raise UserError("ChatGLM-6B generates only behind [gMASK]<sop>, which the prompt or its template lacks.")
        kwargs["position_ids"] = locate(input_ids, kwargs.get("attention_mask"), self.config)
        return super().prepare_inputs_for_generation(input_ids, **kwargs)


AutoConfig.register(ChatGLM6BConfig.model_type, ChatGLM6BConfig)
AutoModelForCausalLM.register(ChatGLM6BConfig, ChatGLM6BForCausalLM)
