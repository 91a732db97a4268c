"""An image as an example holds it: where its file is, and which tokens stand for it. It holds no pixels."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tunerhub.errors import RowError, RunError


class Content(Protocol):
    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class Embedded:
    """An image's file that was inside a row, or was fetched."""

    data: bytes = field(repr=False)

    def read_bytes(self) -> bytes:
        return self.data


@dataclass(frozen=True)
class Image:
    content: Content = field(compare=False)
    digest: str
    """Of the file's bytes."""
    width: int
    height: int
    """Once it is upright, and before it is made smaller."""
    pixel_values: int = 0
    """How many numbers the model's processor makes of it."""
    start: int = 0
    end: int = 0
    """Its tokens in a sequence, with the markers that the processor puts around them."""

    @property
    def tokens(self) -> int:
        return self.end - self.start

    @property
    def path(self) -> str | None:
        return str(self.content) if isinstance(self.content, Path) else None

    def moved(self, by: int) -> "Image":
        return replace(self, start=self.start + by, end=self.end + by)

    def read(self) -> bytes:
        """The bytes that it had when its row was encoded."""
        try:
            data = self.content.read_bytes()
        except OSError as error:
            raise RunError(f"the image {self.path} can no longer be read: {error.strerror}.") from error
        if digest_of(data) != self.digest:
            raise RunError(f"the image {self.path} has changed since its row was read. Put it back as it was.")
        return data


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def located(images: Sequence[Image], tokens: Sequence[NDArray[np.int32]], ids: NDArray[np.int32]) -> tuple[Image, ...]:
    """Each image, at the place in `ids` where its own tokens come next."""
    found: list[Image] = []
    end = 0
    for image, own in zip(images, tokens, strict=True):
        starts = end + np.flatnonzero(ids[end:] == own[0])
        start = next((int(start) for start in starts if np.array_equal(ids[start : start + len(own)], own)), None)
        if start is None:
            raise RowError(f"the tokens of image {len(found) + 1} are not whole in the example")
        end = start + len(own)
        found.append(replace(image, start=start, end=end))
    return tuple(found)


def before(images: Sequence[Image], place: int) -> tuple[Image, ...]:
    return tuple(image for image in images if image.end <= place)


def outside(images: Sequence[Image], place: int) -> int:
    """The place, or if it is inside an image, where that starts."""
    return next((image.start for image in images if image.start < place < image.end), place)


def agreeing(first: Sequence[Image], second: Sequence[Image], length: int) -> int:
    """How many of two sequences' `length` equal tokens also stand for the same images. Those are never divided."""
    for ours, theirs in zip_longest(first, second):
        if ours != theirs:
            length = min(length, *(image.start for image in (ours, theirs) if image))
    return outside(first, length)


def marked(ids: NDArray[np.int32], images: Sequence[Image]) -> bytes:
    """The ids as bytes, with each image's digest where it starts. Equal ids may stand for different images."""
    if not images:
        return ids.tobytes()
    parts = []
    place = 0
    for image in images:
        parts += [ids[place : image.start].tobytes(), image.digest.encode()]
        place = image.start
    return b"".join([*parts, ids[place:].tobytes()])


def text_ids(ids: NDArray[Any], images: Sequence[Image]) -> NDArray[Any]:
    """Without the images' tokens."""
    if not images:
        return ids
    is_text = np.ones(len(ids), bool)
    for image in images:
        is_text[image.start : image.end] = False
    return ids[is_text]


def shown(tokenizer: Any, ids: Sequence[int], images: Sequence[Image]) -> str:
    """The text of the ids, with a few words in place of each image's many tokens."""
    pieces = []
    place = 0
    for image in images:
        pieces += [tokenizer.decode(ids[place : image.start]), caption(image)]
        place = image.end
    return "".join([*pieces, tokenizer.decode(ids[place:])])


def caption(image: Image) -> str:
    return f"[image: {image.width} × {image.height}, {image.tokens:,} tokens]"
