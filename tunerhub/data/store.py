"""Encoded examples on the disk: written once under a key, then memory-mapped."""

import hashlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunerhub import disk
from tunerhub.config.schema import DatasetOptions
from tunerhub.data import stored_images
from tunerhub.data.cache import MANIFEST, Cache, mark_in_use
from tunerhub.data.examples import IGNORE, POOLED, Example, Extras, Ids, TokenSequence
from tunerhub.data.rows import Place
from tunerhub.data.stats import DataStats
from tunerhub.data.store_files import ARRAYS, AS_JSON, FILES, Manifest, Writer, extras_from


@dataclass(frozen=True)
class _Store:
    ids: Ids
    sequences: NDArray[np.void]
    extras: NDArray[np.uint8]
    images: stored_images.Read
    manifest: Manifest

    def read(self, record: np.void) -> Example:
        sequences = []
        for start, encoder_length, length in self.sequences[record["start"] :][: record["sequences"]].tolist():
            stored = np.array(self.ids[start : start + encoder_length + 2 * length])
            encoder_ids, rest = stored[:encoder_length], stored[encoder_length:]
            input_ids, labels = rest[:length], rest[length:]
            if labels[0] != POOLED:
                labels[0] = IGNORE  # A plugin may have set it, but nothing comes before the first token.
            sequences.append(TokenSequence(input_ids, labels, encoder_ids))
        if record["images"]:
            images = stored_images.read_images(self.images, int(record["images_start"]), int(record["images_size"]))
            sequences = [replace(sequence, images=own) for sequence, own in zip(sequences, images, strict=True)]
        return Example.of(sequences, self.read_extras(record))

    def read_extras(self, record: np.void) -> Extras:
        return extras_from(self.extras[record["extras_start"] :][: record["extras_size"]].tobytes())


@dataclass(frozen=True)
class Examples:
    """A sequence of examples, whose tokens stay on the disk until they are used."""

    stores: Sequence[_Store]
    records: NDArray[np.void]
    bound: int = 0
    """For the sample of a stream, the most positions that an example yet to be read may need."""

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        record = self.records[index]
        return self.stores[record["store"]].read(record)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, other: "Examples") -> "Examples":
        records = np.concatenate([self.records, other.records])
        records["store"][len(self) :] += len(self.stores)
        return Examples([*self.stores, *other.stores], records)

    @property
    def longest(self) -> int:
        """The most positions that a model needs: for either half of an encoder-decoder, or either side of a pair."""
        return int(self.records["positions"].max(initial=self.bound))

    @property
    def largest(self) -> int:
        """The most tokens that must go through the model at once."""
        return int(self.records["length"].max(initial=2 * self.bound)) if self.are_pairs else self.longest

    @property
    def are_pairs(self) -> bool:
        return bool((self.records["sequences"] == 2).any())

    @property
    def has_images(self) -> bool:
        return bool(self.records["images"].any())

    @property
    def pixel_values(self) -> float:
        """The most that an example's images have for each of its tokens."""
        return float((self.records["pixel_values"] / self.records["length"]).max(initial=0))

    @property
    def are_unanswered(self) -> NDArray[np.bool_]:
        """For each example, whether it is a prompt alone, for a trainer that samples its answers."""
        return self.records["targets"] == 0

    @property
    def identities(self) -> NDArray[np.uint64]:
        """By which an example is known to have been trained on. A prompt is the same whatever its other columns."""
        return np.where(self.are_unanswered, self.records["prompt"], self.records["digest"])

    def with_room(self, tokens: ArrayLike, limit: int | None) -> "Examples":
        """With the lengths that they have after so many more tokens, within a model's positions. For planning."""
        records = self.records.copy()
        room = np.minimum(tokens, np.maximum(0, limit - records["positions"])) if limit else np.asarray(tokens)
        for field in ("length", "positions"):
            records[field] += room
        grown = self.bound and self.bound + int(np.max(tokens))
        return Examples(self.stores, records, max(self.bound, min(grown, limit or grown)))

    def extras(self, index: int) -> Extras:
        """Without the cost of reading the example's tokens."""
        record = self.records[index]
        return self.stores[record["store"]].read_extras(record)

    def all_have(self, extra: str) -> bool:
        return all(extra in store.manifest.extra_names for store in self.stores)

    def were_split_from(self, other: "Examples") -> NDArray[np.bool_]:
        """For each example, whether it was encoded together with the other set's, and then held out."""
        is_shared = [any(store is theirs for theirs in other.stores) for store in self.stores]
        return np.array(is_shared)[self.records["store"]]

    def select(self, which: NDArray[np.integer] | NDArray[np.bool_]) -> "Examples":
        return Examples(self.stores, self.records[which])

    def among(self, other: "Examples") -> NDArray[np.bool_]:
        """For each example, whether the other set has an equal one, or its prompt alone."""
        return self.known_by(other.identities)

    def known_by(self, identities: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return np.isin(self.records["digest"], identities) | np.isin(self.records["prompt"], identities)

    def place(self, index: int) -> Place:
        record = self.records[index]
        return Place(self.stores[record["store"]].manifest.origins[record["origin"]], int(record["number"]))

    def fingerprint(self) -> str:
        """Equal for sets of equal examples in the same order, wherever they came from."""
        return hashlib.sha256(self.records["digest"].tobytes()).hexdigest()[:16]


Fill = Callable[[Writer], DataStats]


def load(key: str | None, options: DatasetOptions, fill: Fill) -> tuple[Examples, DataStats]:
    """The examples under a key, made by `fill` if they aren't there. With no key they are not kept."""
    cache = Cache.open(options.cache_dir) if key else None
    if key is None or cache is None:
        return write_unkept(fill)
    folder = cache.root / key
    # One process on a node encodes, and the others wait and then read its result.
    with cache.lock(key):
        found = _read(folder, if_current=True)
        if found is None:
            found = _write(folder, fill) if cache.remove(key) else write_unkept(fill)
    cache.trim(options.cache_gb * 1e9)
    return found


def unkept(examples: Sequence[Example]) -> Examples:
    """For examples that come from no file."""

    def fill(writer: Writer) -> DataStats:
        for number, example in enumerate(examples):
            writer.add(example, Place("", number), source=0, unit=number)
        return DataStats()

    return write_unkept(fill)[0]


def write_unkept(fill: Fill) -> tuple[Examples, DataStats]:
    # The mapped files outlive their names, so nothing is left behind even if the process is killed later.
    with tempfile.TemporaryDirectory(prefix="tunerhub-") as scratch:
        return _write(Path(scratch) / "examples", fill)


def _write(folder: Path, fill: Fill) -> tuple[Examples, DataStats]:
    with disk.new_folder(folder) as partial, ExitStack() as stack:
        writer = Writer(partial, stack)
        stats = fill(writer)
        (partial / MANIFEST).write_bytes(AS_JSON.dump_json(writer.manifest(stats)))
    written = _read(folder)
    assert written is not None
    return written


def _read(folder: Path, if_current: bool = False) -> tuple[Examples, DataStats] | None:
    try:
        manifest = AS_JSON.validate_json((folder / MANIFEST).read_bytes())
        if any((folder / name).stat().st_size != manifest.sizes[name] for name in FILES):
            return None
        if if_current and not stored_images.are_unchanged(folder / "stamps"):
            return None
    except (OSError, ValueError):
        return None
    arrays = {name: _mapped(folder / name, dtype, manifest.sizes[name]) for name, dtype in ARRAYS.items()}
    images = stored_images.reader_of(folder / "images", keeps_open=sys.platform != "win32")
    store = _Store(arrays["ids"], arrays["sequences"], arrays["extras"], images, manifest)
    return Examples([store], np.array(arrays["records"])), manifest.stats


def _mapped(path: Path, dtype: Any, size: int) -> NDArray[Any]:
    with path.open("rb") as file:
        mark_in_use(file)
        if not size or sys.platform == "win32":  # An empty file can't be mapped, and a mapped one not deleted there.
            return np.fromfile(file, dtype)
        return np.asarray(np.memmap(file, dtype, mode="r"))
