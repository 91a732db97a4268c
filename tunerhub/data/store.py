"""Encoded examples on the disk: written once under a key, then memory-mapped."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from pydantic import TypeAdapter

from tunerhub import console, disk
from tunerhub.data.examples import RECORD, Example, Examples
from tunerhub.data.rows import Place
from tunerhub.data.tally import Tally

_ARRAYS: dict[str, Any] = {"ids": np.int32, "labels": np.int32, "records": RECORD}


@dataclass
class _Manifest:
    tally: Tally
    origins: list[str]
    sizes: dict[str, int]


_AS_JSON = TypeAdapter(_Manifest)


class Writer:
    """Appends examples to a folder's files, so that memory doesn't grow with the data."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        self.origins: dict[str, int] = {}
        self.tokens = 0

    def add(self, example: Example, place: Place, source: int, unit: int) -> None:
        origin = self.origins.setdefault(place.origin, len(self.origins))
        sizes = (len(example), example.targets, example.source, example.split)
        record = (self.tokens, *sizes, example.digest(), unit, source, origin, place.number)
        self.files["ids"].write(example.input_ids.tobytes())
        self.files["labels"].write(example.labels.tobytes())
        self.files["records"].write(np.array(record, RECORD).tobytes())
        self.tokens += len(example)


Fill = Callable[[Writer], Tally]


def load(key: str | None, cache_dir: str | None, fill: Fill) -> tuple[Examples, Tally]:
    """The examples under a key, made by `fill` if they aren't there. With no key they are not kept."""
    root = _cache_root(cache_dir) if key else None
    if key is None or root is None:
        # The mapped files outlive their names, so nothing is left behind even if the process is killed later.
        with tempfile.TemporaryDirectory(prefix="tunerhub-") as scratch:
            return _write(Path(scratch) / "examples", fill)
    # One process on a node encodes, and the others wait and then read its result.
    with FileLock(root / f"{key}.lock"):
        return _read(root / key) or _write(root / key, fill)


def _cache_root(cache_dir: str | None) -> Path | None:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tunerhub"
    root = Path(cache_dir or home).expanduser()
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        console.note(f"the examples are not cached: {root}: {error.strerror}. dataset.cache_dir names another folder.")
        return None
    return root


def _write(folder: Path, fill: Fill) -> tuple[Examples, Tally]:
    with disk.new_folder(folder) as partial, ExitStack() as stack:
        writer = Writer(partial, stack)
        tally = fill(writer)
        manifest = _Manifest(tally, list(writer.origins), {name: file.tell() for name, file in writer.files.items()})
        (partial / "manifest.json").write_bytes(_AS_JSON.dump_json(manifest))
    written = _read(folder)
    assert written is not None
    return written


def _read(folder: Path) -> tuple[Examples, Tally] | None:
    try:
        manifest = _AS_JSON.validate_json((folder / "manifest.json").read_bytes())
        if any((folder / name).stat().st_size != manifest.sizes[name] for name in _ARRAYS):
            return None
    except (OSError, ValueError):
        return None
    ids, labels, records = (
        np.memmap(folder / name, dtype, mode="r") if manifest.sizes[name] else np.empty(0, dtype)
        for name, dtype in _ARRAYS.items()
    )
    return Examples(ids, labels, np.array(records), manifest.origins), manifest.tally
