"""What runs measured, as their folders tell it, and how they rank. Nothing that the files name is imported."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tunerhub.config.layers import DEFAULT
from tunerhub.config.tree import flattened
from tunerhub.data.splits import ALSO_TRAINED
from tunerhub.errors import UserError, suggest
from tunerhub.models.source import ADAPTER_CONFIG
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.saved import Summary
from tunerhub.textfile import read_json_object

# What differs between any two runs, and decides nothing.
_INCIDENTAL = ("train.work_dir", "preprocessor.date", "dataset.cache_dir")
_TARGETS = "tuner.target_modules"
# What a trainer's options, such as DPO's beta, rescale, and what to rank such runs by instead.
_SCALED = ("eval_loss", "eval_reward_margin")
_UNSCALED = ("eval_f1", "eval_reward_accuracy", "eval_preference_accuracy", "eval_perplexity", "eval_token_accuracy")
# The trainers' options that no evaluation depends on.
_ONLY_IN_TRAINING = ("trainer.type", "trainer.on_policy", "trainer.class_weights", "trainer.sampler.")


class Change(NamedTuple):
    """A number's first value in a run, and that of the saved model."""

    name: str
    first_step: int
    first: float
    step: int
    last: float
    higher_is_better: bool
    is_held_out: bool
    """Whether both are of the same rows, which were not trained on. A training loss is of another batch each step."""

    @property
    def verdict(self) -> str:
        compares = self.is_held_out and self.first_step != self.step
        return verdict(self.first, self.last, self.higher_is_better) if compares else ""


def verdict(before: float, after: float, higher_is_better: bool) -> str:
    if before == after:
        return "same"
    return "better" if (after > before) == higher_is_better else "worse"


@dataclass(frozen=True)
class History:
    name: str
    folder: RunFolder
    saved: Summary
    summary: dict[str, Any]
    """All of summary.json, for showing."""
    settings: dict[str, Any]
    """By dotted node."""
    rows: list[dict[str, Any]]
    answers: list[dict[str, str]]
    samples: list[dict[str, Any]]
    """The best and worst of the first step and of the latest."""
    classifier: dict[str, Any]
    """A classifier's scores by label, its confusions and its mistakes."""
    rewards: dict[str, Any]
    """The options of each, by its key."""

    @classmethod
    def read(cls, path: Path, name: str | None = None) -> "History":
        folder = RunFolder.behind(str(path))
        if folder is None:
            raise UserError(f"{path} is not a run: it has no summary.json from tunerhub.")
        quoted = read_json_object(folder.answers) if folder.answers.is_file() else {}
        return cls(
            name=name or folder.path.resolve().name,
            folder=folder,
            saved=folder.saved_summary(),
            summary=folder.read_summary(),
            settings=dict(flattened(folder.read_config())),
            rows=folder.read_metrics(),
            answers=quoted.get("answers", []),
            samples=quoted.get("samples", []),
            classifier=quoted.get("classifier", {}),
            rewards=folder.saved_config().rewards,
        )

    @property
    def scores_texts(self) -> bool:
        """Whether its model is a classifier or a reward model."""
        return bool(self.summary.get("labels"))

    @property
    def headline(self) -> str:
        """The column that shows its progress."""
        return "reward" if self.rewards else "loss"

    def series(self, key: str) -> list[tuple[int, float]]:
        return [(row["step"], row[key]) for row in self.rows if isinstance(row.get(key), int | float)]

    def columns(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row if key not in ("step", "epoch")))

    def telling_columns(self) -> list[str]:
        """Beside rewards, the validation loss is only minus their total."""
        return [key for key in self.columns() if not (self.rewards and key == "eval_loss")]

    def origin(self, node: str) -> str:
        """The layer that set a node, or the mapping that it is in."""
        origins = self.saved.origins or {}
        while node and node not in origins:
            node = node.rpartition(".")[0]
        return origins.get(node, DEFAULT.source)

    def nodes(self, defaults: bool) -> list[str]:
        return [node for node in self.settings if (self.origin(node) == DEFAULT.source) == defaults]

    def adapted_layers(self) -> object:
        """As the saved adapter has them, however they were spelt."""
        saved = self.folder.model / ADAPTER_CONFIG
        layers = read_json_object(saved).get("target_modules") if saved.is_file() else self.settings.get(_TARGETS)
        return sorted(layers) if isinstance(layers, list) else layers

    def change(self, key: str) -> Change | None:
        model_step = self.saved.model_step
        points = [(step, value) for step, value in self.series(key) if model_step is None or step <= model_step]
        if not points:
            return None
        higher_is_better = self.saved.higher_is_better.get(key.removeprefix("eval_"), key != "loss")
        has_leak = any(ALSO_TRAINED in message for _, message in self.saved.audit.findings)
        return Change(key, *points[0], *points[-1], higher_is_better, key.startswith("eval_") and not has_leak)

    def changes(self) -> list[Change]:
        """Of the validation metrics, and then of the training loss or reward."""
        keys = [key for key in self.telling_columns() if key.startswith("eval_")]
        return list(filter(None, map(self.change, [*keys, self.headline])))


@dataclass(frozen=True)
class Ranking:
    key: str
    """The column of metrics.jsonl that is shown."""
    runs: list[History]
    """The best first, and those that lack the number last. With a `caution` they stay as they were named."""
    differing: list[str]
    """The nodes that aren't the same in all."""
    caution: str | None
    """Why the numbers don't compare."""


def read_all(paths: Sequence[Path]) -> list[History]:
    """Named by as much of their paths as tells them apart."""
    folders = list(dict.fromkeys(History.read(path).folder.path.resolve() for path in paths))
    if len({folder.anchor for folder in folders}) > 1:  # Paths on two of Windows' drives share nothing.
        return [History.read(folder, str(folder)) for folder in folders]
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [History.read(folder, str(folder.relative_to(shared))) for folder in folders]


def rank(runs: list[History], metric: str | None = None) -> Ranking:
    known = list(dict.fromkeys(key for run in runs for key in run.columns() if key.startswith("eval_")))
    usual = "reward" if all(run.rewards for run in runs) else "loss"
    key = f"eval_{(metric or usual).removeprefix('eval_')}" if known or metric else usual
    if metric and key not in known:
        names = [name.removeprefix("eval_") for name in known]
        raise UserError(f"--metric {metric!r} was not measured in these runs. {suggest(metric, names)}")
    if not metric and _why_not_comparable(runs, key):
        shared = [other for other in _UNSCALED if all(run.change(other) for run in runs)]
        key = next((other for other in shared if not _why_not_comparable(runs, other)), key)

    def badness(run: History) -> tuple[bool, float]:
        change = run.change(key)
        if change is None:
            return True, 0
        return False, -change.last if change.higher_is_better else change.last

    caution = _why_not_comparable(runs, key)
    return Ranking(key, runs if caution else sorted(runs, key=badness), _differing(runs), caution)


def _differing(runs: list[History]) -> list[str]:
    nodes = dict.fromkeys(node for run in runs for node in run.settings if node not in _INCIDENTAL)
    differing = [node for node in nodes if _varies([run.settings.get(node) for run in runs])]
    if _TARGETS in differing and not _varies([run.adapted_layers() for run in runs]):
        differing.remove(_TARGETS)
    return differing


def _why_not_comparable(runs: list[History], key: str) -> str | None:
    measured = [run for run in runs if run.change(key)]
    if len(measured) < 2:
        return None
    if not key.startswith("eval_"):
        numbers = "losses" if key == "loss" else "rewards"
        return f"No run has validation data, and training {numbers} are of different batches, so they are not ranked."
    if _varies([run.saved.audit.val_fingerprint for run in measured]):
        return "The runs were validated on different examples, so they are not ranked."
    leaky = [run.name for run in measured if (change := run.change(key)) and not change.is_held_out]
    if 0 < len(leaky) < len(measured):
        return f"{leaky[0]} was validated on rows that it trained on, and others were not, so they are not ranked."
    trainers = [str(run.settings.get("trainer.type")).replace("auto", "sft") for run in measured]
    if _varies(trainers) and key in (*_SCALED, "eval_reward_accuracy"):
        return f"The runs' {key} is of different trainers, so they are not ranked by it."
    options = [node for node in _differing(measured) if _changes_meaning(node, key, measured)]
    if options:
        return f"The runs differ in {options[0]}, which changes what {key} measures, so they are not ranked by it."
    return None


def _changes_meaning(node: str, key: str, runs: list[History]) -> bool:
    """Rewards are measured on greedy answers, so of a trainer's options only the rewards' own count."""
    name = key.removeprefix("eval_")
    if any(name in run.rewards for run in runs):
        if node == f"trainer.rewards.{name}.weight":  # It doesn't scale that reward, but its sign says what is better.
            return _varies([run.saved.higher_is_better.get(name) for run in runs])
        return node.startswith(f"trainer.rewards.{name}.")
    if name in ("reward", "loss") and any(run.rewards for run in runs):
        return node.startswith("trainer.rewards.")
    return key in _SCALED and node.startswith("trainer.") and not node.startswith(_ONLY_IN_TRAINING)


def _varies(values: Sequence[object]) -> bool:
    return len({json.dumps(value, default=str) for value in values}) > 1
