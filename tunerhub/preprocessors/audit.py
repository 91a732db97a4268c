"""What the encoded data looks like as a whole, and what in it deserves a warning."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tunerhub import console
from tunerhub.data import packing
from tunerhub.data.examples import IGNORE
from tunerhub.data.sampler import Sampler
from tunerhub.data.stats import Finding
from tunerhub.data.store import Examples
from tunerhub.preprocessors.pipeline import Data

_SAMPLED_UPDATES = 64
_SAMPLED_ANSWERS, _FEWEST_ROWS, _LABEL_TOKENS = 1000, 8, 24


@dataclass(frozen=True)
class Bucket:
    low: int
    high: int
    examples: int


def findings(data: Data) -> list[Finding]:
    """What encoding found, and then repeats within the training data."""
    # A row that a weight or a sample repeats is not a duplicate.
    _, once = np.unique(data.train.records["start"], return_index=True)
    train = data.train.select(once)
    _, firsts = np.unique(train.records["digest"], return_index=True)
    repeats = np.setdiff1d(np.arange(len(train)), firsts)
    found = [*data.stats.findings, *_few_answers(train.select(np.sort(firsts)))]
    if len(repeats):
        message = "duplicate of an earlier training example"
        if not data.stream:
            message += "; preprocessor.plugins.dedupe={} removes equal rows"
        found.append(Finding("warning", message, len(repeats), str(train.place(repeats[0]))))
    if data.stream:
        message = (
            f"the data is streamed, so these counts are of its first {data.stream.sampled_rows:,} rows. Memory is "
            f"planned for examples of up to preprocessor.sequence_length = {data.train.bound:,} tokens."
        )
        found.append(Finding("note", message, 0, ""))
    return found


def _few_answers(train: Examples) -> Iterator[Finding]:
    """Whether different prompts have the same few short answers, by a sample of them."""
    records = train.records
    are_short = (records["targets"] <= _LABEL_TOKENS) & (records["targets"] < records["length"] - 1)
    is_plain = not (records["extras_size"].any() or train.are_pairs or train.has_images)
    if len(train) < _FEWEST_ROWS or not (are_short.all() and is_plain):
        return
    sample = train.select(np.unique(np.linspace(0, len(train) - 1, _SAMPLED_ANSWERS).astype(int)))
    answers = {example.labels[example.labels != IGNORE].tobytes() for example in sample}
    if 1 < len(answers) <= len(sample) / 4:
        message = (
            "the answers are a few repeated values. If they are labels, trainer.type=classify gives each a score, "
            "and never another answer; name their column in preprocessor.tgt_txt."
        )
        yield Finding("note", message, 0, "")


def describe(finding: Finding) -> str:
    if not finding.rows:
        return finding.message
    rows = "1 row" if finding.rows == 1 else f"{finding.rows:,} rows"
    if finding.level == "shape":
        return f"{rows} read as {finding.message}"
    what = f"dropped, {finding.message}" if finding.level == "dropped" else finding.message
    return f"{rows}: {what} (first: {finding.first})"


def describe_images(examples: Examples) -> str:
    records = examples.records
    count, tokens = int(records["images"].sum()), int(records["image_tokens"].sum())
    images = "1 image takes" if count == 1 else f"{count:,} images take"
    sides = " on both sides of their pairs" if examples.are_pairs else ""
    return f"{images} {tokens:,} tokens{sides}, which is {tokens / records['length'].sum():.0%} of all"


def announce(audit: Iterable[Finding]) -> None:
    """The audit as `train` shows it."""
    for finding in audit:
        if finding.level == "shape":
            console.say(f"data: {describe(finding)}")
        elif finding.level in ("note", "removed"):
            console.note(describe(finding))
        else:
            console.warn(describe(finding))


def histogram(examples: Examples, most: int = 8) -> list[Bucket]:
    lengths = examples.records["length"]
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // most + 1
    counts = np.bincount((lengths - low) // width).tolist()
    starts = range(low, high + 1, width)
    return [Bucket(start, min(high, start + width - 1), count) for start, count in zip(starts, counts, strict=True)]


def computed_share(examples: Examples, sampler: Sampler, budget: packing.Budget) -> float:
    """The share of the tokens that the packed path computes, measured on the first updates."""
    tokens = computed = 0
    for step in range(1, min(sampler.steps_per_epoch, _SAMPLED_UPDATES) + 1):
        update = list(examples.select(sampler.update(step)))
        tokens += sum(map(len, update))
        computed += sum(batch.input_ids.size for batch in packing.packed(update, budget))
    return computed / tokens
