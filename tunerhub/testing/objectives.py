"""The contracts of trainers and metrics."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tunerhub.data.examples import Example, pooled
from tunerhub.metrics.base import Answer, Evaluation
from tunerhub.models.labels import VALUE, Labels, Problem
from tunerhub.testing.bench import PAIRS, ROWS_FOR, Rows, bench
from tunerhub.testing.contract import Contract, Nodes


def check_trainer(
    name: str,
    options: Nodes | None = None,
    *,
    model: str | Path | None = None,
    rows: Rows | None = None,
    cfg: Nodes | None = None,
) -> None:
    """The loss is a sum that no cut changes, `count` adds up, the weights move, and a resume is exact.

    A trainer with a preprocessor or extras of its own needs `rows` of the shape that it reads. One that samples needs
    `options` under which the model has something to learn, such as a reward that some samples earn, or another teacher.
    """
    contract = Contract("trainers", name, options)
    rows = rows or (PAIRS if contract.component.compares else ROWS_FOR.get(contract.component.preprocessor))
    with bench(contract, {"trainer": contract.node()}, model, rows, cfg) as runs:
        whole = runs.train()
        trainer = whole.run.executor.trainer
        examples = [rollout.example() for rollout in whole.run.rollouts] or whole.examples
        together = trainer.count(examples)
        apart = sum(trainer.count([example]) for example in examples)
        contract.require(together == apart, f"`count` is {together} for all examples, but sums to {apart} over them.")
        runs.require_learning(whole)
        runs.require_any_cut(whole, "`loss` must return a sum, never a mean, and the model must have no dropout.")
        runs.require_exact_resume(whole, "`state_dict` must give all that the trainer keeps.")


def check_metric(name: str) -> None:
    """It is a finite number, a pure function of the examples in any order, and knows which way is better."""
    contract = Contract("metrics", name)
    with contract.attempting("`compute`"):
        metric = contract.build()
        evaluation = partial(_classified, metric.problems[0]) if metric.problems else _evaluation
        given = evaluation(3.0)
        poor = float(metric.compute(given))
        contract.require(math.isfinite(poor), f"`compute` gave {poor}.")
        untouched = all(map(torch.equal, given.log_probs, evaluation(3.0).log_probs))
        contract.require(untouched, "`compute` changes the evaluation, which other metrics read too.")
        contract.require(float(metric.compute(given)) == poor, "`compute` gives another value when called again.")
        turned = float(metric.compute(_reversed(given)))
        contract.require(math.isclose(poor, turned, rel_tol=1e-5), "its value depends on the order of the examples.")
        good = float(metric.compute(evaluation(0.05)))
    contract.require(
        math.isclose(good, poor, rel_tol=1e-5) or (good > poor) == metric.higher_is_better,
        f"higher_is_better is {metric.higher_is_better}, but a model that finds every target likelier "
        f"gets {good:.4g} in place of {poor:.4g}.",
    )


def _evaluation(surprise: float) -> Evaluation:
    examples = [Example(range(length)) for length in (3, 9, 2, 5)]
    random = torch.Generator().manual_seed(0)
    log_probs = [-surprise * (0.5 + torch.rand(example.targets, generator=random)) for example in examples]
    right = '{"item": "seven blue umbrellas", "city": "Porto"}'
    said = [right if surprise < 1 or number == 1 else "seven red hats" for number in range(len(examples))]
    answers = [Answer(number, "What was ordered?", right, text, True) for number, text in enumerate(said)]
    hits = [values > -2 for values in log_probs]
    rejected = [torch.tensor([-2.0])] * len(examples)
    measures = {"reward": 1 - surprise, "reward_margin": 1 - surprise, "reward_accuracy": 0.5}
    return Evaluation(-float(torch.cat(log_probs).mean()), examples, log_probs, hits, answers, rejected, measures)


def _classified(problem: Problem, surprise: float) -> Evaluation:
    """Each output is what it should be, plus noise."""
    labels = VALUE if problem == "regression" else Labels(("blue", "green", "red"), problem)
    words = [str(number) if problem == "regression" else labels.names[number % 3] for number in range(12)]
    given = [[word] if problem == "multi_label" else word for word in words]
    examples = [Example.of([pooled(range(2 + at))], {"label": label}) for at, label in enumerate(given)]
    right = torch.tensor([[float(word)] if problem == "regression" else _signs(word, labels) for word in words])
    logits = right + surprise * torch.randn(right.shape, generator=torch.Generator().manual_seed(0))
    return Evaluation(surprise, examples, (), logits=list(logits), labels=labels)


def _signs(word: str, labels: Labels) -> list[float]:
    return [1.0 if name == word else -1.0 for name in labels.names]


def _reversed(given: Evaluation) -> Evaluation:
    answers = [answer._replace(example=len(given.examples) - 1 - answer.example) for answer in given.answers[::-1]]
    turned = {name: getattr(given, name)[::-1] for name in ("examples", "log_probs", "hits", "logits")}
    return replace(given, answers=answers, **turned)
