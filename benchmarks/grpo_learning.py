"""What GRPO, at its default rate, does for a held-out reward on small sums. See docs/benchmarks.md."""

import argparse
import itertools
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import tunerhub

LARGEST, HELD_OUT, NEW_TOKENS = 20, 200, 20
Row = dict[str, str]


def sums(seed: int) -> tuple[list[Row], list[Row]]:
    """Rows to train on, and held-out ones. a + b and b + a are on the same side."""
    pairs = list(itertools.combinations_with_replacement(range(1, LARGEST + 1), 2))
    random.Random(seed).shuffle(pairs)
    train: list[Row] = []
    held_out: list[Row] = []
    for pair in pairs:
        side = held_out if len(held_out) < HELD_OUT else train
        side += [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in dict.fromkeys([pair, pair[::-1]])]
    return train, held_out


def is_right(text: str, row: dict[str, Any]) -> bool:
    return re.findall(r"\d+", text)[-1:] == [row["answer"]]


def measure(name: str, model: str | Path, rows: list[Row], seed: int) -> None:
    for way, temperature in (("greedy", 0.0), ("sampled", 1.0)):
        answers = tunerhub.predict(model, rows, max_new_tokens=NEW_TOKENS, temperature=temperature, seed=seed)
        reward = statistics.fmean(is_right(row["prediction"], row) for row in answers)
        cut = statistics.fmean(bool(row.get("truncated")) for row in answers)
        example = f"{answers[0]['prompt']} {answers[0]['prediction']!r}"
        print(f"{name}, {way}: reward {reward:.3f} on {len(rows)} held-out rows, {cut:.0%} cut. {example}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=80, help="with 0, only the untuned model is measured")
    parser.add_argument("--prompts", type=int, default=4, help="a step")
    parser.add_argument("--seed", type=int, default=0, help="of the split, of training and of the sampled answers")
    parser.add_argument("--work-dir", type=Path, help="keep the run there")
    options = parser.parse_args()
    train, held_out = sums(options.seed)
    measure("before", options.model, held_out, options.seed)
    if not options.steps:
        return
    cfg = {
        "trainer": {"type": "grpo", "rewards": {"exact_match": {"extract": r"\d+"}}, "max_new_tokens": NEW_TOKENS},
        "train": {"max_steps": options.steps, "batch_size": options.prompts, "seed": options.seed},
    }
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        result = tunerhub.train(model=options.model, data=train, work_dir=options.work_dir or folder, cfg=cfg)
        print(f"{options.steps} steps on {len(train)} rows: {time.perf_counter() - started:.0f} s in all", flush=True)
        measure("after", result.model_dir, held_out, options.seed)


if __name__ == "__main__":
    main()
