"""A run's saved config as a layer: it belongs to the folder that holds it, and lies beneath a resume's own layers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tunerhub.component import MaybePath
from tunerhub.config import layers
from tunerhub.config.layers import DEFAULT, DELETED, Layer, Trust
from tunerhub.config.merge import merge
from tunerhub.config.tree import Section, escape
from tunerhub.runs.folder import RunFolder


def is_saved(file: Path) -> bool:
    folder = RunFolder(file.parent)
    return file == folder.config and folder.holds_run()


def read(folder: RunFolder) -> Layer:
    """The file names the folder as it was then, which after a copy is another run's. So may its hooks' outputs."""
    saved = layers.from_file(folder.config)
    root = merge([saved], forgiving=True).root
    moved = {"train.work_dir": folder.path}
    if was := root.get("train.work_dir"):
        old = Path(was).expanduser().resolve()
        for entry in root.entries():
            is_path = isinstance(entry.value, str) and any(isinstance(mark, MaybePath) for mark in entry.info.metadata)
            if is_path and entry.node.startswith("train.hooks."):
                path = Path(entry.value).expanduser().resolve()
                if path.is_relative_to(old) and old != folder.path.resolve():
                    moved[entry.node] = folder.path / path.relative_to(old)
    return _with(saved, {node: escape(str(path)) for node, path in moved.items()})


def beneath(given: list[Layer], typed: Section, folder: RunFolder) -> list[Layer]:
    """The layers of a resume. `typed` is a forgiving merge of `given`."""
    summary = folder.read_summary()
    has_progress = bool(folder.checkpoints.steps()) or summary.get("status") == "finished"
    # A run that saved nothing starts again, and what it began with may be why it failed.
    starts_over = not has_progress and typed.get("model.name") and typed.get("dataset.train")
    if starts_over or not folder.config.is_file():
        return given
    changes: dict[str, Any] = {}
    if not has_progress:
        origins = summary.get("origins") or {}
        changes = {node: DELETED for node, origin in origins.items() if origin.startswith("auto")}
    # ModelScope's cumulative_iters would multiply the saved size, which has been multiplied already.
    if (batch := typed.find("train.batch_size")) and batch.layer is not DEFAULT:
        changes["train.batch_size"] = DELETED
    stacked = [_with(read(folder), changes), *given]
    return [*stacked, *_typed_length(merge(stacked, forgiving=True).root, folder)]


def _typed_length(root: Section, folder: RunFolder) -> list[Layer]:
    """max_steps wins over max_epochs, but a saved one must not beat a number of epochs that is asked for now."""
    epochs, steps = root.find("train.max_epochs"), root.find("train.max_steps")
    assert epochs and steps
    is_typed = epochs.layer.trust is not Trust.DEFAULTS and not _is_from(epochs.layer, folder)
    if is_typed and steps.value and _is_from(steps.layer, folder):
        return [layers.from_python(epochs.layer.source, {"train.max_steps": None}, Trust.LITERAL)]
    return []


def _is_from(layer: Layer, folder: RunFolder) -> bool:
    return Path(layer.source).resolve() == folder.config.resolve()


def _with(layer: Layer, nodes: dict[str, Any]) -> Layer:
    return replace(layer, items=(*layer.items, *nodes.items()))
