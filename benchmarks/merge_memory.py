"""Peak memory of `export --merge` on random weights of Llama 3.2 1B's shape, beside their size. See docs/export.md."""

import argparse
import json
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

SHAPE = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 512}


def build(folder: Path, options: argparse.Namespace) -> int:
    """Write a bf16 base and an adapter on all its linear layers. Returns the base's size in bytes."""
    import torch
    from peft import LoraConfig, get_peft_model
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    from tunerhub.testing import tiny_tokenizer

    config = LlamaConfig(**SHAPE, num_hidden_layers=options.layers, tie_word_embeddings=not options.untied)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder / "base", max_shard_size=options.shard_size
    )
    # The check compares a logit for each of the tokenizer's tokens, so it has as many as the model.
    tiny = tiny_tokenizer()
    vocabulary = tiny.get_vocab() | {f"w{index}": index for index in range(len(tiny), config.vocab_size)}
    backend = Tokenizer.from_str(tiny.backend_tokenizer.to_str())
    backend.model = models.BPE(vocabulary, list(map(tuple, json.loads(backend.to_str())["model"]["merges"])))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=tiny.chat_template, **tiny.special_tokens_map
    )
    tokenizer.save_pretrained(folder / "base")

    model, rows = AutoModelForCausalLM.from_pretrained(folder / "base"), None
    if options.added:
        tokenizer.add_tokens([f"<new{index}>" for index in range(options.added)])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        layers = ["embed_tokens", *["lm_head"] * options.untied]
        rows = {layer: list(range(config.vocab_size, len(tokenizer))) for layer in layers}
    lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", trainable_token_indices=rows)
    tuned = get_peft_model(model, lora)
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(folder / "adapter")
    return sum(file.stat().st_size for file in (folder / "base").glob("*.safetensors"))


def export(folder: Path, flags: list[str], nodes: list[str]) -> tuple[int, int]:
    """The process's peak resident memory in bytes: after the imports, and after the export."""
    import tunerhub.cli.saved_models

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    imports = peak()
    command = ["export", str(folder / "adapter"), "--to", str(folder / "out"), "--overwrite", "--merge"]
    if status := tunerhub.cli.main([*command, *flags, *["--cfg", *nodes] * bool(nodes)]):
        raise SystemExit(status)
    return imports, peak()


def apart(work: Any, *arguments: object) -> Any:
    """A peak never falls, so each part gets a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=["bf16", "auto"])
    parser.add_argument("--quantize", nargs="+", default=[], help="export as GGUF in these types instead")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--untied", action="store_true", help="give the head a matrix of its own")
    parser.add_argument("--added", type=int, default=0, help="how many tokens the adapter adds")
    parser.add_argument("--shard-size", default="50GB", help="of the base's files")
    parser.add_argument("--cfg", nargs="+", default=[], help="for the export, such as tuner.type=qlora")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        size = apart(build, Path(scratch), options)
        as_gguf = [["--format", "gguf", "--quantize", kind] for kind in options.quantize]
        for flags in as_gguf or [["--dtype", dtype] for dtype in options.dtype]:
            imports, peak = apart(export, Path(scratch), flags, options.cfg)
            print(
                f"{' '.join(flags)}: the base has {size / 1e9:.2f} GB; the peak is {(peak - imports) / 1e9:.2f} GB "
                f"above the imports' {imports / 1e9:.2f} GB, {(peak - imports) / size:.2f} times its size",
                flush=True,
            )


if __name__ == "__main__":
    main()
