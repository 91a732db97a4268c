"""Which examples are trained on, and which are for validation."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunerhub.config.schema import DatasetOptions, Source
from tunerhub.data import mixing
from tunerhub.data.stats import DataStats
from tunerhub.data.store import Examples

ALSO_TRAINED = "validation example is also in the training data"


@dataclass(frozen=True)
class Encoded:
    """The examples of `dataset.train`, and those of `dataset.val` with their weights applied."""

    train: Examples
    val: Examples | None
    sources: Sequence[Source]
    """Those of `dataset.train`."""
    options: DatasetOptions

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
            train, val = mixing.hold_out(train, size, node, None, by_prompt)
        for index, source in enumerate(self.sources):
            if source.val_size:
                node = f"the val_size of {source.name}"
                train, held = mixing.hold_out(train, source.val_size, node, index, by_prompt)
                val = held if val is None else val + held
        return mixing.weigh(train, [source.weight for source in self.sources]), val
