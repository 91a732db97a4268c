"""`random_answers.py MODEL WORKLOAD COUNT` times answers on random weights for check_gpu.py, and prints JSON.

Such a model never stops by itself, so each answer is cut at the length that the workload's own answer has.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import answers_once
import torch
import workloads
from answers_once import Ids

from tunerhub.build.saved_model import SavedModel
from tunerhub.forward import sdpa
from tunerhub.training import memory


def questions(workload: str, count: int) -> tuple[list[Ids], list[int]]:
    """They share the prefix that all the workload's rows share, and no more."""
    draw, shapes = random.Random(0), workloads.shapes()[workload]
    prefix = draw.choices(workloads.IDS, k=min(shape.shared for shape in shapes[1:]))
    chosen = draw.choices(shapes, k=count)
    prompts = [prefix + draw.choices(workloads.IDS, k=shape.first_target - len(prefix)) for shape in chosen]
    return prompts, [shape.targets for shape in chosen]


def timed(answer: Callable[[], list[Ids]], device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    try:
        tokens = sum(map(len, answer()))
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}
    seconds = time.perf_counter() - started
    return {"tokens": tokens, "tokens_per_second": round(tokens / seconds), "peak_memory_bytes": memory.peak(device)}


def main(folder: str, workload: str, count: int) -> None:
    saved = SavedModel(folder)
    model, device = saved.load(), saved.engine.device
    model.generation_config.eos_token_id = None
    prompts, limits = questions(workload, count)
    answers_once.ours(saved.sampler(model), prompts[:8], [4] * len(prompts[:8]))  # To warm up.
    runs = {"tunerhub": timed(lambda: answers_once.ours(saved.sampler(model), prompts, limits), device)}
    with sdpa.steered():  # Or cuDNN would plan for each new length, which is no fault of the batching.
        answers_once.in_batches(model, prompts[:8], [4] * 8, 8)
        for size in (count // 2, count):
            runs[f"batch {size}"] = timed(partial(answers_once.in_batches, model, prompts, limits, size), device)
    own = runs["tunerhub"]
    for run in list(runs.values())[1:]:
        if "error" not in run:
            assert run["tokens"] == own["tokens"]
            run["time_ratio"] = round(own["tokens_per_second"] / run["tokens_per_second"], 2)
            run["memory_ratio"] = round(run["peak_memory_bytes"] / own["peak_memory_bytes"], 2)
    print(json.dumps(runs))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
