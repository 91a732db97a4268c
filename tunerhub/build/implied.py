"""The layers that a command implies: ./tunerhub.yaml, the config of a run that resumes, and the quickstart."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunerhub import console, quickstart
from tunerhub.build.peek import Asked, peek
from tunerhub.component import MaybePath
from tunerhub.config import layers
from tunerhub.config.layers import DELETED, Layer, Trust
from tunerhub.config.tree import Entry, escape
from tunerhub.errors import UserError
from tunerhub.runs.folder import RunFolder

DEFAULT_FILE = Path("tunerhub.yaml")


def user_layers(files: Sequence[str | Path], *stronger: Layer) -> list[Layer]:
    if not files and DEFAULT_FILE.is_file():
        console.note(f"reading ./{DEFAULT_FILE}.")
        return [layers.from_file(DEFAULT_FILE), *stronger]
    return [*(_named_file(Path(file).expanduser()) for file in files), *stronger]


def completed(asked: Asked, resume: bool, must_be_whole: bool = True) -> Asked:
    """With the config of the run being resumed, or the quickstart if nothing is named.

    Unless it `must_be_whole`, a file that names neither a model nor data stays as it is.
    """
    if resume:
        asked = with_saved_config(asked)
        _check_resumable(asked)
    if any(map(asked.sets, ("model.name", "dataset.train", "dataset.val"))):
        return asked
    asked.check()  # A misspelt model.name must not start the quickstart.
    files = [layer.source for layer in asked.layers if layer.is_named_file]
    if files and must_be_whole:
        raise UserError(
            f"neither a model nor data is named in {' or '.join(files)}. "
            "Set model.name and dataset.train there, or add --model and --data."
        )
    if files:
        return asked
    console.note(f"no model and no data are named, so this is the quickstart: {quickstart.SUMMARY}.")
    rate = [quickstart.ADAPTER_RATE] if asked.get("tuner.type") in ("lora", "qlora") else []
    return peek([quickstart.LAYER, *rate, *asked.layers], asked.ranks)


def with_saved_config(asked: Asked) -> Asked:
    """The layers of a resume lie above the config of the run in its folder, if there is one."""
    folder = asked.folder
    if not (folder and folder.holds_run() and folder.config.is_file()):
        return asked
    summary = folder.saved_summary()
    has_progress = bool(folder.checkpoints.steps()) or summary.status == "finished"
    forgotten = []
    if not has_progress:  # It starts again, and what it began with may be why it failed.
        if asked.get("model.name") and asked.get("dataset.train"):
            return asked
        forgotten += [node for node, origin in (summary.origins or {}).items() if origin.startswith("auto")]
    if asked.sets("train.batch_size"):  # ModelScope's cumulative_iters would multiply the saved size a second time.
        forgotten.append("train.batch_size")
    saved = _with(_saved_config(folder), dict.fromkeys(forgotten, DELETED))
    return peek([saved, *asked.layers, *_typed_length(asked, folder)], asked.ranks)


def _check_resumable(asked: Asked) -> None:
    lacking = [what for what, node in (("model", "model.name"), ("data", "dataset.train")) if not asked.get(node)]
    if not lacking:
        return
    asked.check()  # A misspelt node is the likelier cause.
    if asked.folder is None:
        raise UserError("--resume needs the run's folder. Name it with --work-dir, or as train.work_dir.")
    raise UserError(
        f"{asked.folder.path} is not a run with a config.yaml to resume from, and no {' or '.join(lacking)} "
        "is named to start one there. Check --work-dir."
    )


def _named_file(file: Path) -> Layer:
    folder = RunFolder(file.parent)
    layer = _saved_config(folder) if file == folder.config and folder.holds_run() else layers.from_file(file)
    return replace(layer, is_named_file=True)


def _saved_config(folder: RunFolder) -> Layer:
    """The file names the folder as it was then, which after a copy is another run's. So may its hooks' outputs."""
    saved = layers.from_file(folder.config)
    then = peek([saved])
    moved = {"train.work_dir": folder.path}
    old = then.folder.path.resolve() if then.folder else None
    if old and old != folder.path.resolve():
        for entry in filter(_is_path_of_hook, then.root.entries()):
            path = Path(entry.value).expanduser().resolve()
            if path.is_relative_to(old):
                moved[entry.node] = folder.path / path.relative_to(old)
    return _with(saved, {node: escape(str(path)) for node, path in moved.items()})


def _is_path_of_hook(entry: Entry) -> bool:
    is_path = isinstance(entry.value, str) and any(isinstance(mark, MaybePath) for mark in entry.info.metadata)
    return is_path and entry.node.startswith("train.hooks.")


def _typed_length(asked: Asked, folder: RunFolder) -> list[Layer]:
    """max_steps wins over max_epochs, but a saved one must not beat a number of epochs that is asked for now."""

    def typed_now(node: str) -> Layer | None:
        entry = asked.root.find(node)
        assert entry is not None
        is_saved = Path(entry.layer.source).resolve() == folder.config.resolve()
        return None if is_saved or entry.layer.trust is Trust.DEFAULTS else entry.layer

    epochs = typed_now("train.max_epochs")
    if epochs and not typed_now("train.max_steps") and folder.saved_config().train.get("max_steps"):
        return [layers.from_python(epochs.source, {"train.max_steps": None}, Trust.LITERAL)]
    return []


def _with(layer: Layer, nodes: dict[str, Any]) -> Layer:
    return replace(layer, items=(*layer.items, *nodes.items()))
