"""Writing files and folders so that each appears whole or not at all, even if the process is killed."""

import errno
import gc
import os
import shutil
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tunerhub.errors import RunError, UserError, cause

_PARTIAL = ".partial-"
_DISCARDED = ".discarded-"
_PAUSES = (0, 0.1, 0.2, 0.5, 1, 2)


class InUse(RunError):
    """Windows has refused to move a file that is open or mapped, or a folder that holds one."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a refused write into one clear message."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers write from Rust, and raise their own types with this in the text.
        if not (isinstance(error, OSError) or "os error" in str(error)):
            raise
        reason = error.strerror if isinstance(error, OSError) and error.strerror else cause(error)
        raise RunError(f"could not write {path}: {reason}. What was saved before is untouched.") from error


def move(path: Path, target: Path) -> Path:
    """Rename a file or a folder. A file takes the place of another."""
    pauses = list(_PAUSES)
    while True:
        try:
            return path.replace(target)
        except PermissionError as error:
            if sys.platform != "win32":
                raise
            if not pauses:
                held = target if target.exists() else path
                raise InUse(f"{held} is in use or read-only. Close what has it open, and try again.") from error
        gc.collect()  # A model that is no longer used may still have its files mapped.
        time.sleep(pauses.pop(0))  # A virus scanner opens each new file for a moment.


def move_to_new(path: Path, target: Path) -> None:
    """Rename a file, or raise `FileExistsError` if the name is taken."""
    try:
        os.link(path, target)  # Unlike a rename, it checks and names in one step.
    except OSError:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from None
        move(path, target)  # Some file systems have no links.
    path.unlink(missing_ok=True)
    sync(target.parent)


def partial_name(path: Path) -> Path:
    """Where a file or a folder is written, until it is whole."""
    return path.with_name(_PARTIAL + path.name)


def write_text(path: Path, text: str) -> None:
    partial = partial_name(path)
    try:
        with writing(path):
            partial.write_text(text, encoding="utf-8", newline="\n")  # As its checksum was worked out.
            sync(partial)
            move(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_new(path: Path, text: str) -> None:
    """Refuses a name that is taken, even if it was free when the work began."""
    with writing(path):
        path.touch(exist_ok=False)
    write_text(path, text)


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Keep other processes that claim this path away for as long as the block lasts."""
    file = path.with_name(f".lock-{path.name}")
    lock = FileLock(file, timeout=0)
    with writing(path):
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"another process is writing {path}. Wait for it, or choose another name.") from None
    try:
        yield
    finally:
        with suppress(PermissionError):  # Windows refuses, and there filelock deletes it on release.
            file.unlink(missing_ok=True)  # While it is held. filelock notices if it has locked a file that is gone.
        lock.release()


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """A folder beside `path` that lasts as long as the block, or after a kill until `clear_partial`."""
    partial = partial_name(path)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(path):
            partial.mkdir(parents=True)
            yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that gets the free name `path` once it is on the disk. To replace one, see `owned`."""
    with scratch_folder(path) as partial:
        yield partial
        flush(partial)
        move(partial, path)
        sync(path.parent)


def discarded(path: Path) -> Path:
    """Where a folder goes to be deleted, so that its own name never stands for half of it."""
    return path.with_name(_DISCARDED + path.name)


def half_deleted(folder: Path, pattern: str) -> list[Path]:
    """The former paths of the folders that a killed process was deleting."""
    return [folder / path.name.removeprefix(_DISCARDED) for path in folder.glob(_DISCARDED + pattern)]


def clear_partial(folder: Path, pattern: str) -> None:
    """Delete the files and folders that a killed process left half written."""
    for path in list(folder.glob(_PARTIAL + pattern)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def flush(folder: Path, done: Collection[str] = ()) -> None:
    """Put a new folder's files on the disk, but for those that are `done`."""
    for written in [*sorted({*folder.rglob("*")} - {folder / name for name in done}), folder]:
        if written.is_file():  # safetensors makes its files private, whatever the umask says.
            written.chmod(folder.stat().st_mode & 0o666)
        sync(written)


def sync(path: Path) -> None:
    """Windows can't open a folder, and flushes only a file that is open for writing."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
