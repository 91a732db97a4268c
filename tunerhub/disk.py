"""Writing files and folders so that each appears whole or not at all, even if the process is killed."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunerhub.errors import RunError, cause

_PARTIAL = ".partial-"
_DISCARDED = ".discarded-"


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


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(_PARTIAL + path.name)
    try:
        with writing(path):
            partial.write_text(text, encoding="utf-8")
            sync(partial)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """A folder beside `path` that lasts as long as the block, or after a kill until `clear_leftovers`."""
    partial = path.with_name(_PARTIAL + path.name)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(path):
            partial.mkdir(parents=True)
            yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` once it is complete and on the disk."""
    with scratch_folder(path) as partial:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            if written.is_file():  # safetensors makes its files private, whatever the umask says.
                written.chmod(partial.stat().st_mode & 0o666)
            sync(written)
        old = _set_aside(path) if path.exists() else None
        partial.rename(path)
        sync(path.parent)
        if old:
            shutil.rmtree(old)


def remove_folder(path: Path) -> None:
    with writing(path):
        shutil.rmtree(_set_aside(path))


def clear_leftovers(folder: Path, names: Iterable[str]) -> None:
    """Delete what a killed process left of these files and folders, half written or half deleted."""
    for path in [left for name in names for mark in (_PARTIAL, _DISCARDED) for left in folder.glob(mark + name)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_aside(path: Path) -> Path:
    aside = path.with_name(_DISCARDED + path.name)
    shutil.rmtree(aside, ignore_errors=True)
    return path.rename(aside)
