"""KTO: learning from single answers that are each marked as good or bad."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

from tunerhub.config.schema import Settings
from tunerhub.data import images
from tunerhub.data.examples import IGNORE, Example, first_answer
from tunerhub.data.store import Examples
from tunerhub.forward.readout import Scores
from tunerhub.models.placement import sent
from tunerhub.preprocessors.feedback import DESIRABLE
from tunerhub.preprocessors.pipeline import Data
from tunerhub.samplers.policy import Policy
from tunerhub.trainers.base import Prepared, Score, Trainer
from tunerhub.trainers.preference import Preferring
from tunerhub.tuners.base import Tuner

_KINDS = {True: "desirable", False: "undesirable"}
# The paper advises that the good answers weigh 1 to 4/3 times as much as the bad in all. The reverse passes too.
_MOST_IMBALANCE = 4 / 3


class Kto(Trainer):
    """Kahneman-Tversky optimisation (Ethayarajh et al., 2024). The reference is the model as the run began."""

    heads = ("causal",)
    preprocessor = "feedback"
    extras = (DESIRABLE,)
    pack_multiple = 2  # Its prompt is also computed with another row's answer.
    keeps_start = True
    uses_dropout = False

    class Options(Trainer.Options):
        beta: PositiveFloat = 0.1
        """The higher, the closer the model stays to the reference."""
        desirable_weight: PositiveFloat = 1.0
        """The weight of a good answer's loss."""
        undesirable_weight: PositiveFloat = 1.0
        """The weight of a bad answer's loss."""

    options: Options

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self._validation_reference: tuple[str, list[float]] = ("", [])
        """A set of rows' fingerprint, and what the reference gives its answers and then its mismatched ones."""

    @classmethod
    def learning_rate(cls, tuner: type[Tuner]) -> float:
        return Preferring.learning_rate(tuner)

    @property
    def needs_reference(self) -> bool:
        return True

    @property
    def reported(self) -> dict[str, bool]:
        return {f"{kind}_reward": desirable for desirable, kind in _KINDS.items()}

    def is_wanted(self, example: Example) -> bool:
        return bool(example.extras[DESIRABLE])

    def check(self, settings: Settings, data: Data) -> None:
        good = sum(bool(data.train.extras(index)[DESIRABLE]) for index in range(len(data.train)))
        bad = len(data.train) - good
        data.stats.count("shape", f"{good:,} good answers and {bad:,} bad ones", "", 0)
        if not (good and bad):
            message = f"all answers are {'good' if good else 'bad'}, so there is nothing to tell them from."
            data.stats.count("warning", message, "", 0)
            return
        options = self.options
        ratio = good * options.desirable_weight / (bad * options.undesirable_weight)
        if not 1 / _MOST_IMBALANCE <= ratio <= _MOST_IMBALANCE:
            lighter = "undesirable" if ratio > 1 else "desirable"
            weight = getattr(options, f"{lighter}_weight") * max(ratio, 1 / ratio)
            message = (
                f"the two kinds are out of balance: the good answers weigh {ratio:.3g} times as much as the bad ones. "
                f"trainer.{lighter}_weight={weight:.3g} would even that out."
            )
            data.stats.count("note", message, "", 0)

    def examples_for(self, rows: Examples, step: int, policy: Policy) -> Prepared:
        answers = list(rows)
        mismatched = _mismatched(answers, policy.preprocessor.length)
        with policy.as_it_began():  # In one call, so that a prompt is computed once for both of its answers.
            reference = _totals(policy.score, [*answers, *mismatched])
        return _prepared(answers, mismatched, reference, policy)

    def prepare_to_evaluate(self, rows: Examples, policy: Policy) -> None:
        answers = list(rows)
        reference = _totals(policy.score, [*answers, *_mismatched(answers, policy.preprocessor.length)])
        self._validation_reference = rows.fingerprint(), reference

    def examples_to_evaluate(self, rows: Examples, policy: Policy, max_new_tokens: int | None) -> Prepared:
        """All the rows count as one update."""
        if self._validation_reference[0] != rows.fingerprint():
            with policy.as_it_began():
                self.prepare_to_evaluate(rows, policy)
        answers = list(rows)
        mismatched = _mismatched(answers, policy.preprocessor.length)
        return _prepared(answers, mismatched, self._validation_reference[1], policy)

    @classmethod
    def takes_images(cls) -> bool:
        return True

    def count(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def loss(self, scores: Scores) -> Tensor:
        options = self.options
        gains = options.beta * (_log_ratios(scores) - _column(scores, "kl"))
        if_good = options.desirable_weight * torch.sigmoid(-gains)
        if_bad = options.undesirable_weight * torch.sigmoid(gains)
        return torch.where(_column(scores, DESIRABLE) > 0, if_good, if_bad).sum()

    def measure(self, scores: Scores) -> dict[str, Tensor]:
        """Each kind's mean reward, if the update has that kind."""
        rewards = self.options.beta * _log_ratios(scores) / _column(scores, "share")
        kinds = sorted({bool(example.extras[DESIRABLE]) for example in scores.examples}, reverse=True)
        return {f"{_KINDS[kind]}_reward": (rewards * (_column(scores, DESIRABLE) == kind)).sum() for kind in kinds}


def _prepared(answers: list[Example], mismatched: list[Example], reference: list[float], policy: Policy) -> Prepared:
    """The point from which gains are measured is of the whole update, so it doesn't depend on how that is cut."""
    now = _totals(policy.score, mismatched)
    ratios = [ours - theirs for ours, theirs in zip(now, reference[len(answers) :], strict=True)]
    kl = max(0.0, fmean(ratios)) if ratios else 0.0
    good_share = fmean(example.extras[DESIRABLE] for example in answers)
    examples = []
    for example, at_start in zip(answers, reference, strict=False):
        share = good_share if example.extras[DESIRABLE] else 1 - good_share
        examples.append(
            Example.of(example.sequences, example.extras | {"reference": at_start, "kl": kl, "share": share})
        )
    return Prepared(examples, {"kl": kl})


def _mismatched(answers: list[Example], length: int) -> list[Example]:
    """Each prompt with the answer of the nearest earlier row that has another prompt, going round at the start."""
    prompts = [example.prompt_digest() for example in answers]
    if len(set(prompts)) < 2:
        return []
    other = next(index for index in reversed(range(len(answers))) if prompts[index] != prompts[0])
    mismatched = []
    for index, example in enumerate(answers):
        if index and prompts[index] != prompts[index - 1]:
            other = index - 1
        prompt = example.input_ids[: first_answer(example.labels)]
        start = first_answer(answers[other].labels)
        ids = np.r_[prompt, answers[other].input_ids[start:]]
        labels = np.r_[np.full_like(prompt, IGNORE), answers[other].labels[start:]]
        moved = len(prompt) - start
        later = [image for image in answers[other].images if image.end > start]
        shown = [*images.before(example.images, len(prompt)), *(image.moved(moved) for image in later)]
        end = images.outside(shown, length)
        mismatched.append(Example(ids[:end], labels[:end], images=images.before(shown, end)))
    return mismatched


def _totals(score: Score, examples: list[Example]) -> list[float]:
    return [float(tokens.sum()) for tokens in score(examples)]


def _log_ratios(scores: Scores) -> Tensor:
    return torch.stack([tokens.sum() for tokens in scores.by_example()]) - _column(scores, "reference")


def _column(scores: Scores, extra: str) -> Tensor:
    values = np.array([example.extras[extra] for example in scores.examples], np.float32)
    return sent(values, scores.log_probs.device)
