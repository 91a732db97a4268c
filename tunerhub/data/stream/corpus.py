"""The files of a streamed corpus, and whether they are those that a run began with."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from tunerhub import console
from tunerhub.config.schema import Source
from tunerhub.data import hub_sets, sources
from tunerhub.data.hub_sets import Remote
from tunerhub.data.readers.request import subset_of
from tunerhub.data.stream.position import Stamp
from tunerhub.errors import UserError, some
from tunerhub.textfile import File, reading

ACCEPT_CHANGES = "resume with --cfg dataset.changed_files=accept"
_FILES_LOOKED_INTO = 64
_END_BYTES = 4096


@dataclass(frozen=True)
class Shard:
    label: str
    """Its name in messages."""
    open: Callable[[], File]
    """May have to download it."""
    revision: str | None = None
    """For one on a hub."""
    size: int | None = None
    """For a local one, as it was listed."""
    subset: str | None = None
    """That of its source which it is read for. A workbook is a shard once for each sheet."""


@dataclass(frozen=True)
class Part:
    """Shards that must be read one after another. Parts may be read in any order, and side by side."""

    source: int
    shards: Sequence[Shard]


@dataclass(frozen=True)
class Corpus:
    sources: Sequence[Source]
    shards: Sequence[Sequence[Shard]]
    """Those of each source."""
    columns: frozenset[str]
    """The names that the preprocessor can use."""
    retries: int

    def parts_of(self, source: int) -> list[Part]:
        """A `limit` is on the first rows, so the files of such a source keep their order."""
        shards = self.shards[source]
        return [Part(source, shards)] if self.sources[source].limit else [Part(source, [shard]) for shard in shards]

    def mixture(self) -> list[tuple[list[int], float]]:
        """The sources that are read as one, with their share of the examples. Without weights, that is all of them."""
        weights = [source.weight for source in self.sources]
        if set(weights) == {1}:
            return [(list(range(len(weights))), 1.0)]
        return [([index], weight / sum(weights)) for index, weight in enumerate(weights)]

    @property
    def labels(self) -> list[str]:
        return [shard.label for shard in chain(*self.shards)]

    def described(self) -> object:
        """What decides the order and the meaning of the rows, apart from the files' contents."""
        free = {"name", "revision", "encoding", "format", "image_folder"}
        options = [source.model_dump(exclude=free, exclude_defaults=True) for source in self.sources]
        return options, list(map(len, self.shards))

    @cached_property
    def stamps(self) -> tuple[Stamp, ...]:
        shards = list(chain(*self.shards))
        stride = math.ceil(len(shards) / _FILES_LOOKED_INTO)
        return tuple(_stamp(shard, look_inside=number % stride == 0) for number, shard in enumerate(shards))

    def differing(self, earlier: Sequence[Stamp], later: Sequence[Stamp]) -> set[str]:
        """The labels of the shards whose stamps differ."""
        if earlier is later:  # As at every step but the first after a resume.
            return set()
        return {label for label, was, now in zip(self.labels, earlier, later, strict=True) if was != now}

    def check_unchanged(self, saved: Sequence[Stamp], checkpoint: object, accepts_changes: bool) -> None:
        if len(saved) != len(self.stamps):
            raise UserError(
                f"dataset.train has changed: it has {len(self.stamps):,} files, but had {len(saved):,} in "
                f"{checkpoint}. Restore them, or start a new run from these weights with --model and a new --work-dir."
            )
        touched = []
        for shard, was, now in zip(chain(*self.shards), saved, self.stamps, strict=True):
            if was.content != now.content and not accepts_changes:
                restore = f"Give its source `revision: {was.content}`" if shard.revision else "Restore it"
                raise UserError(
                    f"dataset.train has changed since {checkpoint}: {shard.label} is not as it was. {restore}. Or if "
                    f"only rows that are yet to be trained on have changed, {ACCEPT_CHANGES}."
                )
            if was != now:
                touched.append(shard.label)
        if touched:
            console.warn(
                f"written or copied since {checkpoint}: {some(touched)}. The run goes on with the rows as they are now."
            )


def open_corpus(
    entries: Sequence[str | Source], side: str, columns: frozenset[str], hub: str, limit: int | None, retries: int
) -> Corpus:
    """It lists the files, and reads none."""
    named = [sources.as_source(entry, limit) for entry in entries]
    for source in named:
        if source.sample:
            raise UserError(
                f"dataset.{side}: {source.name} has a `sample`, which is drawn from all of its rows, but "
                "dataset.streaming never has those. Take the first rows with `limit`, or turn streaming off."
            )
    return Corpus(named, [_shards(source, side, hub) for source in named], columns, retries)


def _shards(source: Source, side: str, hub: str) -> list[Shard]:
    parts = sources.by_subset(source, side)
    return [replace(shard, subset=subset_of(part)) for part in parts for shard in _subset_shards(part, side, hub)]


def _subset_shards(source: Source, side: str, hub: str) -> list[Shard]:
    path = Path(source.name).expanduser()
    if sources.is_saved_to_disk(path):
        files = [entry["filename"] for entry in hub_sets.from_disk(path, source, side).cache_files]
        return [_local(file, Path(file)) for file in files]
    found = sources.find_files(source, side, hub)
    if isinstance(found, Remote):
        return [Shard(f"{source.name}/{name}", partial(found.open, name), found.revision) for name in found.names]
    if isinstance(found, dict):
        return [_local(label, file) for label, file in found.items()]
    raise UserError(
        f"dataset.streaming can't read {source.name}. It needs a whole split of JSON, CSV, Parquet or Arrow files, "
        "or of text with `format: lines`, for which the set's card has no reading options. Download the files and name "
        "those, or turn streaming off."
    )


def _local(label: str, path: Path) -> Shard:
    with reading(path):
        return Shard(label, lambda: path, size=path.stat().st_size)


def _stamp(shard: Shard, look_inside: bool) -> Stamp:
    if shard.size is None:
        return Stamp(str(shard.revision))
    path = shard.open()
    with reading(path):
        ends = b""
        if look_inside:
            with path.open("rb") as file:
                ends = file.read(_END_BYTES)
                file.seek(max(0, shard.size - _END_BYTES))
                ends += file.read(_END_BYTES)
        return Stamp(f"{shard.size}:{zlib.crc32(ends):x}", path.stat().st_mtime_ns)
