"""The data flags, `dataset_json_file`, and the preprocessor's options."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from tunerhub.compat.modelscope.leaves import Leaf, Leaves
from tunerhub.config import interpolate
from tunerhub.config.schema import Source
from tunerhub.errors import UserError
from tunerhub.textfile import read_json

IDLE = [f"preprocessor.{key}" for key in ("padding", "use_fast", "keep_original_columns", "val")]
_PREPROCESSORS = ("text-gen-tokenizer", "text-gen-jieba-tokenizer", "text2text-gen-tokenizer")
_BUILDERS = ("json", "csv", "text", "parquet", "arrow")


class _Load(BaseModel):
    """The arguments of MsDataset.load that say which rows are meant."""

    model_config = ConfigDict(extra="forbid")

    dataset_name: str
    namespace: str = "modelscope"
    hub: Literal["modelscope", "huggingface"] = "modelscope"
    subset_name: str | None = None
    split: str | None = None
    version: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None

    def sources(self) -> list[dict[str, Any]]:
        options = {"subset": self.subset_name, "split": self.split, "revision": self.version}
        if self.data_files is None:
            name = _located(self.dataset_name, self.namespace, self.hub)
            return [{"name": name} | {key: value for key, value in options.items() if value}]
        files = self.data_files
        if self.dataset_name not in _BUILDERS or (isinstance(files, dict) and (self.split or "train") not in files):
            raise ValueError(f"data_files needs its split, and a dataset_name of {', '.join(_BUILDERS)}")
        files = files[self.split or "train"] if isinstance(files, dict) else files
        return [{"name": name} for name in ([files] if isinstance(files, str) else files)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    dataset: _Load
    column_mapping: dict[str, str]
    usage: Literal["train", "val"] | float


def sources(leaves: Leaves) -> None:
    columns = {leaf: key for key in ("instruction", "input", "output") if (leaf := leaves.take(key))}
    shared_name = leaves.take("dataset.name")
    shared_subset = leaves.take("dataset.subset")
    src_txt = leaves.peek("preprocessor.src_txt")
    # To the llama script, this flag names the data file.
    if src_txt and src_txt.layer.source == "--src_txt" and _exists(src_txt.value) and "." in src_txt.value:
        leaves.move("dataset.train", "preprocessor.src_txt")
    for side, modes in (("train", ["train"]), ("val", ["val", "eval"])):
        name = leaves.take(f"{side}_dataset_name")
        subset = leaves.take(f"{side}_subset_name") or shared_subset
        split = leaves.take(f"{side}_split", *(f"dataset.split_{mode}" for mode in modes))
        if not name and (side == "train" or split):
            name = shared_name
        _side(leaves, side, name, {"subset": subset, "split": split}, columns)
    leaf = leaves.take("dataset_json_file")
    file = leaves.read(leaf, str)
    if leaf and file:
        try:
            for side, entries in _from_file(Path(file).expanduser()).items():
                leaves.put(f"dataset.{side}", entries, leaf)
        except UserError as error:
            leaves.refuse(leaf, f"can't be used: {error}")


def preprocessor(leaves: Leaves) -> None:
    for leaf in leaves.under("preprocessor.type"):
        if leaf.value in _PREPROCESSORS:
            leaves.put("preprocessor.type", leaves.read(leaf, str) and "auto", leaf)
    leaves.move("preprocessor.src_txt", "preprocessor.first_sequence")
    leaves.move("preprocessor.sequence_length", "preprocessor.max_length")
    leaves.move("preprocessor.target_length", "preprocessor.target_max_length")
    cut = leaves.take("preprocessor.truncation")
    leaves.put("preprocessor.overflow", "cut" if leaves.read(cut, bool | str, True) else "error", cut)


def _side(
    leaves: Leaves, side: str, name: Leaf | None, options: dict[str, Leaf | None], columns: dict[Leaf, str]
) -> None:
    """Options given without a name apply to the sources that a layer names in tunerhub's way."""
    owner = leaves.take(f"{side}_dataset_namespace")
    given = [*filter(None, options.values()), *columns]
    native = leaves.peek(f"dataset.{side}")
    trains_on = leaves.peek("train_dataset_name", "dataset.name", "dataset.train")
    # Validation that refers to the training source must not take on the split that a flag gives that.
    reference = native if not name and trains_on and native and native.value == "${dataset.train}" else None
    if reference:
        name = trains_on
        owner = leaves.peek("train_dataset_namespace")
        given += filter(None, [leaves.peek("train_split", "dataset.split_train")])
    name = name or native
    if not name:
        for leaf in [leaf for leaf in options.values() if leaf and leaf.node != "dataset.subset"]:
            leaves.refuse(leaf, f"has no data set to apply to. Name one with --{side}_dataset_name.")
        return
    if name.node not in ("dataset.train", "dataset.val"):
        entries = [{"name": _located(leaves.read(name, str, ""), leaves.read(owner, str, "modelscope"))}]
    elif not given:
        return
    elif interpolate.refers(name.value):
        leaves.refuse(given[0], f"can't be applied to {name.node}, which refers to other nodes. Put it in that entry.")
        return
    else:
        listed = leaves.read(name, list[str | Source], [])
        entries = [
            {"name": entry} if isinstance(entry, str) else entry.model_dump(exclude_defaults=True) for entry in listed
        ]
    extra: dict[str, Any] = {key: value for key, leaf in options.items() if (value := leaves.read(leaf, str))}
    if extra.get("subset") == "default":
        del extra["subset"]
    renames = {str(leaf.value): key for leaf, key in columns.items() if leaf.value != key}
    if renames:
        extra["columns"] = renames
    if reference:
        reference.claimed = True
    leaves.put(f"dataset.{side}", [entry | extra for entry in entries], name, owner, reference, *given)


def _located(name: str, namespace: str, hub: str = "modelscope") -> str:
    """A name that is no path is a data set on ModelScope's hub."""
    if _exists(name) or not re.fullmatch(r"([\w.-]+/)?[\w.-]+", name) or Path(name).suffix[1:].isalpha():
        return name
    return f"{hub}://{name}" if "/" in name or hub != "modelscope" else f"{hub}://{namespace}/{name}"


def _exists(name: object) -> bool:
    return os.path.exists(os.path.expanduser(str(name)))  # noqa: PTH110, PTH111 (pathlib raises on text that is no path)


def _from_file(path: Path) -> dict[str, list[dict[str, Any]]]:
    listed = read_json(path)
    if not isinstance(listed, list):
        raise UserError(f"{path} must hold a list of entries, each with dataset, column_mapping and usage.")
    sides: dict[str, list[dict[str, Any]]] = {"train": [], "val": []}
    for number, stored in enumerate(listed, 1):
        if isinstance(stored, dict) and "split" in stored and "usage" not in stored:  # As ModelScope's help has it.
            stored = {"usage" if key == "split" else key: value for key, value in stored.items()}
        try:
            entry = _Entry.model_validate(stored)
            if isinstance(entry.usage, float) and not 0 < entry.usage < 1:
                raise ValueError("usage must be train, val, or the training share, between 0 and 1")
            entries = entry.dataset.sources()
        except ValidationError as error:
            problem = error.errors()[0]
            depth = 2 if problem["loc"][:1] == ("dataset",) else 1
            key = ".".join(map(str, problem["loc"][:depth]))
            raise UserError(f"{path}, entry {number}: {key or 'it'}: {problem['msg']}.") from None
        except ValueError as error:
            raise UserError(f"{path}, entry {number}: {error}.") from None
        options: dict[str, Any] = {"columns": entry.column_mapping, "other_columns": "drop"}
        if isinstance(entry.usage, float):
            options["val_size"] = round(1 - entry.usage, 12)
        sides["val" if entry.usage == "val" else "train"] += [source | options for source in entries]
    if not sides["train"]:
        raise UserError(f"{path} has no entry to train on.")
    return sides
