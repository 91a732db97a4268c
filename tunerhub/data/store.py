"""Encoded examples on the disk: written once under a key, then memory-mapped."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from tunerhub import disk
from tunerhub.config.schema import DatasetOptions
from tunerhub.data.cache import Cache, mark_in_use
from tunerhub.data.examples import RECORD, Example, Examples, prompt_digest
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
        record = (self.tokens, *sizes, example.digest(), prompt_digest(example), unit, source, origin, place.number)
        self.files["ids"].write(example.input_ids.tobytes())
        self.files["labels"].write(example.labels.tobytes())
        self.files["records"].write(np.array(record, RECORD).tobytes())
        self.tokens += len(example)


Fill = Callable[[Writer], Tally]


def load(key: str | None, options: DatasetOptions, fill: Fill) -> tuple[Examples, Tally]:
    """The examples under a key, made by `fill` if they aren't there. With no key they are not kept."""
    cache = Cache.open(options.cache_dir) if key else None
    if key is None or cache is None:
        return _write_unkept(fill)
    folder = cache.root / key
    # One process on a node encodes, and the others wait and then read its result.
    with cache.lock(key):
        found = _read(folder)
        if found is None:
            found = _write(folder, fill) if cache.remove(key) else _write_unkept(fill)
    cache.trim(options.cache_gb * 1e9)
    return found


def _write_unkept(fill: Fill) -> tuple[Examples, Tally]:
    # The mapped files outlive their names, so nothing is left behind even if the process is killed later.
    with tempfile.TemporaryDirectory(prefix="tunerhub-") as scratch:
        return _write(Path(scratch) / "examples", fill)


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
        _mapped(folder / name, dtype) if manifest.sizes[name] else np.empty(0, dtype) for name, dtype in _ARRAYS.items()
    )
    return Examples(ids, labels, np.array(records), manifest.origins), manifest.tally


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    with path.open("rb") as file:
        mark_in_use(file)
        if sys.platform == "win32":  # A mapped file could not be deleted there.
            return np.fromfile(file, dtype)
        return np.memmap(file, dtype, mode="r")
