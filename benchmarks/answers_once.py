"""Greedy answers to the same prompts from one loaded model: by our sampler, and by transformers in its two ways."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from tunerhub.generation.sampler import Sampler
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.generation.stopping import stop_ids

Ids = list[int]


def ours(sampler: Sampler, prompts: Sequence[Ids], limits: Sequence[int]) -> list[Ids]:
    samples = [Sample(Prompt(ids), Decoding(limit)) for ids, limit in zip(prompts, limits, strict=True)]
    for sample in sampler.as_completed(samples):
        assert not sample.error, sample.error
    return [sample.ids for sample in samples]


def in_batches(model: Any, prompts: Sequence[Ids], limits: Sequence[int], size: int) -> list[Ids]:
    """Stock `generate`, with the prompts sorted by length so that it pads as little as it can."""
    stops, answers = stop_ids(model), {}
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        width = max(len(prompts[number]) for number in batch)
        padding = [[0] * (width - len(prompts[number])) for number in batch]
        ids = [pad + prompts[number] for pad, number in zip(padding, batch, strict=True)]
        mask = [pad + [1] * (width - len(pad)) for pad in padding]
        output = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=max(limits[number] for number in batch),
            do_sample=False,
            pad_token_id=0,
        )
        for number, new in zip(batch, output[:, width:].tolist(), strict=True):
            end = next((at + 1 for at, token in enumerate(new) if token in stops), len(new))
            answers[number] = new[: min(end, limits[number])]
    return [answers[number] for number in range(len(prompts))]


def continuously(model: Any, prompts: Sequence[Ids], limits: Sequence[int]) -> list[Ids]:
    """transformers' own continuous batching. On a CPU it would otherwise fill most of the memory at its start."""
    generation = GenerationConfig(do_sample=False, eos_token_id=stop_ids(model) or -1, max_new_tokens=max(limits))
    small = {"max_memory_percent": 0.2, "max_batch_tokens": 512} if model.device.type == "cpu" else {}
    options = {"generation_config": generation, "continuous_batching_config": ContinuousBatchingConfig(**small)}
    with model.continuous_batching_context_manager(**options) as manager:
        names = [manager.add_request(ids, max_new_tokens=limit) for ids, limit in zip(prompts, limits, strict=True)]
        results = {}
        while len(results) < len(names):
            result = manager.get_result(timeout=600)
            if result is None or result.error:
                raise RuntimeError(result.error if result else "it gave no result")
            results[result.request_id] = result.generated_tokens
    return [results[name] for name in names]
