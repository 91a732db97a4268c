"""`tunerhub preview`."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import groupby
from typing import Any

import numpy as np
from rich.text import Text

from tunerhub import console
from tunerhub.cli.output import stdout
from tunerhub.cli.training import layers_from
from tunerhub.commands import preview as command
from tunerhub.console import printable
from tunerhub.data import images
from tunerhub.data.examples import IGNORE, Example
from tunerhub.data.store import Examples
from tunerhub.errors import brief
from tunerhub.models.labels import Labels
from tunerhub.models.parts import is_encoder
from tunerhub.preprocessors import audit
from tunerhub.preprocessors.label_counts import LabelCounts
from tunerhub.preprocessors.unanswered import Asked
from tunerhub.rewards.judging import Verdict

OPEN, CLOSE = "⟦", "⟧"
_LONGEST_RUN = 1500
_MOST_LABELS = 200
_STYLES = {"shape": "", "note": "cyan", "removed": "cyan", "warning": "yellow", "incomplete": "red", "dropped": "red"}


def preview(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # A plugin may print.
        result = command.preview(layers_from(arguments), arguments.resume)
    train, labels = result.data.train, result.data.labels
    in_file_order = train.select(np.argsort(train.records["start"], kind="stable"))
    if arguments.json:
        audit.announce(audit.findings(result.data))
        for warning in result.reward_warnings(result.reward_summary()):
            console.warn(warning)
        for _, example, verdict in _judged(result, in_file_order, arguments.rows):
            shown = _scored_as_json(example, labels) if labels else _as_json(example)
            print(json.dumps(shown | ({"rewards": verdict} if verdict else {})))
        return
    if not (labels or train.are_unanswered.all()):
        marks = "in green" if _in_colour() else f"between {OPEN} and {CLOSE}"
        stdout.print(f"Tokens with loss are {marks}.", style="dim")
    if train.are_unanswered.any():
        stdout.print("The model answers each prompt itself, and learns from those samples.", style="dim")
    for place, example, verdict in _judged(result, in_file_order, 3 if arguments.rows is None else arguments.rows):
        size = f"{len(example):,} tokens"
        title = f"{size}, {example.targets:,} with loss" if example.targets else f"a prompt of {size}"
        stdout.print(f"\n── {printable(place)}: {size if labels else title}", style="bold")
        (_show_scored if labels else _show_example)(example, result.data.preprocessor.tokenizer)
        if verdict:
            _show_verdict(example, verdict)
    _show_rewards(result)
    _show_audit(result)


def _judged(result: command.Preview, rows: Examples, most: int | None) -> Iterator[tuple[str, Example, Verdict]]:
    """The first rows, each with its place and what its own answer gets. Rewards are asked a batch at a time."""
    indices = np.arange(len(rows))[:most]
    for start in range(0, len(indices), command.JUDGED_ROWS):
        batch = rows.select(indices[start : start + command.JUDGED_ROWS])
        verdicts = result.rewards(batch)
        for index, example in enumerate(batch):
            yield str(batch.place(index)), example, verdicts.get(index, {})


def _show_verdict(example: Example, verdict: Verdict) -> None:
    given = (f"{key} does not apply" if value is None else f"{key} {value:.3g}" for key, value in verdict.items())
    stdout.print(Text.assemble(("own answer: ", "cyan"), printable(brief(Asked.of(example).longest_answer, 300))))
    stdout.print(Text.assemble(("rewards: ", "cyan"), printable(", ".join(given))))


def _show_rewards(result: command.Preview) -> None:
    summaries = result.reward_summary()
    if summaries:
        stdout.print(f"\n── rewards of {len(summaries[0].values):,} rows' own answers", style="bold")
    for summary in summaries:
        stdout.print(Text(printable(str(summary))))
    for warning in result.reward_warnings(summaries):
        stdout.print(Text.assemble(("warning: ", "yellow"), printable(warning)))


def _show_example(example: Example, tokenizer: Any) -> None:
    if len(example.encoder_ids):
        no_loss = np.full_like(example.encoder_ids, IGNORE)
        stdout.print("encoder:", _marked(Example(example.encoder_ids, no_loss), tokenizer))
        stdout.print("decoder:", _marked(example, tokenizer))
    elif len(example.sequences) == 2:
        for name, side in zip(("chosen:", "rejected:"), example.sides, strict=True):
            stdout.print(name, style="cyan")
            stdout.print(_marked(side, tokenizer))
    else:
        stdout.print(_marked(example, tokenizer))
    for number, image in enumerate(dict.fromkeys(example.images), 1):
        where = f", {image.path}" if image.path else ""
        described = f"{image.width} × {image.height} pixels, {image.tokens:,} tokens{where}"
        stdout.print(Text.assemble((f"image {number}: ", "cyan"), printable(described)))
    if example.extras and example.targets:
        stdout.print(Text(f"extras: {printable(brief(_listed(example.extras), 200))}"))


def _show_scored(example: Example, tokenizer: Any) -> None:
    """For a classifier, which reads every token, and has loss on none."""
    names = ("chosen:", "rejected:") if len(example.sequences) == 2 else ("text:",)
    for name, side in zip(names, example.sequences, strict=True):
        text = _shortened(tokenizer.decode(side.input_ids), len(side))
        stdout.print(Text.assemble((f"{name} ", "cyan"), printable(text)))
    if "label" in example.extras:
        stdout.print(Text.assemble(("label: ", "cyan"), printable(brief(example.extras["label"], 300))))


def _scored_as_json(example: Example, labels: Labels) -> dict[str, Any]:
    names = ("input_ids", "rejected_input_ids")
    shown = {name: side.input_ids for name, side in zip(names, example.sequences, strict=False)} | example.extras
    if "label" in shown:
        shown["label"] = labels.target(example.extras["label"])
    return _listed(shown)


def _as_json(example: Example) -> dict[str, Any]:
    first, *others = example.sequences
    shown: dict[str, Any] = {"input_ids": first.input_ids, "labels": first.labels}
    if len(first.encoder_ids):
        shown = {"input_ids": first.encoder_ids, "decoder_input_ids": first.model_ids, "labels": first.labels[1:]}
    if others:
        shown |= {"rejected_input_ids": others[0].input_ids, "rejected_labels": others[0].labels}
    if example.images:
        keys = ("path", "width", "height", "start", "tokens")
        shown["images"] = [{key: getattr(image, key) for key in keys} for image in first.images]
    if example.extras and example.targets:
        shown["extras"] = _listed(example.extras)
    return _listed(shown)


def _listed(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in values.items()}


def _in_colour() -> bool:
    return stdout.is_terminal and not stdout.no_color and stdout.color_system is not None


def _marked(example: Example, tokenizer: Any) -> Text:
    """Runs of context and of trained tokens. Where a label is not the token itself, both are shown."""
    text = Text()
    kinds = np.select([example.labels == IGNORE, example.labels == example.input_ids], ["context", "same"], "other")
    kinds = kinds.tolist()
    for image in example.images:
        kinds[image.start : image.end] = [image] * image.tokens
    end = 0
    for kind, run in groupby(kinds):
        start = end
        end += len(list(run))
        if isinstance(kind, images.Image):
            text.append(images.caption(kind), "cyan")
            continue
        piece = _shortened(_decode(example.input_ids, start, end, tokenizer), end - start)
        if kind != "context":
            trained = piece if kind == "same" else tokenizer.decode(example.labels[start:end])
            text.append(printable(trained if _in_colour() else OPEN + trained + CLOSE), "green")
        if kind != "same":
            text.append(printable(piece), "dim")
    return text


def _shortened(text: str, tokens: int) -> str:
    if len(text) <= _LONGEST_RUN:
        return text
    return f"{text[: _LONGEST_RUN // 2]} [… {tokens:,} tokens in all …] {text[-_LONGEST_RUN // 2 :]}"


def _decode(ids: Any, start: int, end: int, tokenizer: Any) -> str:
    """Decoded behind the token before, since some tokenizers drop the space that a text starts with."""
    lead = tokenizer.decode(ids[max(0, start - 1) : start])
    whole = tokenizer.decode(ids[max(0, start - 1) : end])
    return whole.removeprefix(lead) if whole.startswith(lead) else tokenizer.decode(ids[start:end])


def _show_audit(result: command.Preview) -> None:
    data = result.data
    records = data.train.records
    tokens = int(records["length"].sum())
    targets = int(records["targets"].sum())
    held_out = f", and {len(data.val):,} for validation" if data.val else ""
    stdout.print("\n── audit", style="bold")
    stdout.print(f"{data.stats.rows:,} rows gave {len(data.train):,} training examples{held_out}.")
    prompts = int(data.train.are_unanswered.sum())
    if targets and not data.labels:
        stdout.print(f"{tokens:,} tokens, of which {targets:,} ({targets / tokens:.0%}) have loss.")
    if data.train.has_images:
        stdout.print(f"{audit.describe_images(data.train)}.")
    if prompts:
        stdout.print(f"{prompts:,} of the examples are prompts for the model to answer.")
    elif not (records["has_encoder_ids"].any() or is_encoder(data.preprocessor.model_config)):
        share = result.computed_share()
        stdout.print(f"With shared prefixes computed once, {share:.0%} of the tokens go through the model.")
    buckets = audit.histogram(data.train)
    _show_bars("length in tokens", [(f"{bucket.low:>7,} to {bucket.high:<7,}", bucket.examples) for bucket in buckets])
    if data.labels and data.labels.problem != "regression":
        counts = LabelCounts(data.train).counts.most_common(_MOST_LABELS)
        width = max(len(brief(name, 50)) for name, _ in counts)
        _show_bars("labels", [(printable(f"{brief(name, 50):>{width}} "), count) for name, count in counts])
    stdout.print()
    findings = audit.findings(data)
    for finding in findings:
        label = {"shape": "", "note": "note: ", "removed": "note: "}.get(finding.level, "warning: ")
        stdout.print(Text.assemble((label, _STYLES[finding.level]), printable(audit.describe(finding))))
    if not any(finding.level in ("warning", "incomplete", "dropped") for finding in findings):
        stdout.print("No row is incomplete or dropped, and none is also in the validation data.")


def _show_bars(title: str, counts: list[tuple[str, int]]) -> None:
    stdout.print(f"\n{title}", style="bold")
    fullest = max(count for _, count in counts)
    for name, count in counts:
        stdout.print(Text.assemble(name, ("█" * math.ceil(30 * count / fullest), "cyan"), f" {count:,}"))
