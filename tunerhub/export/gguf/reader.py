"""Reading a GGUF file back into a transformers model, as llama.cpp understands it, to check what was written.

transformers' own loader holds all weights at once, passes over RoPE scaling and soft caps, and lacks the first Gemma.
This one knows only the file: the names of tensors come from the gguf package, and nothing from the writer's records.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from tunerhub.errors import RunError, some
from tunerhub.models import deferred
from tunerhub.models.streaming import CPU

_CONFIG = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_BLOCK_VALUES = 1 << 22


class _Stored(NamedTuple):
    shape: list[int]
    type: gguf.GGMLQuantizationType
    offset: int


@dataclass(frozen=True)
class File:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, _Stored]

    @classmethod
    def open(cls, path: Path) -> "File":
        reader = gguf.GGUFReader(path)
        tensors = {
            tensor.name: _Stored(tensor.shape.tolist()[::-1], tensor.tensor_type, tensor.data_offset)
            for tensor in reader.tensors
        }
        return cls(path, {key: field.contents() for key, field in reader.fields.items()}, tensors)

    def model(self) -> Any:
        """In fp32. Its weights stay in the file until they are used."""
        architecture = self.metadata["general.architecture"]
        config = self._config(architecture)
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
        unread = set(self.tensors)
        for name, _ in list(model.named_parameters(remove_duplicate=False)):
            stored = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
            if name == "lm_head.weight" and stored not in self.tensors:
                stored = "token_embd.weight"
            if stored not in self.tensors:
                raise RunError(f"the GGUF file has no {stored}, so nothing was written.")
            unread.discard(stored)
            module, _, part = name.rpartition(".")
            weight = self._weight(stored, architecture, config.head_dim)
            setattr(model.get_submodule(module), part, nn.Parameter(weight, requires_grad=False))
        if "rope_freqs.weight" in unread:
            unread.remove("rope_freqs.weight")
            model.model.rotary_emb.inv_freq /= deferred.read(self._values("rope_freqs.weight"))
        if unread:
            raise RunError(f"the GGUF file's {some(sorted(unread))} would not be used, so nothing was written.")
        return model.eval()

    def _config(self, architecture: str) -> Any:
        keys = {key.removeprefix(f"{architecture}."): value for key, value in self.metadata.items()}
        config = {name: keys[key] for key, name in _CONFIG.items() if key in keys}
        rope = {"rope_type": "default"} | {name: keys[key] for key, name in _ROPE.items() if key in keys}
        if architecture == "gemma3":
            rope = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0}}
        if architecture in _GEMMA_27B_LAYERS:
            is_large = config["num_hidden_layers"] == _GEMMA_27B_LAYERS[architecture]
            share = config["hidden_size"] // config["num_attention_heads"]
            config["query_pre_attn_scalar"] = share if is_large else config["head_dim"]
        if architecture == "llama":
            config["attention_bias"] = "blk.0.attn_q.bias" in self.tensors
            config["mlp_bias"] = "blk.0.ffn_up.bias" in self.tensors
        return AutoConfig.for_model(
            "gemma3_text" if architecture == "gemma3" else architecture,
            vocab_size=len(keys["tokenizer.ggml.tokens"]),
            rope_parameters=rope,
            tie_word_embeddings=False,
            pad_token_id=None,
            **config,
        )

    def _weight(self, name: str, architecture: str, head_size: int) -> Tensor:
        values = self._values(name)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            return values - 1
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            heads = values.unflatten(0, (-1, head_size))
            return torch.cat([heads[:, 0::2], heads[:, 1::2]], dim=1).flatten(0, 1)
        return values

    def _values(self, name: str) -> Tensor:
        stored = self.tensors[name]
        return deferred.filled(stored.shape, torch.float32, CPU, partial(self._fill, stored))

    def _fill(self, stored: _Stored, out: Tensor) -> None:
        """Read, not mapped, since the pages of a mapping stay resident."""
        width = stored.shape[-1]
        [row_bytes] = gguf.quant_shape_to_byte_shape([width], stored.type)
        with self.path.open("rb") as file:
            file.seek(stored.offset)
            for block in torch.atleast_2d(out).split(max(1, _BLOCK_VALUES // width)):
                data = np.fromfile(file, np.uint8, len(block) * row_bytes).reshape(len(block), row_bytes)
                block.copy_(torch.from_numpy(gguf.dequantize(data, stored.type)))
