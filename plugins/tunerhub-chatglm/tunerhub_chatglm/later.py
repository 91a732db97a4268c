"""ChatGLM2 and ChatGLM3: one network, which transformers has as `glm`, and two ways to write a prompt."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from tokenizers import processors
from transformers import GlmConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tunerhub import Layout, Location, ModelSource, Placement, PortedFamily, SentencePieces, UserError
from tunerhub_chatglm.variants import require

# The publisher spells the first two `sop` and `eop`, which its tokenizer then finds inside words.
_START = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
# A text that holds </s> must not end there, so that piece gets another name.
_END = "<|endoftext|>"
_RENAMED = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder": "model",
    "transformer.output_layer": "lm_head",
    "word_embeddings": "embed_tokens",
    "output_layer": "lm_head",
    "final_layernorm": "norm",
    "self_attention": "self_attn",
    "dense": "o_proj",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}


class _Later(PortedFamily):
    architecture = GlmConfig
    tokenizer_classes = ("ChatGLMTokenizer",)
    defaults: ClassVar[Mapping[str, Any]] = {"tuner.target_modules": ["query_key_value"]}
    roles: ClassVar[tuple[str, ...]] = ()
    template: ClassVar[str]

    @classmethod
    def is_original(cls, config: Mapping[str, Any]) -> bool:
        # GLM-4's first release has these keys too, with a tokenizer of another kind and several end tokens.
        ours = config.get("model_type") == "chatglm" and "padded_vocab_size" in config
        second = any(sign in str(config.get("_name_or_path")).lower() for sign in ("chatglm2", "codegeex2"))
        return ours and config.get("eos_token_id", 2) == 2 and second == (cls.name == "chatglm2")

    def translate_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        require(config, multi_query_attention=True, add_qkv_bias=True, rmsnorm=True, post_layer_norm=True)
        require(config, add_bias_linear=False, apply_residual_connection_post_layernorm=False, hidden_dropout=0)
        return {
            "vocab_size": config["padded_vocab_size"],
            "hidden_size": config["hidden_size"],
            "intermediate_size": config["ffn_hidden_size"],
            "num_hidden_layers": config["num_layers"],
            "num_attention_heads": config["num_attention_heads"],
            "num_key_value_heads": config["multi_query_group_num"],
            "head_dim": config["kv_channels"],
            "rms_norm_eps": config["layernorm_epsilon"],
            "max_position_embeddings": config["seq_length"],
            "attention_dropout": config.get("attention_dropout", 0.0),
            "rope_theta": 10000.0 * config.get("rope_ratio", 1),
            "pad_token_id": config.get("pad_token_id", 0),
            "eos_token_id": config.get("eos_token_id", 2),
        }

    def layout(self, config: PreTrainedConfig) -> Layout:
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        return Layout(_RENAMED, {"query_key_value": {"q_proj": queries, "k_proj": keys, "v_proj": keys}})

    def build_tokenizer(self, location: Location, settings: Mapping[str, Any]) -> PreTrainedTokenizerBase:
        pieces = SentencePieces(location, "tokenizer.model")
        taken = {_END, *_START, *self.roles}.intersection(pieces.names)
        if taken:
            raise UserError(f"the tokenizer.model of {location.name} already has {min(taken)}, so it isn't ChatGLM's.")
        pieces.names[pieces.names.index("</s>")] = _END
        backend = pieces.backend(["<unk>", _END, *_START, *self.roles])
        backend.post_processor = processors.TemplateProcessing(
            single="[gMASK] <sop> $A",
            pair=f"[gMASK] <sop> $A $B {_END}",
            special_tokens=[(token, backend.token_to_id(token)) for token in ("[gMASK]", "<sop>", _END)],
        )
        roles = {"eos_token": _END, "pad_token": "<unk>", "unk_token": "<unk>"}
        return pieces.tokenizer(backend, settings, chat_template=self.template, padding_side="left", **roles)


class ChatGLM2(_Later):
    """ChatGLM2-6B, run as GLM."""

    name = "chatglm2"
    # The space makes the last answer start as it does when it is encoded alone, which is how the model learnt it.
    template = (
        "[gMASK]<sop>{% for message in messages %}"
        "{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('ChatGLM2 takes only questions and answers, in turn') }}"
        "{% elif message.role == 'user' %}"
        "{{ '[Round ' ~ (loop.index0 // 2 + 1) ~ ']\\n\\n问：' ~ message.content ~ '\\n\\n答：' }}"
        "{% elif loop.last %}{{ ' ' ~ message.content }}"
        "{% else %}{{ message.content ~ '\\n\\n' }}{% endif %}{% endfor %}"
    )

    def translate_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        require(config, rope_ratio=1)
        return super().translate_config(config)


class ChatGLM3(_Later):
    """ChatGLM3-6B, run as GLM."""

    name = "chatglm3"
    roles = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
    # The publisher encodes the newline and the content apart, which puts a space before each.
    template = (
        "[gMASK]<sop>{% for message in messages %}"
        "{% if message.role not in ['system', 'user', 'assistant', 'observation'] %}"
        "{{ raise_exception('ChatGLM3 has no role ' ~ message.role) }}{% endif %}"
        "{{ '<|' ~ message.role ~ '|>\\n' ~ (' ' ~ message.content if message.content else '') }}"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )

    def load_config(self, source: ModelSource) -> PreTrainedConfig:
        if self.options.type == "auto" and self.is_original(source.config) and not _shows_roles(source):
            raise UserError(
                f"{source.base.name} does not say whether it is ChatGLM2 or ChatGLM3, whose prompts differ. "
                "Set model.type to chatglm2 or chatglm3."
            )
        return super().load_config(source)

    def load_model(self, source: ModelSource, config: PreTrainedConfig, placement: Placement) -> PreTrainedModel:
        model = super().load_model(source, config, placement)
        end = model.generation_config.eos_token_id if model.can_generate() else None
        if isinstance(end, int):
            # An answer also ends where the next role starts. The publisher's code knows that, but not its files.
            known = self.load_tokenizer(source).get_added_vocab()
            ends = [known[role] for role in ("<|user|>", "<|observation|>") if role in known]
            model.generation_config.eos_token_id = [end, *ends]
        return model


def _shows_roles(source: ModelSource) -> bool:
    """The publisher's tokenizer code is searched as text, and never run."""
    names = ("tokenizer_config.json", "tokenization_chatglm.py")
    files = [source.base.download(*names) / name for name in names] + [source.tokenizer.folder / names[0]]
    texts = [json.dumps(source.config), *(file.read_text("utf-8", "replace") for file in files if file.is_file())]
    return any("<|user|>" in text or "chatglm3" in text.lower() for text in texts)
