"""The entries of `dataset.train` and `dataset.val`: finding each one's files, and reading them in order."""

import glob
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tunerhub.config.schema import Source
from tunerhub.data import folders, hub_sets, modelscope_sets, readers
from tunerhub.data.hub_sets import Remote
from tunerhub.data.readers.columnar import plain_row
from tunerhub.data.readers.request import Request
from tunerhub.data.rows import Place, Row, as_row, column_key
from tunerhub.data.stats import Level
from tunerhub.errors import UserError, did_you_mean, some, suggest
from tunerhub.hub.names import HUGGING_FACE, MODELSCOPE, split_prefix
from tunerhub.textfile import reading

_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


@dataclass(frozen=True)
class Opened:
    source: Source
    read: Callable[[], Iterator[Row]]
    content: Callable[[], object] | None
    """Gives what decides the rows, for the cache's key. None if that can't be known without reading them."""
    findings: list[tuple[Level, str]] = field(default_factory=list)
    """What the readers have had to say so far."""
    folders: Sequence[Path] = ()
    """Those of its files."""

    def rows(self) -> Iterator[Row]:
        unseen = set(map(column_key, self.source.columns))
        row = None
        for row in islice(self.read(), self.source.limit):
            if unseen:
                unseen -= set(map(column_key, row.data))
            yield adapted(row, self.source)
        if row is None:
            raise UserError(f"{self.source.name} has no rows.")
        if unseen:
            old = min(unseen)
            raise UserError(f"{self.source.name} has no column {old!r} to rename. {suggest(old, map(str, row.data))}")

    def giving(self, rows: Iterator[Row]) -> "Opened":
        """To be read once, with other rows. They are made from its own, and so have had its limit and its renaming."""
        return replace(self, source=Source(name=self.source.name), read=lambda: rows)


def adapted(row: Row, source: Source) -> Row:
    """With the columns and the folder of images that the source gives it."""
    if source.image_folder:
        row = row._replace(folder=row.folder / Path(source.image_folder).expanduser())
    if not source.columns:
        return row
    kept, moved = renamed(row.data, source)
    return row._replace(data=kept | moved if source.other_columns == "keep" else moved)


def renamed(row: dict[str, Any], source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """The columns that the source doesn't rename, and the others under their new names."""
    renames = {column_key(old): new for old, new in source.columns.items()}
    kept = {name: value for name, value in row.items() if column_key(name) not in renames}
    return kept, {renames[column_key(name)]: value for name, value in row.items() if name not in kept}


def from_memory(rows: Iterable[Any], name: str, limit: int | None = None) -> Opened:
    """A list of dicts, a `datasets.Dataset`, a pandas frame, or any other iterable of rows."""
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise UserError(f"{name} must be rows, such as a list of dicts, but is a {type(rows).__name__}.")

    def read() -> Iterator[Row]:
        records = rows.to_dict("records") if hasattr(rows, "iloc") else hub_sets.undecoded(rows)  # type: ignore[attr-defined]
        is_columnar = hasattr(rows, "features") or hasattr(rows, "iloc")
        for number, record in enumerate(records, 1):
            yield as_row(plain_row(record) if is_columnar else record, Place(f"{name}, row", number))

    return Opened(Source(name=name, limit=limit), read, None)


def open_source(
    entry: str | Source, side: str, columns: frozenset[str], hub: str = HUGGING_FACE, limit: int | None = None
) -> Opened:
    """`limit` is the most rows that will be read, besides the source's own. No `sample` is drawn from them yet."""
    source = as_source(entry, limit)
    parts = [_open_subset(one, side, columns, hub) for one in by_subset(source, side)]
    return parts[0] if len(parts) == 1 else _as_one(source, parts)


def _open_subset(source: Source, side: str, columns: frozenset[str], hub: str) -> Opened:
    path = Path(source.name).expanduser()
    if is_saved_to_disk(path):
        data_set = from_memory(hub_sets.from_disk(path, source, side), source.name)
        return Opened(source, data_set.read, partial(_digests, sorted(path.rglob("*.*"))))
    found = find_files(source, side, hub)
    if isinstance(found, Remote):
        return _from_files(source, side, columns, _fetch_needed(found, source, side, columns))
    if isinstance(found, dict):
        return _from_files(source, side, columns, found)
    read = from_memory(found(), f"{source.name}, subset {source.subset}" if source.subset else source.name).read
    return Opened(source, partial(hub_sets.while_downloading, read, source, side), None)


def _as_one(source: Source, parts: Sequence[Opened]) -> Opened:
    findings: list[tuple[Level, str]] = []

    def read() -> Iterator[Row]:
        for part in parts:
            for row in part.read():
                while part.findings:  # A limit may end the reading at any row.
                    findings.append(part.findings.pop(0))
                yield row
            findings.extend(part.findings)

    def content() -> object:
        return [part.content() for part in parts if part.content]

    is_known = all(part.content for part in parts)
    parents = sorted({folder for part in parts for folder in part.folders})
    return Opened(source, read, content if is_known else None, findings, parents)


def as_source(entry: str | Source, limit: int | None) -> Source:
    """A `limit` for all sources makes a trial, so no sample may repeat rows beyond it."""
    source = Source(name=entry) if isinstance(entry, str) else entry
    sample = source.sample and min(source.sample, limit or source.sample)
    return source.model_copy(update={"limit": min(filter(None, (source.limit, limit)), default=None), "sample": sample})


def by_subset(source: Source, side: str) -> list[Source]:
    """The source once for each of its subsets."""
    names = source.subset
    if not isinstance(names, list):
        return [source]
    if not names or len(set(names)) < len(names):
        raise UserError(f"dataset.{side}: the subsets of {source.name} are {names}. Name one or more, each once.")
    if is_local(source) and names != ["default"]:
        _check_local_subsets(source, names, side)
    return [source.model_copy(update={"subset": name}) for name in names]


def _check_local_subsets(source: Source, names: list[str], side: str) -> None:
    """A name that picks nothing would give all the rows once more. A workbook's reader checks its own sheets."""
    path = Path(source.name).expanduser()
    if not is_saved_to_disk(path):
        known = folders.subsets(path, source) if path.is_dir() else {}
        if known:
            unknown = next((name for name in names if name not in known), None)
            if unknown is not None:
                raise UserError(f"{source.name} has no subset {unknown!r}. {suggest(unknown, known)}")
            return
        files = _local_files(source.model_copy(update={"subset": None}), side) or {}
        if all(map(readers.is_workbook, files.values())):
            return
    raise UserError(
        f"dataset.{side}: {source.name} has no subsets, so {some(names)} can't be picked. Only a hub's set, a workbook "
        "and a folder with a card or with folders in it have any."
    )


def is_saved_to_disk(path: Path) -> bool:
    return any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json"))


def find_files(source: Source, side: str, hub: str) -> dict[str, Path] | Remote | hub_sets.Load:
    """Local files by their names in messages, or those on a hub, or what loads a set that only `datasets` can read."""
    chosen, repo = split_prefix(source.name, f"dataset.{side}: {source.name!r}")
    files = None if chosen else _local_files(source, side)
    if files is not None:
        return files
    find = modelscope_sets.split_files if (chosen or hub) == MODELSCOPE else hub_sets.from_hub
    return find(repo, source, side)


def _from_files(source: Source, side: str, columns: frozenset[str], files: Mapping[str, Path]) -> Opened:
    known = columns | set(map(column_key, source.columns))
    findings: list[tuple[Level, str]] = []
    requests = [
        Request(file, label, source, side, known, lambda level, message: findings.append((level, message)))
        for label, file in files.items()
    ]
    content = partial(_digests, files.values())
    parents = sorted({file.parent.absolute() for file in files.values()})
    return Opened(source, lambda: chain.from_iterable(map(readers.read, requests)), content, findings, parents)


def _fetch_needed(remote: Remote, source: Source, side: str, columns: frozenset[str]) -> dict[str, Path]:
    """All the files, or as many as hold the rows within the source's `limit`."""
    labels = [f"{source.name}/{name}" for name in remote.names]
    if source.limit is None or len(labels) == 1:
        return dict(zip(labels, remote.fetch(remote.names), strict=True))
    files = {}
    lacking = source.limit
    for name, label in zip(remote.names, labels, strict=True):
        [files[label]] = remote.fetch([name])
        rows = _from_files(source, side, columns, {label: files[label]}).read()
        lacking -= sum(1 for _ in islice(rows, lacking))
        if not lacking:
            break
    return files


def is_local(entry: str | Source) -> bool:
    name = entry if isinstance(entry, str) else entry.name
    return glob.has_magic(name) or Path(name).expanduser().exists()


def _digests(files: Iterable[Path]) -> list[tuple[str, str]]:
    digests = []
    for path in filter(Path.is_file, files):
        with reading(path), path.open("rb") as file:
            digests.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return digests


def _local_files(source: Source, side: str) -> dict[str, Path] | None:
    """The files by their names in messages, or None for a hub id."""
    name = source.name
    path = Path(name).expanduser()
    if path.is_file():
        return {name: path}
    if path.is_dir():
        return {str(file): file for file in folders.files_of(path, source, side)}
    if path.exists():
        raise UserError(f"dataset.{side}: {name} is a pipe or a device. Save the data to a file first.")
    if glob.has_magic(name):
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        files = {match: Path(match) for match in matches if Path(match).is_file()}
        if files:
            return files
        raise UserError(f"dataset.{side}: no file matches {name!r}.")
    if _HUB_ID.fullmatch(name) and readers.suffix(path) not in readers.SUFFIXES and not name.startswith("."):
        return None
    siblings = [str(file) for file in path.parent.glob("*") if readers.suffix(file) in readers.SUFFIXES]
    raise UserError(f"dataset.{side}: there is no file {name!r}. {did_you_mean(name, siblings)}".strip())
