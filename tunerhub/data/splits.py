"""Holding examples out for validation, and repeating or thinning sources. Both go by `dataset.seed` alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tunerhub.config.schema import DatasetOptions, Source
from tunerhub.data.shuffling import permutation
from tunerhub.data.stats import DataStats
from tunerhub.data.store import Examples
from tunerhub.errors import UserError

ALSO_TRAINED = "validation example is also in the training data"


@dataclass(frozen=True)
class Unsplit:
    """The examples of `dataset.train`, and those of `dataset.val` with their weights applied."""

    train: Examples
    val: Examples | None
    sources: Sequence[Source]
    """Those of `dataset.train`."""
    options: DatasetOptions
    growth: Sequence[float] = ()
    """As in `DataStats`."""

    def divide(self, stats: DataStats, validated_on: str | None = None) -> tuple[Examples, Examples | None]:
        """The training and validation examples. `validated_on` is the latter's fingerprint in a run that has begun."""
        val = None
        if validated_on:  # A run's examples can't change, so one that began with a prompt on both sides keeps it there.
            train, val = self._hold_out(self.val, self.options.val_size, "dataset.val_size", by_prompt=False)
        if val is None or val.fingerprint() != validated_on:
            train, val = self._by_prompt(stats)
        if val is None:
            return train, None
        trained = val.among(train)
        if trained.any():
            first = val.place(int(trained.argmax()))
            stats.count("warning", f"{ALSO_TRAINED}, so the metrics get no verdict", first, int(trained.sum()))
        return train, val

    def _by_prompt(self, stats: DataStats) -> tuple[Examples, Examples | None]:
        options = self.options
        if self.val is not None and options.val_fallback and self.val.among(self.train).all():
            stats.count("note", "dataset.val has only training rows, so dataset.val_fallback holds some out.", "", 0)
            train, val = self._hold_out(None, options.val_fallback, "dataset.val_fallback", by_prompt=True)
        else:
            train, val = self._hold_out(self.val, options.val_size, "dataset.val_size", by_prompt=True)
        if val is None:
            return train, None
        # Trained examples would flatter the metrics. If there are no others, the user is following the fit to them.
        trained = val.among(train)
        if trained.any() and not trained.all():
            reason = "left out of validation, since the training data has it too"
            stats.count("removed", reason, val.place(int(trained.argmax())), int(trained.sum()))
            val = val.select(~trained)
        return train, val

    def _hold_out(
        self, val: Examples | None, size: float, node: str, by_prompt: bool
    ) -> tuple[Examples, Examples | None]:
        train = self.train
        if size:
            train, val = hold_out(train, size, node, None, by_prompt, self.options)
        for index, source in enumerate(self.sources):
            if source.val_size:
                node = f"the val_size of {source.name}"
                train, held = hold_out(train, source.val_size, node, index, by_prompt, self.options)
                val = held if val is None else val + held
        return weigh(train, self._weights(train), self.options.seed), val

    def _weights(self, kept: Examples) -> list[float]:
        """Held-out rows count towards a sample, and only the others are repeated to fill it."""
        weights = [source.weight for source in self.sources]
        for index, growth in enumerate(self.growth):
            if growth > 1 and (left := _count_rows(kept, index)):
                added = round(_count_rows(self.train, index) * (growth - 1))
                weights[index] *= (left + added) / left
        return weights


def _count_rows(examples: Examples, source: int) -> int:
    return len(np.unique(examples.records["unit"][examples.records["source"] == source]))


def hold_out(
    examples: Examples, size: float, node: str, source: int | None, by_prompt: bool, options: DatasetOptions
) -> tuple[Examples, Examples]:
    """Training and validation examples, the latter for one source if named. A row's examples go to one side."""
    _, firsts, row_of = np.unique(examples.records["unit"], return_index=True, return_inverse=True)
    rows = examples.records[firsts]
    eligible = np.ones(len(rows), bool) if source is None else rows["source"] == source
    total = int(eligible.sum())
    share = int(size * total) if options.val_rounding == "down" else round(size * total)
    count = int(size) if size >= 1 else max(1, share)
    if count >= total:
        raise UserError(f"{node} = {size:g} would hold out all {total} rows, leaving none to train on.")
    keys = rows["prompt" if by_prompt else "unit"]
    if len(np.unique(keys[eligible])) == 1:
        keys = rows["digest"]  # A prompt that every row has, such as "Write a poem.", tells none apart.
    if len(np.unique(keys[eligible])) == 1:
        raise UserError(f"{node} = {size:g} can hold nothing out: all {total} rows give the same example. Set it to 0.")
    held = np.isin(keys, _whole_groups(keys[eligible], count, options.seed))[row_of]
    return examples.select(~held), examples.select(held)


def _whole_groups(keys: NDArray[np.uint64], count: int, seed: int) -> NDArray[np.uint64]:
    """Keys drawn in the seed's order, which at most `count` rows have in all. If none fits, the rarest key."""
    distinct, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    chosen = set()
    left = count
    for group in _shuffled(group_of, seed):
        if group not in chosen and sizes[group] <= left:
            chosen.add(group)
            left -= sizes[group]
        if not left:
            break
    return distinct[list(chosen) or [sizes.argmin()]]


def weigh(examples: Examples, weights: Sequence[float], seed: int) -> Examples:
    """Repeat or thin each source's rows by its weight."""
    if all(weight == 1 for weight in weights):
        return examples
    picked = []
    for source, weight in enumerate(weights):
        indices = np.flatnonzero(examples.records["source"] == source)
        units = examples.records["unit"][indices]
        distinct = _shuffled(np.unique(units), seed)
        repeats, fraction = divmod(weight, 1)
        extra = max(round(fraction * len(distinct)), 0 if repeats else 1)
        picked += [np.tile(indices, int(repeats)), indices[np.isin(units, distinct[:extra])]]
    return examples.select(np.concatenate(picked))


def _shuffled(values: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    return values[permutation(len(values), seed)]
