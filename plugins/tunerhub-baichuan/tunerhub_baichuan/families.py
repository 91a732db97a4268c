"""Both models are Llama with q, k and v in one matrix. Baichuan2 also normalises its head."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from tokenizers import processors
from torch import Tensor
from transformers import LlamaConfig, PreTrainedConfig, PreTrainedTokenizerBase

from tunerhub import Layout, Location, Placement, PortedFamily, SentencePieces, UserError
from tunerhub_baichuan import head

_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_USUAL = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MARKERS = {"user": "<reserved_106>", "assistant": "<reserved_107>"}
_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role in markers %}{{ markers[message.role] }}"
    "{% elif message.role != 'system' %}{{ raise_exception('Baichuan2 has no role ' + message.role) }}{% endif %}"
    "{{ message.content }}{% endfor %}{% if add_generation_prompt %}{{ markers.assistant }}{% endif %}"
)


class Baichuan(PortedFamily):
    """Baichuan-7B, run as Llama."""

    name = "baichuan"
    architecture = LlamaConfig
    tokenizer_classes = ("BaiChuanTokenizer", "BaichuanTokenizer")
    defaults: ClassVar[Mapping[str, Any]] = {"tuner.target_modules": ["W_pack"]}

    @classmethod
    def is_original(cls, config: Mapping[str, Any]) -> bool:
        return config.get("architectures") == ["BaiChuanForCausalLM"]

    def translate_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        if "max_position_embeddings" not in config:
            raise UserError("with no max_position_embeddings it is a 13B model, whose ALiBi positions Llama lacks")
        if config.get("quantization_config"):
            raise UserError("its weights are quantised already. Name the 16-bit release, with tuner.type=qlora")
        if config.get("z_loss_weight"):
            raise UserError("it sets z_loss_weight, and tunerhub's loss has no such term")
        settings = {key: config[key] for key in (*_SHAPE, "max_position_embeddings")}
        return settings | {key: config.get(key, usual) for key, usual in _USUAL.items()}

    def layout(self, config: PreTrainedConfig) -> Layout:
        blocks = dict.fromkeys(("q_proj", "k_proj", "v_proj"), config.hidden_size)
        # ModelScope's script names the layer by the end of its name.
        return Layout(renamed={"pack": "W_pack"}, fused={"W_pack": blocks})

    def build_tokenizer(self, location: Location, settings: Mapping[str, Any]) -> PreTrainedTokenizerBase:
        pieces = SentencePieces(location, "tokenizer.model")
        backend = pieces.backend(["<unk>", "<s>", "</s>"])
        if settings.get("add_bos_token"):
            start = [("<s>", backend.token_to_id("<s>"))]
            backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
        template = settings.get("chat_template") or self._template(location, pieces.names)
        return pieces.tokenizer(
            backend, settings, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=template
        )

    def _template(self, location: Location, pieces: list[str]) -> str | None:
        return None  # It is a base model.


class Baichuan2(Baichuan):
    """Baichuan2-7B, run as Llama with head rows of length one."""

    name = "baichuan2"

    @classmethod
    def is_original(cls, config: Mapping[str, Any]) -> bool:
        return config.get("architectures") == ["BaichuanForCausalLM"] and "max_position_embeddings" in config

    def convert_weights(
        self, tensors: dict[str, Tensor], config: PreTrainedConfig, placement: Placement
    ) -> dict[str, Tensor]:
        state = super().convert_weights(tensors, config, placement)
        # A row that trains keeps its length, because its gradient depends on that.
        if "lm_head.weight" in state and not placement.trains_base:
            state["lm_head.weight"] = head.unit_rows(state["lm_head.weight"], placement.dtype)
        return state

    def after_tuner(self, model: Any) -> None:
        if model.get_output_embeddings() is not None:  # A classifier has none.
            head.normalise_what_trains(model.get_output_embeddings())

    def _template(self, location: Location, pieces: list[str]) -> str | None:
        path = location.folder / "generation_config.json"
        ids = json.loads(path.read_bytes()) if path.is_file() else {}
        markers = dict(_MARKERS)
        for role in markers:
            if f"{role}_token_id" in ids:
                markers[role] = pieces[ids[f"{role}_token_id"]]
        return f"{{% set markers = {json.dumps(markers)} %}}{_TEMPLATE}"
