"""MiniCPM-2B for tunerhub. It is Llama with three constant factors, which is what Granite is."""

from collections.abc import Mapping
from typing import Any, ClassVar

from transformers import GraniteConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from tunerhub import Location, PortedFamily, UserError

__all__ = ["MiniCPM"]

_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SAME = (
    *("num_key_value_heads", "hidden_act", "max_position_embeddings", "rms_norm_eps", "rope_theta", "rope_scaling"),
    *("attention_bias", "attention_dropout", "pad_token_id", "bos_token_id", "eos_token_id", "tie_word_embeddings"),
)
_TEMPLATE = (
    "{% for message in messages %}{% set text = message.content | trim %}"
    "{{ '<用户>' + text + '<AI>' if message.role == 'user' else text }}{% endfor %}"
)


class MiniCPM(PortedFamily):
    """MiniCPM-2B, run as Granite."""

    name = "minicpm"
    architecture = GraniteConfig
    tokenizer_classes = ("LlamaTokenizer", "LlamaTokenizerFast")
    defaults: ClassVar[Mapping[str, Any]] = {
        "tuner.target_modules": ["q_proj", "v_proj"],
        # The publisher pads with it too. A new token would only add a row to the tied head.
        "preprocessor.plugins.special_tokens.pad_token": "</s>",
    }

    @classmethod
    def is_original(cls, config: Mapping[str, Any]) -> bool:
        later = config.get("num_experts") or config.get("sparse_config") or _scaling(config) == "longrope"
        return config.get("architectures") == ["MiniCPMForCausalLM"] and not later

    def translate_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        if _scaling(config) not in (None, "linear", "dynamic"):
            raise UserError(f"its rope_scaling is {_scaling(config)}, which MiniCPM-2B doesn't have")
        if config.get("quantization_config"):
            raise UserError("its weights are quantised. Name the 16-bit release, and use tuner.type=qlora")
        width = config["hidden_size"]
        return {
            "tie_word_embeddings": True,
            **{key: config[key] for key in _SHAPE},
            **{key: config[key] for key in _SAME if key in config},
            "embedding_multiplier": config["scale_emb"],
            "residual_multiplier": config["scale_depth"] / config["num_hidden_layers"] ** 0.5,
            "attention_multiplier": (width // config["num_attention_heads"]) ** -0.5,
            "logits_scaling": width / config["dim_model_base"],
        }

    def build_tokenizer(self, location: Location, settings: Mapping[str, Any]) -> PreTrainedTokenizerBase:
        if not (location.download("tokenizer.json") / "tokenizer.json").is_file():
            raise UserError(f"{location.name} has no tokenizer.json. Name a tokenizer with model.tokenizer.")
        # transformers' Llama class would rebuild the pipeline, and lose a space at the start of a text.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(**location.pretrained())
        template = tokenizer.chat_template or _TEMPLATE
        # The publisher leaves <s> to the tokenizer, but a rendered conversation is encoded as it stands.
        starts = "bos_token" in template or "<s>" in template
        tokenizer.chat_template = template if starts else "{{ bos_token }}" + template
        return tokenizer


def _scaling(config: Mapping[str, Any]) -> str | None:
    scaling = config.get("rope_scaling") or {}
    return scaling.get("rope_type", scaling.get("type"))
