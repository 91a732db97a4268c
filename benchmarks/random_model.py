"""`random_model.py SIZE FOLDER` writes a Llama of random bf16 weights. They are drawn on the GPU, a shard at a time."""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# The shapes of Llama 3.2 1B and of Llama 3 8B. The tiny one has larger weights, or any tokens would give the same loss.
SIZES = {
    "1b": dict(zip(_KEYS, (2048, 8192, 16, 32, 8), strict=True), vocab_size=128_256, tie_word_embeddings=True),
    "8b": dict(zip(_KEYS, (4096, 14336, 32, 32, 8), strict=True), vocab_size=128_256),
    "tiny": dict(zip(_KEYS, (64, 64, 1, 2, 1), strict=True), vocab_size=384, initializer_range=0.15),
}
SHARD_BYTES = 2**30
SPARE_BYTES = 2**30


def write(size: str, folder: Path) -> None:
    from transformers import AutoModelForCausalLM, LlamaConfig

    from tunerhub.testing import tiny_tokenizer

    tokenizer = tiny_tokenizer()
    ids = {key: getattr(tokenizer, key) for key in ("eos_token_id", "pad_token_id", "bos_token_id")}
    config = LlamaConfig(**SIZES[size], **ids, max_position_embeddings=8192, dtype=torch.bfloat16)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes, total = {name: one.shape for name, one in model.named_parameters()}, 2 * model.num_parameters()
    if (free := shutil.disk_usage(folder).free) < total + SPARE_BYTES:
        raise SystemExit(f"error: the weights take {total / 1e9:.0f} GB, but {free / 1e9:.0f} are free. Set TMPDIR.")
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    places, shard, number = {}, {}, 1
    for name, shape in shapes.items():
        weight = torch.ones(shape, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
        shard[name] = (weight.normal_(0, config.initializer_range) if len(shape) > 1 else weight).cpu()
        places[name] = f"model-{number:05}.safetensors"
        if sum(one.nbytes for one in shard.values()) >= SHARD_BYTES or len(places) == len(shapes):
            save_file(shard, folder / places[name], metadata={"format": "pt"})
            shard, number = {}, number + 1
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
