"""ms-swift's way to name data, `hub::name:subset/subset#rows`, and the flags that say how its rows are read."""

import os
import re
from typing import Any

from tunerhub.compat.swift import model, templates
from tunerhub.compat.swift.flags import Flags, Nodes
from tunerhub.hub.names import HUGGING_FACE, MODELSCOPE

Entry = dict[str, Any]
"""One of `dataset.train` or `dataset.val`."""

_HUBS = {"hf": HUGGING_FACE, "ms": MODELSCOPE}
_SELF_COGNITION = {MODELSCOPE: "swift/self-cognition", HUGGING_FACE: "modelscope/self-cognition"}


def training_data(flags: Flags, validates: bool) -> Nodes:
    train = sources(flags, "dataset")
    if not train:
        flags.refuse("dataset", "it is needed, and names the data to train on")
    if flags["load_data_args"]:
        flags.refuse("load_data_args", "training reads the data that this command line names")
    nodes: Nodes = {"dataset.train": train}
    if validates and flags["val_dataset"]:
        nodes["dataset.val"] = sources(flags, "val_dataset")
    elif validates and not flags["streaming"] and flags["split_dataset_ratio"]:
        if not 0 < flags["split_dataset_ratio"] < 1:
            flags.refuse("split_dataset_ratio", "it is a share of the rows, below 1")
        for entry in train:
            entry["val_size"] = flags["split_dataset_ratio"]
        nodes["dataset.val_rounding"] = "down"
    if flags["streaming"]:
        nodes |= _stream(flags, train)
    elif flags["interleave_prob"]:
        flags.refuse("interleave_prob", "it needs --streaming true. To mix stored data, write `name#rows`")
    nodes["dataset.bad_rows"] = "error" if flags["strict"] else "skip"
    # ms-swift sets no bound on the rows that it deletes. The audit counts them.
    return nodes | {"dataset.max_dropped": 1} | reading(flags)


def reading(flags: Flags) -> Nodes:
    """What `infer` needs too."""
    nodes = flags.nodes("data_seed")
    nodes["dataset.image_folder"] = flags.variable("ROOT_IMAGE_DIR") or "."
    nodes["preprocessor.unused_columns"] = "warn" if flags["remove_unused_columns"] else "error"
    nodes |= templates.ROWS
    names = {"NAME": flags["model_name"], "AUTHOR": flags["model_author"]}
    values = {key: _in_two_languages(given) for key, given in names.items() if given}
    for name in ("model_name", "model_author"):
        if len(flags[name] or ()) > 2:
            flags.refuse(name, "it takes a Chinese and an English value. Put one that has spaces in quotes")
    if values:
        nodes["preprocessor.plugins.placeholders"] = {"values": values, "by": "tag"}
    return nodes


def _in_two_languages(given: list[str]) -> str | dict[str, str]:
    return given[0] if len(given) == 1 else {"zh": given[0], "default": given[1]}


def sources(flags: Flags, name: str) -> list[Entry]:
    entries = []
    for text in flags[name]:
        try:
            entries.append(_entry(flags, text, is_for_training=name == "dataset"))
        except ValueError as error:
            flags.refuse(name, f"{text!r} {error}")
            entries.append({"name": text})
    return entries


def _entry(flags: Flags, text: str, is_for_training: bool) -> Entry:
    """A path that exists is taken whole, whatever characters it has."""
    hub, rows, subsets = None, None, []
    if not _exists(text) and (prefix := re.match(r"(hf|ms)::", text, re.IGNORECASE)):
        hub, text = _HUBS[prefix[1].lower()], text[prefix.end() :]
    if not _exists(text) and "#" in text:
        text, _, count = text.rpartition("#")
        if not (count.strip().isdecimal() and int(count)):
            raise ValueError("is no file, and after # it has no number of rows")
        rows = int(count)
    if not _exists(text) and (parts := re.fullmatch(r"(.{2,}?):(?!//)(.+)", text)):  # One letter is a drive.
        text, subsets = parts[1], [subset.strip() for subset in parts[2].split("/")]
    entry: Entry = {"name": text}
    if not _exists(text):
        if text in ("self-cognition", *_SELF_COGNITION.values()):
            if subsets not in ([], ["default"]):
                raise ValueError("is a subset that ms-swift's code makes. Name the set without it")
            text, subsets = _SELF_COGNITION[hub or model.hub_name(flags)], []
        entry["name"] = f"{hub}://{text}" if hub else text
        if not is_for_training and re.fullmatch(r"[\w-][\w.-]*/[\w-]+(\.\d+\w*)*", text):
            entry["split"] = "train"
    elif text.lower().endswith(".txt"):
        entry["format"] = "lines"
    if subsets and subsets != ["default"]:
        entry["subset"] = subsets
    if rows:
        takes_first = is_for_training and (flags["streaming"] or not flags["dataset_shuffle"])
        entry["limit" if takes_first else "sample"] = rows
    return entry | ({"columns": flags["columns"]} if flags["columns"] else {})


def _exists(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 (pathlib raises on text that is no path)


def _stream(flags: Flags, entries: list[Entry]) -> Nodes:
    shares = flags.numbers("interleave_prob")
    if shares and len(shares) != len(entries):
        flags.refuse("interleave_prob", f"there are {len(entries)} sources, but {len(shares)} shares")
    for entry, share in zip(entries, shares, strict=False):
        entry["weight"] = share
    return flags.nodes("streaming", "shuffle_buffer_size")
