"""The tiny model, rows and optimizer that the checks train with."""

import random
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from tunerhub.testing import tiny_model, tiny_tokenizer

STEPS = 3
# Adam and clipping would both hide a gradient of the wrong scale. Momentum is state that a resume could lose.
SGD = {"lr": 0.1, "momentum": 0.9}
RANK, ALPHA = 16, 32

# Heads of a size that the fused kernels take, in groups; one layer sees all of an example, and the other a window.
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_sliding_window": True,
    "sliding_window": 16,
    "layer_types": ["full_attention", "sliding_attention"],
    "initializer_range": 0.05,
}
_PREFIX = 20
# The tokens of each prompt after the prefix that all share, and of its answer. The first example is longer than a
# kernel's tile of 128, and the answers are so unequal that a mean of means differs from a mean.
_LENGTHS = ((100, 14), (6, 2), (9, 24), (2, 5))

Row = dict[str, list[int]]


@dataclass(frozen=True)
class Case:
    model: Path
    updates: list[list[Row]]


def prepare(folder: Path, least_rows: int, seed: int = 0) -> Case:
    """The model is made if `folder` doesn't hold it yet."""
    tokenizer = tiny_tokenizer()
    model = folder / f"model-{seed}"
    if not model.exists():
        file = tiny_model(model, "qwen3", tokenizer, seed, **_SHAPE) / "model.safetensors"
        # Values that every precision holds exactly, so that all of them start from the same model.
        weights = {name: weight.bfloat16().half().float() for name, weight in load_file(file).items()}
        file.unlink()
        save_file(weights, file, metadata={"format": "pt"})
    draw = random.Random(seed)
    ordinary = range(len(tokenizer.get_added_vocab()), len(tokenizer))

    def update() -> list[Row]:
        prefix = draw.choices(ordinary, k=_PREFIX)
        question = draw.choices(ordinary, k=5)
        rows = []
        for index in range(max(least_rows, len(_LENGTHS))):
            asked, answered = _LENGTHS[index % len(_LENGTHS)]
            also_shared = question if index % 2 else []
            prompt = prefix + (also_shared + draw.choices(ordinary, k=asked))[:asked]
            answer = [*draw.choices(ordinary, k=answered - 1), tokenizer.eos_token_id]
            rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        return rows

    return Case(model, [update() for _ in range(STEPS)])
