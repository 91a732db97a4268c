"""An example: one or more token sequences with their labels, and extras."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunerhub.data import images
from tunerhub.data.images import Image

IGNORE = -100
POOLED = -200
"""In place of a label: the token is in a text that a classifier's head scores as a whole."""
TOKEN_TYPES = "token_type_ids"
"""The one extra that reaches the model: for an encoder, which text of a pair each token is in."""

Ids = NDArray[np.int32]
Extras = Mapping[str, Any]
"""By name, JSON values and NumPy arrays of numbers."""


@dataclass(frozen=True, eq=False, slots=True)
class TokenSequence:
    """What the model reads from left to right."""

    input_ids: Ids
    labels: Ids
    """Aligned with the ids: the token to predict at each position, or -100 for no loss."""
    encoder_ids: Ids
    """What an encoder-decoder's encoder reads; `input_ids` are then the decoder's. Empty for a causal model."""
    images: tuple[Image, ...] = ()
    """In order. Their tokens are among `input_ids`, and have no loss."""

    def __len__(self) -> int:
        return len(self.encoder_ids) + len(self.input_ids)

    @property
    def is_pooled(self) -> bool:
        """Whether a classifier reads it. It then has one target, which is at its last token."""
        return len(self.labels) > 0 and bool(self.labels[-1] == POOLED)

    @property
    def targets(self) -> int:
        if self.is_pooled:
            return 1
        return int(np.count_nonzero(self.labels[1:] != IGNORE))  # The first token is never predicted.

    @property
    def model_ids(self) -> Ids:
        """What a padded row holds. A decoder predicts its last token, and never reads it."""
        return self.input_ids[:-1] if len(self.encoder_ids) else self.input_ids


class Example:
    """One term or more of the loss. Its sequences are always computed in the same pass."""

    __slots__ = ("extras", "joinable", "sequences")

    def __init__(
        self,
        input_ids: ArrayLike,
        labels: ArrayLike | None = None,
        joinable: bool = False,
        *,
        encoder_ids: ArrayLike = (),
        extras: Extras | None = None,
        images: Iterable[Image] = (),
    ) -> None:
        """An example of one sequence. Without `labels`, every token has loss."""
        ids = np.array(input_ids, dtype=np.int32)
        targets = np.array(ids if labels is None else labels, dtype=np.int32)
        if ids.ndim != 1 or targets.shape != ids.shape:
            raise ValueError(f"an example has {ids.shape} ids but {targets.shape} labels")
        if joinable and extras:
            raise ValueError("an example that is joined with its neighbours can't have extras")
        if not joinable:
            targets[:1] = IGNORE  # Nothing comes before the first token to predict it from.
        sequence = TokenSequence(ids, targets, np.array(encoder_ids, np.int32), tuple(images))
        for image in sequence.images:
            targets[image.start : image.end] = IGNORE
        self.sequences: tuple[TokenSequence, ...] = (sequence,)
        self.extras = _checked(extras or {})
        """What else the trainer reads, such as a weight or a class."""
        self.joinable = joinable
        """The example is joined with its neighbours into full windows."""

    @classmethod
    def of(cls, sequences: Iterable[TokenSequence], extras: Extras | None = None) -> Self:
        example = cls.__new__(cls)
        example.sequences = tuple(sequences)
        example.extras = _checked(extras or {})
        example.joinable = False
        return example

    @classmethod
    def pair(cls, chosen: "Example", rejected: "Example", extras: Extras | None = None) -> Self:
        """A preference pair. Each side holds the prompt too, and the pair has the extras of both."""
        return cls.of(chosen.sequences + rejected.sequences, rejected.extras | chosen.extras | dict(extras or {}))

    @property
    def sides(self) -> list["Example"]:
        """An example for each sequence, with all the extras."""
        if len(self.sequences) == 1:
            return [self]
        return [Example.of([sequence], self.extras) for sequence in self.sequences]

    @property
    def input_ids(self) -> Ids:
        """Those of all its sequences, one after another."""
        return _joined([sequence.input_ids for sequence in self.sequences])

    @input_ids.setter
    def input_ids(self, values: ArrayLike) -> None:
        [sequence] = self.sequences
        self.sequences = (replace(sequence, input_ids=np.array(values, np.int32)),)

    @property
    def labels(self) -> Ids:
        return _joined([sequence.labels for sequence in self.sequences])

    @labels.setter
    def labels(self, values: ArrayLike) -> None:
        [sequence] = self.sequences
        self.sequences = (replace(sequence, labels=np.array(values, np.int32)),)

    @property
    def encoder_ids(self) -> Ids:
        return _joined([sequence.encoder_ids for sequence in self.sequences])

    @property
    def images(self) -> list[Image]:
        """Those of all its sequences, each at its place in its own."""
        return [image for sequence in self.sequences for image in sequence.images]

    @property
    def text_ids(self) -> Ids:
        """All that it holds apart from images, for a trial of the model without them."""
        own = [(part.encoder_ids, images.text_ids(part.input_ids, part.images)) for part in self.sequences]
        return np.concatenate([ids for both in own for ids in both])

    def __len__(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def targets(self) -> int:
        """How many tokens have loss."""
        return sum(sequence.targets for sequence in self.sequences)

    def digest(self) -> int:
        """Equal for equal examples. Checkpoints hold these numbers, so the bytes that go into them may not change."""
        return _digest(self._token_bytes() + _extra_bytes(self.extras))

    def prompt_digest(self) -> int:
        """Of the tokens before the first answer. Plain text, which has loss throughout, is its own prompt."""
        first = self.sequences[0]
        if not first.targets:
            return _digest(images.marked(first.input_ids, first.images))
        answer_start = first_answer(first.labels)
        if len(first.encoder_ids) + answer_start <= 1:
            return _digest(self._token_bytes())
        asked = images.marked(first.input_ids[:answer_start], images.before(first.images, answer_start))
        return _digest(first.encoder_ids.tobytes() + asked)

    def _token_bytes(self) -> bytes:
        ids = labels = b""
        for sequence in self.sequences:
            ids += sequence.encoder_ids.tobytes() + images.marked(sequence.input_ids, sequence.images)
            labels += np.int32(IGNORE).tobytes() * len(sequence.encoder_ids) + sequence.labels.tobytes()
        boundaries = b"/".join(b"|" * len(sequence) for sequence in self.sequences[:-1])
        return ids + labels + bytes(len(self.encoder_ids)) + boundaries


def pooled(input_ids: ArrayLike, start: int = 0) -> TokenSequence:
    """For a classifier. The tokens before `start` are a prompt, which other rows may have too."""
    ids = np.array(input_ids, np.int32)
    labels = np.where(np.arange(len(ids)) < min(start, len(ids) - 1), IGNORE, POOLED).astype(np.int32)
    return TokenSequence(ids, labels, np.zeros(0, np.int32))


def sequences_of(examples: Iterable[Example]) -> list[TokenSequence]:
    return [sequence for example in examples for sequence in example.sequences]


def first_answer(labels: NDArray[np.integer[Any]]) -> int:
    """Where the first token with loss is."""
    return int(np.argmax(labels != IGNORE))


def last_answer(labels: NDArray[np.integer[Any]]) -> tuple[int, int]:
    """Where the last unbroken run of tokens with loss starts and ends. With none, an empty run after all tokens."""
    trained = np.flatnonzero(labels != IGNORE)
    if not len(trained):
        return len(labels), len(labels)
    starts = trained[np.diff(trained, prepend=-2) > 1]
    return int(starts[-1]), int(trained[-1]) + 1


def _joined(arrays: list[Ids]) -> Ids:
    """A single array is not copied, so that editing it edits the example."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _checked(extras: Extras) -> dict[str, Any]:
    """The extras as the store will give them back, so that an example's digest is the same before and after."""
    checked = {}
    for name, value in extras.items():
        if not (name and isinstance(name, str)):
            raise ValueError(f"an extra's name must be text, but one is {name!r}")
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            checked[name] = value.copy(order="C")
            continue
        try:
            checked[name] = json.loads(json.dumps(value.item() if isinstance(value, np.generic) else value))
        except TypeError:
            raise ValueError(f"the extra {name!r} must be a JSON value or a NumPy array of numbers") from None
    return checked


def _extra_bytes(extras: Extras) -> bytes:
    content = b""
    for name, value in sorted(extras.items()):
        if isinstance(value, np.ndarray):
            content += json.dumps([name, value.dtype.str, value.shape]).encode() + value.tobytes()
        else:
            content += json.dumps([name, value], sort_keys=True).encode()
    return content


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
