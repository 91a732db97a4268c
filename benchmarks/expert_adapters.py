"""What a pass with adapters on fused experts takes, in tunerhub and in stock peft.

Memory is traced on fake tensors, at the shapes of published models. Time is taken on a small random model.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tunerhub.tuners import experts

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tracing

SMALL = {"hidden_size": 512, "moe_intermediate_size": 192, "num_experts": 64, "num_experts_per_tok": 4}
SMALL |= {"num_attention_heads": 8, "num_hidden_layers": 2, "vocab_size": 1024}


def memory(tokens: int, layers: int | None) -> None:
    print(f"GB that a pass of {tokens:,} tokens takes beside the weights and the optimizer's state, in bf16\n")
    print("| Model | Checkpointing | Stock peft | tunerhub | Planned |\n|---|---|---|---|---|")
    for name, (kind, shape) in tracing.MIXTURES.items():
        shape = shape | ({"num_hidden_layers": layers} if layers else {})
        for recompute in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                planned, ours = tracing.planned_and_traced(folder, "experts", tokens, recompute, kind, **shape)
                _, stock = tracing.planned_and_traced(folder, "peft's experts", tokens, recompute, kind, **shape)
            figures = (stock.peak - stock.held, ours.peak - ours.held, planned.activations)
            print(f"| {name} | {'on' if recompute else 'off'} |", *(f"{one / 1e9:.1f} |" for one in figures))


def speed(tokens: int, repeats: int) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **SMALL), dtype=dtype).to(device)
    config = LoraConfig(r=16, target_modules=["q_proj"], target_parameters=experts.target_parameters(base))
    stock = get_peft_model(base, config)
    ours = copy.deepcopy(stock)
    experts.keep_factors_apart(ours)
    for length, trains in ((tokens, True), (1, False)):
        ids = torch.randint(SMALL["vocab_size"], (1, length), device=device)
        rounds = [[_seconds(model, ids, trains) for model in (stock, ours)] for _ in range(repeats + 1)][1:]
        ratio = statistics.median(theirs / own for theirs, own in rounds)
        what = f"Forward and backward, {tokens:,} tokens" if trains else "Forward, one token"
        print(f"{what}: {ratio:.2f} times as fast as stock peft, on {device}")


def _seconds(model: torch.nn.Module, ids: torch.Tensor, trains: bool) -> float:
    start = time.perf_counter()
    with torch.set_grad_enabled(trains):
        total = model(ids, use_cache=False).logits.float().square().mean()
    if trains:
        total.backward()
    total.item()  # It waits for a GPU.
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "speed"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--layers", type=int, help="fewer than the published models have")
    parser.add_argument("--repeats", type=int, default=7)
    given = parser.parse_args()
    memory(given.tokens, given.layers) if given.what == "memory" else speed(given.tokens, given.repeats)
