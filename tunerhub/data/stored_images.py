"""The images of stored examples. A file stays where it is, and one that was inside a row is kept as it came."""

import json
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tunerhub.data.image_reader import Stamp, stamp
from tunerhub.data.images import Content, Image

Read = Callable[[int, int], bytes]
"""So many bytes of a file, from a place on."""


@dataclass(frozen=True)
class _Stored:
    read: Read
    start: int
    size: int

    def read_bytes(self) -> bytes:
        return self.read(self.start, self.size)


class ImageWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._places: dict[str, tuple[int, int]] = {}

    def add(self, by_sequence: Sequence[Sequence[Image]]) -> tuple[int, int]:
        """Returns the start and the size of what `read_images` needs."""
        if not any(by_sequence):
            return 0, 0
        return self._append(json.dumps([list(map(self._described, images)) for images in by_sequence]).encode())

    def _described(self, image: Image) -> list[object]:
        if not (image.path or image.digest in self._places):
            self._places[image.digest] = self._append(image.content.read_bytes())
        where = image.path or self._places[image.digest]
        return [where, image.digest, image.width, image.height, image.pixel_values, image.start, image.end]

    def _append(self, data: bytes) -> tuple[int, int]:
        start = self._file.tell()
        return start, self._file.write(data)


def read_images(read: Read, start: int, size: int) -> list[tuple[Image, ...]]:
    """Those of each of an example's sequences."""

    def content(where: str | list[int]) -> Content:
        return Path(where) if isinstance(where, str) else _Stored(read, *where)

    return [tuple(Image(content(where), *rest) for where, *rest in images) for images in json.loads(read(start, size))]


def reader_of(path: Path, keeps_open: bool) -> Read:
    """The file is not mapped, since each page that was read would then count as the process's memory."""
    if not (keeps_open and path.stat().st_size):
        whole = path.read_bytes()
        return lambda start, size: whole[start : start + size]
    file, lock = path.open("rb", buffering=0), threading.Lock()

    def read(start: int, size: int) -> bytes:
        with lock:
            file.seek(start)
            return file.read(size)

    weakref.finalize(read, file.close)
    return read


def write_stamps(file: BinaryIO, stamps: Iterable[Stamp]) -> None:
    file.writelines(json.dumps(each).encode() + b"\n" for each in stamps)


def are_unchanged(stamps: Path) -> bool:
    """Whether the image files are all as they were when their rows were encoded, and the missing ones still missing."""
    with stamps.open("rb") as file:
        return all(stamp(Path(path))[1] == then for path, then in map(json.loads, file))
