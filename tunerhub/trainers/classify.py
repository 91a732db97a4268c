"""Classification: one label for each text, several, or a number."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor
from torch.nn import functional

from tunerhub import console
from tunerhub.component import Mark
from tunerhub.config.schema import Settings
from tunerhub.data.examples import Example
from tunerhub.data.store import Examples
from tunerhub.errors import UserError, brief, did_you_mean, some, suggest
from tunerhub.forward.readout import Scores
from tunerhub.models.labels import VALUE, Labels, Problem, as_number
from tunerhub.models.placement import sent
from tunerhub.preprocessors.label_counts import LabelCounts
from tunerhub.preprocessors.pipeline import Data
from tunerhub.samplers.policy import Policy
from tunerhub.trainers.base import Prepared, Trainer

MOST_LABELS = 50_000
_WEIGHT = "class_weight"


class Classify(Trainer):
    """A head that scores each label of a text, or predicts a number."""

    reads = "texts"
    heads = ("causal", "encoder")
    preprocessor = "labelled"
    extras = ("label",)

    class Options(Trainer.Options):
        problem: Literal["auto", "single_label", "multi_label", "regression"] = "auto"
        """auto is multi_label for lists of labels, regression for numbers with fractions, and else single_label."""
        num_labels: Annotated[int, Field(ge=1, le=MOST_LABELS)] | None = None
        """Makes the labels the numbers from 0 to one less than this, whichever the data has. 1 is regression."""
        class_weights: Annotated[Literal["balanced"] | dict[str, PositiveFloat] | None, Mark.VERBATIM] = None
        """How much each label's rows count, as {label: weight}. With balanced, rare labels count as much as any."""

        @model_validator(mode="after")
        def _one_output_is_regression(self) -> Self:
            count, problem = self.num_labels, self.problem
            if count and problem != "auto" and (count == 1) != (problem == "regression"):
                needed = "predicts one number" if problem == "regression" else "needs at least two labels"
                raise ValueError(f"num_labels is {count}, but the problem is {problem}, which {needed}.")
            return self

    options: Options
    labels: Labels
    _weights: np.ndarray | None = None

    def expect_stream(self, settings: Settings) -> None:
        raise UserError(
            f"trainer.type = {settings.trainer.name!r} takes its labels from all the rows, so it can't take "
            "dataset.streaming."
        )

    def choose_labels(self, data: Data, stored: Labels | None) -> Labels:
        train = LabelCounts(data.train)
        val = LabelCounts(data.val) if data.val else None
        problem = self._problem(train, stored)
        for counts in filter(None, (train, val)):
            _check_form(counts, problem)
        data.stats.findings += train.findings(problem)
        labels = VALUE
        if problem != "regression":
            labels = Labels(self._names(train, val, stored, data), problem)
            if stored and stored.names != labels.names and not stored.are_unnamed:
                theirs = some(map(repr, stored.names))
                console.note(f"the model's head is for other labels ({theirs}), so it gets a new one.")
        self._weights = self._class_weights(train, labels)
        return labels

    def use_labels(self, labels: Labels) -> None:
        self.labels = labels
        is_regression = labels.problem == "regression"
        self.metrics = (
            ("rmse", "mae", "pearson", "spearman") if is_regression else ("accuracy", "f1", "precision", "recall")
        )

    def check_rows(self, rows: Examples) -> None:
        counts = LabelCounts(rows)
        _check_form(counts, self.labels.problem)
        if self.labels.problem != "regression":
            _refuse_unknown(counts, list(self.labels.numbers), "the model")

    def examples_for(self, rows: Examples, step: int, policy: Policy) -> Prepared:
        """Only these have weights, so the validation loss compares between runs."""
        return Prepared(list(rows) if self._weights is None else list(map(self._weighted, rows)))

    def count(self, examples: Sequence[Example]) -> float:
        """As in torch's cross-entropy, a weighted mean divides by the sum of the weights."""
        if self.labels.problem == "single_label":
            return sum(example.extras.get(_WEIGHT, 1) for example in examples)
        return len(examples)

    def loss(self, scores: Scores) -> Tensor:
        logits, labels = scores.logits, self.labels
        assert logits is not None
        targets = sent(labels.targets([example.extras["label"] for example in scores.examples]), logits.device)
        weights = None
        if self._weights is not None and _WEIGHT in scores.examples[0].extras:
            weights = sent(self._weights, logits.device)
        if labels.problem == "regression":
            return functional.mse_loss(logits[:, 0], targets, reduction="sum")
        if labels.problem == "single_label":
            return functional.cross_entropy(logits, targets, weights, reduction="sum")
        each = functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="none")
        return each.mean(1).sum()

    def _weighted(self, example: Example) -> Example:
        assert self._weights is not None
        is_single = self.labels.problem == "single_label"
        weight = float(self._weights[self.labels.numbers[example.extras["label"]]]) if is_single else 1.0
        return Example.of(example.sequences, example.extras | {_WEIGHT: weight})

    def _problem(self, train: LabelCounts, stored: Labels | None) -> Problem:
        if self.options.problem != "auto":
            return self.options.problem
        if self.options.num_labels == 1:
            return "regression"
        if self.options.num_labels:
            return "multi_label" if train.first_list() else "single_label"
        likely = train.likely_problem()
        if likely == "single_label" and stored:  # These rows alone may not show what the model is for.
            are_numbers = None not in map(as_number, train.counts)
            fits = are_numbers if stored.problem == "regression" else train.counts.keys() <= set(stored.names)
            return stored.problem if fits else likely
        return likely

    def _names(self, train: LabelCounts, val: LabelCounts | None, stored: Labels | None, data: Data) -> tuple[str, ...]:
        if not self.options.num_labels:
            return _found_names(train, val, stored, data)
        names = tuple(map(str, range(self.options.num_labels)))
        for counts in filter(None, (train, val)):
            _check_numbered(counts, names)
        return names

    def _class_weights(self, train: LabelCounts, labels: Labels) -> np.ndarray | None:
        given = self.options.class_weights
        if given is None:
            return None
        if labels.problem == "regression":
            raise UserError("trainer.class_weights is for labels, but the model is to predict a number.")
        if isinstance(given, dict):
            for name in sorted(given.keys() - set(labels.names)):
                raise UserError(
                    f"trainer.class_weights names {name!r}, which is no label. {suggest(name, labels.names)}"
                )
            return np.array([given.get(name, 1) for name in labels.names], np.float32)
        rows = len(train.labels)
        counts = np.array([max(1, train.counts[name]) for name in labels.names])
        if labels.problem == "multi_label":  # A label's rows together weigh as much as all rows without it.
            return (np.maximum(1, rows - counts) / counts).astype(np.float32)
        return (rows / len(train.counts) / counts).astype(np.float32)


def _check_form(counts: LabelCounts, problem: Problem) -> None:
    place = counts.first_list()
    if place and problem != "multi_label":
        raise UserError(f"{place}: the label is a list, but the problem is {problem}. Lists are for multi_label.")
    for name in counts.counts if problem == "regression" else ():
        if as_number(name) is None:
            raise UserError(
                f"{counts.first_with(name)}: the label {brief(name, 40)} is not plainly a number, but the problem "
                "is regression. Mend it, or train a classifier with trainer.problem=single_label."
            )


def _check_numbered(counts: LabelCounts, names: Sequence[str]) -> None:
    known = set(names)
    for name in counts.counts:
        if name not in known:
            raise UserError(
                f"{counts.first_with(name)}: the label is {brief(name, 40)}, but with trainer.num_labels = "
                f"{len(names)} the labels are the numbers 0 to {names[-1]}. Mend it, or set that option to null."
            )


def _found_names(train: LabelCounts, val: LabelCounts | None, stored: Labels | None, data: Data) -> tuple[str, ...]:
    names = set(train.counts)
    if val:
        were_training_rows = val.examples.were_split_from(train.examples)
        held_out = LabelCounts(val.examples.select(were_training_rows))
        for name in sorted(held_out.counts.keys() - names):
            message = f"all rows of the label {name!r} were held out for validation, so the model can't learn it"
            data.stats.count("warning", message, held_out.first_with(name), held_out.counts[name])
        names |= held_out.counts.keys()
    keeps_head = stored is not None and stored.problem != "regression" and names <= set(stored.names)
    ordered = stored.names if stored and keeps_head else _in_order(names)
    if not 2 <= len(ordered) <= MOST_LABELS:
        raise UserError(
            f"a classifier has from 2 to {MOST_LABELS:,} labels, but the training rows have {len(ordered):,}: "
            f"{some(map(repr, ordered))}. If that is the wrong column, name another in preprocessor.tgt_txt."
        )
    if val:
        _refuse_unknown(val, ordered, "the training data")
    return ordered


def _in_order(names: set[str]) -> tuple[str, ...]:
    """Numbers go by their value, so that the labels 0 to n are the head's outputs 0 to n."""
    are_numbers = None not in map(as_number, names)
    return tuple(sorted(names, key=lambda name: (as_number(name) if are_numbers else 0, name)))


def _refuse_unknown(counts: LabelCounts, names: Sequence[str], owner: str) -> None:
    known = set(names)
    unknown = [name for name in counts.counts if name not in known]
    if unknown:
        first, *others = unknown
        more = f", nor {some(map(repr, others), 8)}" if others else ""
        advice = did_you_mean(first, names) or "Mend or remove such rows, or train on some."
        raise UserError(f"{counts.first_with(first)}: {owner} does not have the label {first!r}{more}. {advice}")
