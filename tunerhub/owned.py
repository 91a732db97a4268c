"""Deleting and replacing only what tunerhub wrote and nobody has changed.

A folder that we write holds a record of its files' checksums, and a lone text file ends with its own. They are compared
at the moment of deleting. Whatever they don't vouch for is kept, under a name such as model.kept-1.
"""

import filecmp
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from tunerhub import console, disk
from tunerhub.errors import some

RECORD = "tunerhub-files.json"
LARGE_BYTES = 1 << 26


@dataclass(frozen=True)
class _Written:
    size: int
    crc32: int
    modified: int | None = None
    """Of a large file, which is read again only if its time has changed, as in a copy."""

    def matches(self, file: Path) -> bool:
        stat = file.stat()
        return stat.st_size == self.size and (stat.st_mtime_ns == self.modified or checksum(file) == self.crc32)


_AS_JSON = TypeAdapter(dict[str, _Written])


def checksum(file: Path) -> int:
    value = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def has_record(folder: Path) -> bool:
    return bool(_read_record(folder))


def foreign(folder: Path) -> list[str]:
    """The files in a folder that someone else wrote or changed. Without a record, that may be any of them."""
    record = _read_record(folder)
    return [name for name in _names(folder) if not _is_ours(folder, name, record)]


@contextmanager
def replacing(
    path: Path,
    check: Callable[[], None] = lambda: None,
    stays: Callable[[str], bool] = lambda name: False,
    checksums: Mapping[str, int] | None = None,
) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` once it is complete and on the disk.

    `check` may refuse that at the last moment. Someone else's file moves into the new folder if `stays` says so and its
    name is free. `checksums` are of the files that the block has itself put on the disk and summed, by its end.
    """
    with disk.scratch_folder(path) as partial:
        yield partial
        _write_record(partial, checksums or {})
        disk.flush(partial, done=checksums or ())
        check()
        _dispose(path)
        if os.path.lexists(path):
            disk.move(path, disk.discarded(path))
        disk.move(partial, path)
        disk.sync(path.parent)
        _dispose(path, stays)


def remove(folder: Path) -> bool:
    """Delete a folder if all of it is ours, and else leave it whole. Returns whether it is gone."""
    with disk.writing(folder):
        if folder.is_symlink() or foreign(folder):
            return False
        _dispose(folder)
        disk.move(folder, disk.discarded(folder))
        _dispose(folder)
    return True


def clear_leftovers(folder: Path, patterns: Iterable[str]) -> None:
    """Finish what a killed process left of these files and folders, half written or half deleted."""
    for pattern in patterns:
        disk.clear_partial(folder, pattern)
        for path in disk.half_deleted(folder, pattern):
            _dispose(path)


def write_text(path: Path, text: str, comment: str) -> None:
    """Write a text with its checksum at the end, in a comment of its own language such as `# {}`."""
    stamp = comment.format("written by tunerhub, CRC-32 {:08x}") + "\n"
    with disk.writing(path):
        if os.path.lexists(path) and not _is_stamped(path, stamp):
            kept = disk.move(path, _kept(path))
            console.note(f"{path} may have been edited since it was written, so it is kept as {kept}.")
    lines = text.removesuffix("\n") + "\n"
    disk.write_text(path, lines + stamp.format(zlib.crc32(lines.encode())))


def free_name(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not os.path.lexists(path))


def _is_stamped(path: Path, stamp: str) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    *lines, last = path.read_bytes().splitlines(keepends=True) or [b""]
    return last == stamp.format(zlib.crc32(b"".join(lines))).encode()


def _dispose(path: Path, stays: Callable[[str], bool] = lambda name: False) -> None:
    """Empty the folder that was at `path` and has been set aside, where nobody else writes to it any more."""
    old = disk.discarded(path)
    if not os.path.lexists(old):
        return
    if old.is_dir() and not old.is_symlink():
        _delete_ours(old, path)
        for entry in list(old.iterdir()):
            if stays(entry.name) and not os.path.lexists(path / entry.name):
                disk.move(entry, path / entry.name)
        if not any(old.iterdir()):
            old.rmdir()
            return
    kept = disk.move(old, _kept(path))
    what = some(_names(kept)) or "what it held"
    console.note(f"{path} had files that may be someone's own work. They are kept in {kept}: {what}.")


def _delete_ours(old: Path, new: Path) -> None:
    """The record goes last, so that this can be finished after a kill."""
    record = _read_record(old)
    for name in sorted(_names(old), key=lambda name: name == RECORD):
        if _is_ours(old, name, record) or _are_same(old / name, new / name):
            (old / name).unlink()
    for folder, _, _ in os.walk(old, topdown=False):
        if Path(folder) != old and not any(Path(folder).iterdir()):
            Path(folder).rmdir()


def _are_same(old: Path, new: Path) -> bool:
    return _is_plain_file(old) and _is_plain_file(new) and filecmp.cmp(old, new, shallow=False)


def _kept(path: Path) -> Path:
    stem, suffix = (path.stem, path.suffix) if path.is_file() else (path.name, "")
    return free_name(path.with_name(f"{stem}.kept-{number}{suffix}") for number in itertools.count(1))


def _is_ours(folder: Path, name: str, record: dict[str, _Written]) -> bool:
    if name == RECORD:
        return bool(record)
    return name in record and _is_plain_file(folder / name) and record[name].matches(folder / name)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _names(folder: Path) -> list[str]:
    """The relative paths of all files and links, at any depth, spelt alike on every system."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _read_record(folder: Path) -> dict[str, _Written]:
    try:
        return _AS_JSON.validate_json((folder / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}


def _write_record(folder: Path, known: Mapping[str, int]) -> None:
    record = {}
    for name in _names(folder):
        stat = (folder / name).stat()
        crc32 = known[name] if name in known else checksum(folder / name)
        record[name] = _Written(stat.st_size, crc32, stat.st_mtime_ns if stat.st_size >= LARGE_BYTES else None)
    (folder / RECORD).write_bytes(_AS_JSON.dump_json(record, indent=1, exclude_none=True) + b"\n")
