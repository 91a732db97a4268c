"""A random hybrid of Qwen3.5's shape, trained packed and padded in paired rounds. See docs/benchmarks.md."""

import argparse
import math
import re
import statistics
import tempfile
from pathlib import Path

import workloads
from speed import BATCH, Measured, ours

from tunerhub.testing import tiny_model

TARGET = 1.3
# By size: the width, the layers and the vocabulary. The first has the layers of Qwen3.5-0.8B at three quarters of
# their width, and a head that is small enough for the packed path's saving there to count for little.
SIZES = {"100m": (768, 8, 16_384), "0.8b": (1024, 24, 248_320), "tiny": (128, 4, 384)}
PACKINGS = {"packed": "on", "padded": "off"}


def write_model(size: str, folder: Path) -> Path:
    """Three layers of linear attention to one of full attention, with Qwen3.5's heads."""
    width, layers, vocabulary = SIZES[size]
    return tiny_model(
        folder,
        "qwen3_5_text",
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        num_attention_heads=width // 128,
        num_key_value_heads=min(2, width // 128),
        head_dim=256,
        linear_num_key_heads=width // 64,
        linear_num_value_heads=width // 64,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        max_position_embeddings=8192,
        initializer_range=0.02,
    )


def check_same_work(runs: dict[str, Measured]) -> None:
    packed, padded = runs.values()
    if not packed["path"].startswith("packed") or packed["path"] == padded["path"]:
        raise SystemExit(f"the runs took the {packed['path']} and the {padded['path']}.")
    if wrong := [key for key in ("steps", "trained", "tokens", "target_tokens") if packed[key] != padded[key]]:
        raise SystemExit(f"the runs differ in {', '.join(wrong)}.")
    losses = [float(re.findall(r"\bloss (\d[\d.]*)", run["said"])[-1]) for run in runs.values()]
    if not math.isclose(*losses, rel_tol=0.01):
        raise SystemExit(f"the runs ended with losses of {losses[0]} and {losses[1]}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="100m")
    parser.add_argument("--workload", choices=workloads.shapes(), default="instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cfg", nargs="*", default=[], help="nodes for both runs, such as tuner=full")
    options = parser.parse_args()
    order, rounds = list(PACKINGS), []
    with tempfile.TemporaryDirectory() as folder:
        model, data = write_model(options.size, Path(folder, "model")), Path(folder, "rows.jsonl")
        workloads.write(options.workload, options.steps * BATCH, data)
        nodes = [f"train.batch_size={BATCH}", "train.hooks.report=null", *options.cfg]
        for _ in range(options.rounds):
            runs = {name: ours(str(model), data, f"train.packing={PACKINGS[name]}", *nodes) for name in order}
            rounds.append({name: runs[name] for name in PACKINGS})
            check_same_work(rounds[-1])
            order.reverse()  # A machine's speed drifts.
    for name, run in rounds[0].items():
        seconds = statistics.median(runs[name]["train_seconds"] for runs in rounds)
        peak = statistics.median(runs[name]["peak_memory_bytes"] for runs in rounds) / 1e9
        print(
            f"{name}: {seconds:.1f} s, {peak:.2f} GB, {run['computed_tokens']:,} of {run['tokens']:,} tokens computed"
        )
    ratios = sorted(runs["padded"]["train_seconds"] / runs["packed"]["train_seconds"] for runs in rounds)
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"packed is {statistics.median(ratios):.2f}x as fast ({spread}); the target is {TARGET}x")


if __name__ == "__main__":
    main()
