"""Whether the run in a folder can go on as it is asked to now, and what to tell the user if it can't."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tunerhub
from tunerhub import console, owned
from tunerhub.config.layers import DEFAULT
from tunerhub.config.tree import Section
from tunerhub.errors import UserError
from tunerhub.preprocessors.pipeline import Data
from tunerhub.runs import signature
from tunerhub.runs.checkpoint import MANIFEST, Checkpoint
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.saved import ROWS_IN_PYTHON, Result, Summary

_SIDES = ("train", "val")


def finished(folder: RunFolder, now: signature.Signature, config: Section) -> Result | None:
    """The result, if the folder holds this very run and it is done."""
    stored = folder.saved_summary()
    if stored.status != "finished" or not _is_same_run(stored, now, config) or not folder.model.is_dir():
        return None
    if not stored.hooks_done and folder.checkpoints.steps():
        return None  # It was cut off in a hook such as export, which then gets another turn.
    console.say(f"{folder.path} is finished, after {stored.steps} steps; there is nothing to resume.")
    return folder.result()


def check(
    folder: RunFolder, checkpoint: Checkpoint | None, now: signature.Signature, config: Section, data: Data
) -> None:
    stored = folder.saved_summary()
    if checkpoint:
        saved = checkpoint.manifest.signature
        signature.check_settings(saved, config, checkpoint.path)
        signature.check_weights(saved, now, checkpoint.path)
        node = signature.other_examples(saved, now)
        if node:
            raise UserError(
                f"{node} now gives other examples than in {checkpoint.path}, so the run can't be resumed. "
                f"{_why_other_examples(folder, checkpoint, config, data)} "
                f"{_how_to_go_on(folder, checkpoint.path, config)}"
            )
        signature.check_length(saved, now, config, checkpoint.path)
    elif stored.status == "finished" and not _is_same_run(stored, now, config):
        corrected = ", or by an earlier version whose examples a correction has changed"
        earlier = corrected if _is_from_earlier_version(folder, None) else ""
        raise UserError(
            f"{folder.path} was finished with other settings or data{earlier}, and has no checkpoint to go on from. "
            f"{_how_to_go_on(folder, folder.model, config)}"
        )


@contextmanager
def explaining(folder: RunFolder, checkpoint: Checkpoint | None, config: Section) -> Iterator[None]:
    """Around the encoding, which may refuse data that an earlier version trained on."""
    try:
        yield
    except UserError as error:
        if not (checkpoint and _is_from_earlier_version(folder, checkpoint)):
            raise
        if _has_unchanged_files(folder, checkpoint, config):
            why = "Its data files have not changed since, so a correction in this version may be what refuses them."
        else:
            why = "If its data is as it was then, a correction in this version may be what refuses it."
        raise UserError(
            f"{error}\n{folder.path} was made by an earlier version of tunerhub. {why} If mending that changes the "
            f"examples, the run can't be resumed. {_how_to_go_on(folder, checkpoint.path, config)}"
        ) from error


def _is_same_run(stored: Summary, now: signature.Signature, config: Section) -> bool:
    """On a resume only the options that the saved config lacks are defaults. Those are newer than the run."""
    newer = {entry.node for entry in config.entries() if entry.layer is DEFAULT}
    as_then = replace(now, settings={node: value for node, value in now.settings.items() if node not in newer})
    return stored.run_digest in (now.digest(), as_then.digest())


def _is_from_earlier_version(folder: RunFolder, checkpoint: Checkpoint | None) -> bool:
    if checkpoint:
        return checkpoint.manifest.signature.version != tunerhub.__version__
    version = folder.saved_summary().versions.get("tunerhub")
    return version != tunerhub.__version__ or not owned.has_record(folder.model)


def _why_other_examples(folder: RunFolder, checkpoint: Checkpoint, config: Section, data: Data) -> str:
    """A checkpoint knows examples, not files, so for an earlier version's run this goes by what else is known."""
    if not _is_from_earlier_version(folder, checkpoint):
        changed = "Its data, one of its images," if any(rows.has_images for rows in data.sets) else "Its data"
        return f"{changed} or its tokenizer has changed; with those as they were, it resumes."
    if _has_unchanged_files(folder, checkpoint, config):
        return (
            "An earlier version of tunerhub made it, and its data files have not changed since: "
            "a correction has changed the examples that they give."
        )
    rows = folder.saved_summary().audit.rows
    if rows not in (None, data.stats.rows):
        return f"It read {rows:,} rows and now reads {data.stats.rows:,}; with the data as it was, it may resume."
    return (
        "An earlier version of tunerhub made it. If its data is as it was then, "
        "a correction has changed the examples that it gives."
    )


def _has_unchanged_files(folder: RunFolder, checkpoint: Checkpoint, config: Section) -> bool:
    """Whether the data is the local files that the run named, and they are older than its training."""
    if _other_data(folder, config):
        return False
    entries = [entry for side in _SIDES for entry in config.get(f"dataset.{side}")]
    paths = [Path(getattr(entry, "name", entry)).expanduser() for entry in entries]
    try:
        began = (checkpoint.path / MANIFEST).stat().st_mtime - checkpoint.manifest.state.train_seconds
        return all(file.stat().st_mtime <= began for path in paths for file in (path, *path.rglob("*")))
    except OSError:
        return False


def _other_data(folder: RunFolder, config: Section) -> dict[str, Any]:
    """The data's nodes that differ from those in the run's own config."""
    saved = folder.saved_config().dataset
    differing = {}
    for side in _SIDES:
        entry = config.find(f"dataset.{side}")
        if entry and saved.get(side) not in (entry.saved(), entry.shown()):
            differing[entry.node] = entry.saved()
    return differing


def _how_to_go_on(folder: RunFolder, weights: Path, config: Section) -> str:
    advice = "To go on from its weights, start a new run"
    if any(ROWS_IN_PYTHON in config.get(f"dataset.{side}") for side in _SIDES) or not folder.config.is_file():
        return f"{advice} with {weights} as its model, in another folder."
    nodes = _other_data(folder, config)
    if config.get("tuner.init_from"):
        nodes["tuner.init_from"] = None  # The weights have it in them.
    here = folder.path.resolve() if folder.path.name in ("", "..") else folder.path
    new = owned.free_name(here.with_name(f"{here.name}-{number}") for number in itertools.count(2))
    command = ["tunerhub", "train", str(folder.config), "--model", str(weights), "--work-dir", str(new)]
    if nodes:
        command += ["--cfg", *(f"{node}={json.dumps(value, ensure_ascii=False)}" for node, value in nodes.items())]
    return f"{advice}: {console.command_line(*command)}"
