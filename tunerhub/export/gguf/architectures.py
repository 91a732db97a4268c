"""The architectures that GGUF can hold: what llama.cpp reads from a file, and what it takes for granted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunerhub.errors import UserError

_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_FOUR_NORMS = _LAYER | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_SILU = {"hidden_act": ("silu", "swish")}
_GEMMA = {"attention_bias": (False,), "use_bidirectional_attention": (None, False)}
_GEMMA_2 = _GEMMA | {"hidden_activation": ("gelu_pytorch_tanh",)}
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}
_LOCAL_ROPE = {"rope_type": "default", "rope_theta": 10_000}


@dataclass(frozen=True)
class Architecture:
    name: str
    """As llama.cpp knows it."""
    fixed: Mapping[str, tuple[object, ...]]
    """Settings that a file has no key for, with the values that llama.cpp computes."""
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    layer: Mapping[str, str] = field(default_factory=_LAYER.copy)
    """llama.cpp's name for each module of a layer."""
    interleaves_rope: bool = False
    """RoPE turns neighbours in a head, where transformers pairs its two halves."""
    norm_offset: float = 0
    """What transformers adds to a norm's weight as it computes. llama.cpp adds nothing."""
    needs_tied_head: bool = False
    has_head_size: bool = True
    """Otherwise the heads must divide the hidden size among them."""
    global_every: int | None = None
    """Each layer has a sliding window, but for the last of each so many. With None, llama.cpp has no windows."""
    caps: tuple[str, ...] = ()
    """The soft caps that llama.cpp always applies."""
    large_layers: int | None = None
    """With so many layers, llama.cpp scales queries by the hidden size per head, and otherwise by a head's size."""
    ollama_differs: Mapping[str, str] = field(default_factory=dict)
    """What Ollama's own engine computes in another way than llama.cpp, by the key of the file that brings it about."""
    ollama_drops_thoughts: bool = False
    """It takes <think> text out of earlier answers, before its template sees them."""


_LLAMA = Architecture("llama", _SILU, ropes=("default", "linear", "yarn", "llama3"), interleaves_rope=True)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture("qwen2", _SILU, has_head_size=False),
    "qwen3": Architecture(
        "qwen3", _SILU | {"attention_bias": (False,)}, ollama_drops_thoughts=True,
        ollama_differs={"rope.scaling.original_context_length": "computes YaRN in another way"},
    ),
    # The first Gemma's config says gelu, and means its approximation. They differ by less than f16 rounds.
    "gemma": Architecture(
        "gemma", _GEMMA | {"hidden_act": ("gelu_pytorch_tanh", "gelu")}, ("default",), norm_offset=1,
        needs_tied_head=True,
    ),
    "gemma2": Architecture(
        "gemma2", _GEMMA_2, ("default",), _FOUR_NORMS, norm_offset=1, needs_tied_head=True, global_every=2,
        caps=("attn_logit_softcapping", "final_logit_softcapping"), large_layers=46,
    ),
    "gemma3_text": Architecture(
        "gemma3", _GEMMA_2 | dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (None,)),
        ("default", "linear"), _FOUR_NORMS, norm_offset=1, global_every=6, large_layers=62,
        ollama_differs={"attention.sliding_window": "makes the sliding window one token wider"},
    ),
}  # fmt: skip
"""By transformers' `model_type`."""
_WITH_VISION = {"gemma3"}


class Network:
    """A model's config as GGUF holds it. Making one refuses what llama.cpp would compute in another way."""

    def __init__(self, config: Any) -> None:
        self.has_vision = config.model_type in _WITH_VISION
        self.config = config = config.text_config if self.has_vision else config
        if config.model_type not in ARCHITECTURES or not type(config).__module__.startswith("transformers."):
            raise UserError(
                f"--format gguf can't write the architecture {config.model_type} ({type(config).__name__}). "
                f"It writes transformers' own {', '.join([*ARCHITECTURES, *_WITH_VISION])}."
            )
        self.architecture = ARCHITECTURES[config.model_type]
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        for setting, value, computed in self._settings():
            if value not in computed:
                raise UserError(
                    f"--format gguf can't write this {config.model_type} model: its {setting} is {value!r}, "
                    f"but llama.cpp computes {' or '.join(map(repr, computed))}."
                )
        for cap in self.architecture.caps:
            if not getattr(config, cap):
                raise UserError(f"--format gguf can't write a {config.model_type} model without {cap}.")

    @property
    def context_length(self) -> int:
        """Where llama.cpp lacks the model's sliding window, only texts within it come out the same."""
        config = self.config
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if slides and not self.architecture.global_every else None
        return min(config.max_position_embeddings, window or config.max_position_embeddings)

    def metadata(self) -> dict[str, Any]:
        config = self.config
        keys = {
            "context_length": self.context_length,
            "embedding_length": config.hidden_size,
            "block_count": config.num_hidden_layers,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.dimension_count": self.head_size,
            "rope.freq_base": float(self.rope["rope_theta"]),
            **{cap: float(getattr(config, cap)) for cap in self.architecture.caps},
        }
        if self.architecture.global_every:
            keys["attention.sliding_window"] = config.sliding_window
        if self.rope["rope_type"] in ("linear", "yarn"):
            keys["rope.scaling.type"] = self.rope["rope_type"]
            keys["rope.scaling.factor"] = float(self.rope["factor"])
        if self.rope["rope_type"] == "yarn":
            keys["rope.scaling.original_context_length"] = self.rope["original_max_position_embeddings"]
        return {f"{self.architecture.name}.{key}": value for key, value in keys.items()}

    def remarks(self) -> Iterator[str]:
        if self.has_vision:
            yield "The GGUF file holds the text model alone, and takes no images."
        for key, difference in self.architecture.ollama_differs.items():
            if f"{self.architecture.name}.{key}" in self.metadata():
                yield f"For this architecture Ollama {difference}, so its answers may differ from llama.cpp's."
        if self.context_length < self.config.max_position_embeddings:
            yield (
                "llama.cpp has no sliding window for this architecture, so the file's context ends where the window "
                f"would start to slide, at {self.context_length:,} tokens."
            )

    def _settings(self) -> Iterator[tuple[str, object, tuple[object, ...]]]:
        """Each setting's name and value, and the values that may be written."""
        config, architecture = self.config, self.architecture
        yield from ((key, getattr(config, key, None), values) for key, values in architecture.fixed.items())
        yield from self._rope_settings()
        share = config.hidden_size // config.num_attention_heads
        if not architecture.has_head_size:
            yield "head_dim", self.head_size, (share,)
        if architecture.needs_tied_head:
            yield "tie_word_embeddings", config.tie_word_embeddings, (True,)
        if architecture.large_layers:
            is_large = config.num_hidden_layers == architecture.large_layers
            yield "query_pre_attn_scalar", config.query_pre_attn_scalar, (share if is_large else self.head_size,)
        if architecture.global_every:
            for index, kind in enumerate(config.layer_types):
                slides = (index + 1) % architecture.global_every
                yield f"layer_types[{index}]", kind, ("sliding_attention" if slides else "full_attention",)

    def _rope_settings(self) -> Iterator[tuple[str, object, tuple[object, ...]]]:
        yield "rope_type", self.rope["rope_type"], self.architecture.ropes
        yield "partial_rotary_factor", self.rope.get("partial_rotary_factor", 1), (1,)
        if self.rope["rope_type"] == "yarn":
            yield from ((f"{key} for YaRN", self.rope.get(key, usual), (usual,)) for key, usual in _YARN.items())
        local = self.config.rope_parameters.get("sliding_attention")
        if local:
            yield from ((f"{key} in sliding layers", local[key], (usual,)) for key, usual in _LOCAL_ROPE.items())
