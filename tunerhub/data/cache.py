"""The folder of encoded examples: who may write an entry, which are in use, and which go when it is full."""

import os
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from filelock import FileLock, Timeout

from tunerhub import console

MANIFEST = "manifest.json"
# The entries of earlier releases have `labels`, and are trimmed too.
_FILES = {"ids", "labels", "sequences", "extras", "records", "images", "stamps", MANIFEST}
# An entry, or what a killed process left of one.
_NAME = re.compile(r"(?P<unfinished>\.partial-)?(?P<key>[0-9a-f]{32})")


def mark_in_use(file: BinaryIO) -> None:
    """A map of the file inherits this lock, so it lasts as long as the examples do, however the process ends."""
    with suppress(OSError):  # Where files can't be locked, `Cache.remove` can't lock them either, and leaves them.
        _lock(file, exclusive=False)
        os.utime(file.name)


def _lock(file: BinaryIO, exclusive: bool) -> None:
    """On Windows the examples are read and not mapped, so no entry stays in use."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def open(cls, folder: str | None) -> Self | None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tunerhub"
        root = Path(folder or home).expanduser()
        try:
            root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
        except OSError as error:
            reason = f"{root}: {error.strerror}"
            console.note(f"the examples are not cached: {reason}. dataset.cache_dir names another folder.")
            return None
        return cls(root)

    def lock(self, key: str, wait: bool = True) -> FileLock:
        """Held to open, write or remove an entry."""
        return FileLock(self.root / f"{key}.lock", blocking=wait)

    def remove(self, name: str) -> bool:
        """Whether the name is free afterwards. An entry stays if it is in use, or holds anything that isn't ours."""
        folder = self.root / name
        with suppress(OSError):
            files = _entry_files(folder)
            for path in files:
                with path.open("r+b") as file:  # NFS locks only a file that is open for writing.
                    _lock(file, exclusive=True)
            for path in files:
                path.unlink()
            folder.rmdir()
        return not os.path.lexists(folder)

    def trim(self, most_bytes: float) -> None:
        """Remove the least recently used entries until the rest fit."""
        entries = []
        for folder in self.root.iterdir():
            match = _NAME.fullmatch(folder.name)
            with suppress(OSError):  # Another process may be removing it.
                if match and (match["unfinished"] or _is_whole(folder)):
                    stats = [path.stat() for path in _entry_files(folder)]
                    if stats:
                        last_used = max(stat.st_mtime_ns for stat in stats)
                        entries.append((last_used, sum(stat.st_size for stat in stats), folder.name, match["key"]))
        total = sum(size for _, size, _, _ in entries)
        for _, size, name, key in sorted(entries):
            if total <= most_bytes:
                break
            with suppress(Timeout, OSError), self.lock(key, wait=False):
                if self.remove(name):
                    total -= size


def _is_whole(folder: Path) -> bool:
    return all((folder / name).exists() for name in ("ids", "records", MANIFEST))


def _entry_files(folder: Path) -> list[Path]:
    """An entry's files; none if the folder is a link, or holds anything else."""
    files = [] if folder.is_symlink() else sorted(folder.iterdir())
    is_ours = all(path.name in _FILES and path.is_file() and not path.is_symlink() for path in files)
    return files if is_ours else []
