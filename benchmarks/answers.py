"""The time of `predict` beside transformers' batched `generate` and continuous batching. See docs/benchmarks.md."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import answers_once
from answers_once import Ids

from tunerhub.commands.predict.predictor import PREDICTION, Answering, Sampling, open_predictor
from tunerhub.generation.samples import Decoding
from tunerhub.generation.stopping import stop_ids
from tunerhub.models.quiet import quiet_libraries


def compare(predictor: Answering, model: Any, file: Path, options: argparse.Namespace) -> None:
    rows = [json.loads(line) for line in file.read_text("utf-8").splitlines()]
    prompts = [list(predictor.prompt(row).ids) for row in rows]
    limits = [options.max_new_tokens] * len(rows)
    lengths: list[int] = []

    def ours() -> list[str]:
        """With its probe of the model and its writing of prompts, which the others are spared."""
        outcomes = dict(predictor.answers(predictor.saved.sampler(model), enumerate(map(predictor.prompt, rows))))
        return [outcomes[number][PREDICTION] for number in range(len(rows))]

    def theirs(answer: Callable[[], list[Ids]]) -> list[str]:
        answers, stops = answer(), stop_ids(model)
        lengths[:] = map(len, answers)
        return [predictor.preprocessor.answer_text([token for token in ids if token not in stops]) for ids in answers]

    batched = partial(answers_once.in_batches, model, prompts, limits)
    contestants = {f"batches of {size}": partial(theirs, partial(batched, size)) for size in options.batch_sizes}
    if options.continuous:
        contestants["continuous"] = partial(theirs, partial(answers_once.continuously, model, prompts, limits))
    contestants = {"predict": ours, **contestants}
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    texts = {}
    for number in range(options.rounds):
        for name in reversed(contestants) if number % 2 else contestants:
            started = time.perf_counter()
            texts[name] = contestants[name]()
            seconds[name].append(time.perf_counter() - started)
        fastest = min(list(contestants)[1:], key=lambda name: seconds[name][0])
        contestants = {name: contestants[name] for name in ("predict", fastest)}  # For the later rounds.

    print(f"{file.name}: {len(rows)} prompts of {sum(map(len, prompts)):,} tokens; answers of {sum(lengths):,}", end="")
    print(f" ({min(lengths)} to {max(lengths)}, median {statistics.median(lengths):g})")
    for name, times in seconds.items():
        ratios = [round(other / own, 2) for other, own in zip(times, seconds["predict"], strict=False)]
        same = sum(text == own for text, own in zip(texts[name], texts["predict"], strict=True))
        print(f"  {name:14} {[round(each, 1) for each in times]} s, ratios {ratios}, {same} equal answers", flush=True)


@quiet_libraries()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON Lines of rows that `predict` reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--continuous", action="store_true", help="also time transformers' continuous batching")
    parser.add_argument("--rounds", type=int, default=3, help="after the first, only the fastest of the others runs")
    options = parser.parse_args()
    predictor = open_predictor(options.model, (), Sampling(Decoding(options.max_new_tokens)))
    assert isinstance(predictor, Answering)
    model = predictor.saved.load()
    for file in options.files:
        compare(predictor, model, file, options)


if __name__ == "__main__":
    main()
