"""What the encoded data looks like as a whole, and what in it deserves a warning."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tunerhub import console
from tunerhub.data import packing
from tunerhub.data.sampler import Sampler
from tunerhub.data.stats import Finding
from tunerhub.data.store import Examples
from tunerhub.preprocessors.pipeline import Data

_SAMPLED_UPDATES = 64


@dataclass(frozen=True)
class Bucket:
    low: int
    high: int
    examples: int


def findings(data: Data) -> list[Finding]:
    """What encoding found, and then repeats within the training data."""
    found = list(data.stats.findings)
    # A row that a weight repeats is not a duplicate.
    _, once = np.unique(data.train.records["start"], return_index=True)
    train = data.train.select(once)
    _, firsts = np.unique(train.records["digest"], return_index=True)
    repeats = np.setdiff1d(np.arange(len(train)), firsts)
    if len(repeats):
        message = "duplicate of an earlier training example; preprocessor.plugins.dedupe={} removes equal rows"
        found.append(Finding("warning", message, len(repeats), str(train.place(repeats[0]))))
    return found


def describe(finding: Finding) -> str:
    if not finding.rows:
        return finding.message
    rows = f"{finding.rows:,} row{'s' * (finding.rows != 1)}"
    if finding.level == "shape":
        return f"{rows} read as {finding.message}"
    what = f"dropped, {finding.message}" if finding.level == "dropped" else finding.message
    return f"{rows}: {what} (first: {finding.first})"


def announce(found: Iterable[Finding]) -> None:
    """The audit as `train` shows it."""
    for finding in found:
        show = {"shape": console.say, "note": console.note, "removed": console.note}.get(finding.level, console.warn)
        show(("data: " if finding.level == "shape" else "") + describe(finding))


def histogram(examples: Examples, most: int = 8) -> list[Bucket]:
    lengths = examples.records["length"]
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // most + 1
    counts = np.bincount((lengths - low) // width)
    return [Bucket(low + at * width, min(high, low + (at + 1) * width - 1), int(n)) for at, n in enumerate(counts)]


def computed_share(examples: Examples, sampler: Sampler, budget: packing.Budget) -> float:
    """The share of the tokens that the packed path computes, measured on the first updates."""
    tokens = computed = 0
    for step in range(1, min(sampler.steps_per_epoch, _SAMPLED_UPDATES) + 1):
        update = list(examples.select(sampler.update(step)))
        tokens += sum(map(len, update))
        computed += sum(batch.input_ids.size for batch in packing.packed(update, budget))
    return computed / tokens
