"""Encoded examples on the disk: written once under a key, then memory-mapped."""

import hashlib
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter

from tunerhub import disk
from tunerhub.config.schema import DatasetOptions
from tunerhub.data import stored_images
from tunerhub.data.cache import MANIFEST, Cache, mark_in_use
from tunerhub.data.examples import IGNORE, POOLED, Example, Extras, Ids, TokenSequence
from tunerhub.data.image_reader import Stamp
from tunerhub.data.rows import Place
from tunerhub.data.stats import DataStats
from tunerhub.errors import UserError

# One record for each example. The audit and the sampler read only these, never the tokens.
RECORD = np.dtype(
    [
        ("store", "<i2"),  # Which of a set's stores holds the example.
        ("start", "<i8"),  # Its first sequence there.
        ("sequences", "<i2"),
        ("extras_start", "<i8"),
        ("extras_size", "<i4"),
        ("images_start", "<i8"),
        ("images_size", "<i4"),
        ("images", "<i4"),  # One that both sides of a pair have counts once here, and twice in the next two.
        ("image_tokens", "<i4"),
        ("pixel_values", "<i8"),
        ("length", "<i4"),
        ("targets", "<i4"),
        ("positions", "<i4"),  # The most that the model needs for any of its sequences.
        ("has_encoder_ids", "?"),
        ("digest", "<u8"),
        ("prompt", "<u8"),  # `Example.prompt_digest`
        ("unit", "<i8"),  # Examples of one unit, which is usually one row, stay on one side of a split.
        ("source", "<i4"),
        ("origin", "<i4"),
        ("number", "<i8"),
    ]
)
# In `ids`, a sequence is its encoder's ids, its input ids and its labels, from `start` on.
_SEQUENCE = np.dtype([("start", "<i8"), ("encoder_length", "<i4"), ("length", "<i4")])
_ARRAYS: dict[str, Any] = {"ids": np.int32, "sequences": _SEQUENCE, "extras": np.uint8, "records": RECORD}
_FILES = (*_ARRAYS, "images", "stamps")
_JSON_EXTRAS = ""


@dataclass
class _Manifest:
    stats: DataStats
    origins: list[str]
    extra_names: list[str]
    """The extras that every example has."""
    sizes: dict[str, int]


_AS_JSON = TypeAdapter(_Manifest)


@dataclass(frozen=True)
class _Store:
    ids: Ids
    sequences: NDArray[np.void]
    extras: NDArray[np.uint8]
    images: stored_images.Read
    manifest: _Manifest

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
        return _extras_from(self.extras[record["extras_start"] :][: record["extras_size"]].tobytes())


@dataclass(frozen=True)
class Examples:
    """A sequence of examples, whose tokens stay on the disk until they are used."""

    stores: Sequence[_Store]
    records: NDArray[np.void]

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
        return int(self.records["positions"].max(initial=0))

    @property
    def largest(self) -> int:
        """The most tokens that must go through the model at once."""
        return int(self.records["length"].max()) if self.are_pairs else self.longest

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
        return Examples(self.stores, records)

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


class Writer:
    """Appends examples to a folder's files, so that memory doesn't grow with the data."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        self._written: Counter[str] = Counter()
        self._origins: dict[str, int] = {}
        self._extra_counts: Counter[str] = Counter()
        self._images = stored_images.ImageWriter(self._files["images"])

    def add(self, example: Example, place: Place, source: int, unit: int) -> None:
        extras = _extras_to_bytes(example.extras)
        images = example.images
        images_start, images_size = self._images.add([sequence.images for sequence in example.sequences])
        fields = {
            "store": 0,
            "start": self._written["sequences"],
            "sequences": len(example.sequences),
            "extras_start": self._written["extras"],
            "extras_size": len(extras),
            "images_start": images_start,
            "images_size": images_size,
            "images": len(set(images)),
            "image_tokens": sum(image.tokens for image in images),
            "pixel_values": sum(image.pixel_values for image in images),
            "length": len(example),
            "targets": example.targets,
            "positions": max(max(len(part.encoder_ids), len(part.model_ids)) for part in example.sequences),
            "has_encoder_ids": len(example.encoder_ids) > 0,
            "digest": example.digest(),
            "prompt": example.prompt_digest(),
            "unit": unit,
            "source": source,
            "origin": self._origins.setdefault(place.origin, len(self._origins)),
            "number": place.number,
        }
        self._append("records", [tuple(fields[name] for name in RECORD.names or ())])
        if extras:
            self._append("extras", np.frombuffer(extras, np.uint8))
            self._extra_counts.update(example.extras.keys())
        for sequence in example.sequences:
            if sequence.labels.shape != sequence.input_ids.shape:
                raise UserError(
                    f"{place}: an example has {len(sequence.input_ids)} ids but {len(sequence.labels)} labels."
                )
            self._append("sequences", [(self._written["ids"], len(sequence.encoder_ids), len(sequence.input_ids))])
            self._append("ids", np.concatenate([sequence.encoder_ids, sequence.input_ids, sequence.labels]))

    def watch(self, stamps: Iterable[Stamp]) -> None:
        """The examples are made again if any of these files changes."""
        stored_images.write_stamps(self._files["stamps"], stamps)

    def manifest(self, stats: DataStats) -> _Manifest:
        in_all = [name for name, count in self._extra_counts.items() if count == self._written["records"]]
        return _Manifest(stats, list(self._origins), in_all, {name: file.tell() for name, file in self._files.items()})

    def _append(self, name: str, values: Any) -> None:
        self._files[name].write(np.asarray(values, _ARRAYS[name]).tobytes())
        self._written[name] += len(values)


Fill = Callable[[Writer], DataStats]


def load(key: str | None, options: DatasetOptions, fill: Fill) -> tuple[Examples, DataStats]:
    """The examples under a key, made by `fill` if they aren't there. With no key they are not kept."""
    cache = Cache.open(options.cache_dir) if key else None
    if key is None or cache is None:
        return _write_unkept(fill)
    folder = cache.root / key
    # One process on a node encodes, and the others wait and then read its result.
    with cache.lock(key):
        found = _read(folder, if_current=True)
        if found is None:
            found = _write(folder, fill) if cache.remove(key) else _write_unkept(fill)
    cache.trim(options.cache_gb * 1e9)
    return found


def unkept(examples: Sequence[Example]) -> Examples:
    """For examples that come from no file."""

    def fill(writer: Writer) -> DataStats:
        for number, example in enumerate(examples):
            writer.add(example, Place("", number), source=0, unit=number)
        return DataStats()

    return _write_unkept(fill)[0]


def _write_unkept(fill: Fill) -> tuple[Examples, DataStats]:
    # The mapped files outlive their names, so nothing is left behind even if the process is killed later.
    with tempfile.TemporaryDirectory(prefix="tunerhub-") as scratch:
        return _write(Path(scratch) / "examples", fill)


def _write(folder: Path, fill: Fill) -> tuple[Examples, DataStats]:
    with disk.new_folder(folder) as partial, ExitStack() as stack:
        writer = Writer(partial, stack)
        stats = fill(writer)
        (partial / MANIFEST).write_bytes(_AS_JSON.dump_json(writer.manifest(stats)))
    written = _read(folder)
    assert written is not None
    return written


def _read(folder: Path, if_current: bool = False) -> tuple[Examples, DataStats] | None:
    try:
        manifest = _AS_JSON.validate_json((folder / MANIFEST).read_bytes())
        if any((folder / name).stat().st_size != manifest.sizes[name] for name in _FILES):
            return None
        if if_current and not stored_images.are_unchanged(folder / "stamps"):
            return None
    except (OSError, ValueError):
        return None
    arrays = {name: _mapped(folder / name, dtype, manifest.sizes[name]) for name, dtype in _ARRAYS.items()}
    images = stored_images.reader_of(folder / "images", keeps_open=sys.platform != "win32")
    store = _Store(arrays["ids"], arrays["sequences"], arrays["extras"], images, manifest)
    return Examples([store], np.array(arrays["records"])), manifest.stats


def _mapped(path: Path, dtype: Any, size: int) -> NDArray[Any]:
    with path.open("rb") as file:
        mark_in_use(file)
        if not size or sys.platform == "win32":  # An empty file can't be mapped, and a mapped one not deleted there.
            return np.fromfile(file, dtype)
        return np.asarray(np.memmap(file, dtype, mode="r"))


def _extras_to_bytes(extras: Extras) -> bytes:
    if not extras:
        return b""
    arrays = {name: value for name, value in extras.items() if isinstance(value, np.ndarray)}
    others = json.dumps({name: value for name, value in extras.items() if name not in arrays})
    return safetensors.numpy.save(arrays | {_JSON_EXTRAS: np.frombuffer(others.encode(), np.uint8)})


def _extras_from(stored: bytes) -> Extras:
    if not stored:
        return {}
    arrays = safetensors.numpy.load(stored)
    return json.loads(arrays.pop(_JSON_EXTRAS).tobytes()) | arrays
