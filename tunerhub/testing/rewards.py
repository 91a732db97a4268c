"""The contract of rewards."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tunerhub.commands.preview import preview
from tunerhub.config.editable import layers_of
from tunerhub.config.schema import Choice
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.labelling import end_id
from tunerhub.preprocessors.pipeline import Data
from tunerhub.rewards.base import Completion
from tunerhub.rewards.completions import completion, own_answers
from tunerhub.rewards.judging import Judge
from tunerhub.testing.bench import Bench, Rows, bench
from tunerhub.testing.contract import Contract, Nodes

# What a model may write before it has learnt anything.
_ODD_TEXTS = ("", " \n", "yes", "-1.5", '{"a": [', "<think>so", "\\boxed{", "数 😀 \ufffd", "the fox " * 100)


def check_reward(
    name: str,
    options: Nodes | None = None,
    *,
    model: str | Path | None = None,
    rows: Rows | None = None,
    cfg: Nodes | None = None,
) -> None:
    """It judges any text, applies to some row, and gives the same again whichever other rows it has been asked about.

    A reward that reads columns of its own needs `rows` that have them.
    """
    contract = Contract("rewards", name, options)
    trainer = {"type": "grpo", "rewards": {"checked": contract.node()}}
    with bench(contract, {"trainer": trainer}, model, rows, cfg) as runs, contract.attempting("judging samples"):
        data, choice = _prepared(runs)
        answers = own_answers(data.train, data.preprocessor)
        groups = [_samples(data, index, answers.get(index)) for index in range(len(data.train))]

        def new_judge() -> Judge:
            judge = Judge({name: choice})
            judge.check(data.train)
            return judge

        judge, samples = new_judge(), [sample for group in groups for sample in group]
        first = _values(judge, samples)
        contract.require(any(value is not None for value in first), "it gives None to every sample. Pass `rows`.")
        advice = "A resumed run would not be the same. It must keep no state, and draw no unseeded random numbers."
        contract.require(_same(first, _values(judge, samples)), f"it gives other values when asked again. {advice}")
        judge = new_judge()
        apart = [_values(judge, group) for group in reversed(groups)]
        contract.require(
            _same(first, [value for values in reversed(apart) for value in values]),
            "a sample's value depends on the other rows of its batch, or on their order.",
        )


def _prepared(runs: Bench) -> tuple[Data, Choice]:
    file = runs.folder / "rows.jsonl"
    file.write_text("".join(f"{cells.as_json(row)}\n" for row in runs.rows), "utf-8")
    result = preview(layers_of(runs.config({"dataset.train": [str(file)]})))
    return result.data, dict(result.builder.settings.trainer.options)["rewards"]["checked"]


def _samples(data: Data, index: int, own_answer: Completion | None) -> list[Completion]:
    tokenizer = data.preprocessor.tokenizer
    samples = [own_answer] if own_answer else []
    for text in _ODD_TEXTS:
        ids = [*tokenizer.encode(text, add_special_tokens=False), end_id(tokenizer)]
        samples.append(completion(data.train, index, data.preprocessor, ids, finished=True, step=1))
    return [*samples, replace(samples[-1], ids=samples[-1].ids[:-1], finished=False)]


def _values(judge: Judge, samples: Sequence[Completion]) -> list[float | None]:
    return [value for verdict in judge.verdicts(samples) for value in verdict.values()]


def _same(first: Sequence[float | None], second: Sequence[float | None]) -> bool:
    """But for the rounding of a reward that runs a model on its batch."""
    return all(
        before is after if before is None or after is None else math.isclose(before, after, rel_tol=1e-4, abs_tol=1e-6)
        for before, after in zip(first, second, strict=True)
    )
