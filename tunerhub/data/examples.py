"""Examples: token ids with labels, singly and as a memory-mapped set."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunerhub.data.rows import Place

IGNORE = -100
Ids = NDArray[np.int32]

# One record for each stored example. The audit and the sampler read only these, never the tokens.
RECORD = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i4"),
        ("targets", "<i4"),
        ("encoded", "<i4"),  # `Example.source`
        ("split", "<i4"),
        ("digest", "<u8"),
        ("prompt", "<u8"),  # `prompt_digest`
        ("unit", "<i8"),  # Examples of one unit, which is usually one row, stay on one side of a split.
        ("source", "<i4"),
        ("origin", "<i4"),
        ("number", "<i8"),
    ]
)


class Example:
    """Token ids, and labels aligned with them: the token to predict at each position, or -100 for no loss."""

    __slots__ = ("input_ids", "joinable", "labels", "source", "split")

    def __init__(
        self, input_ids: ArrayLike, labels: ArrayLike | None = None, joinable: bool = False, source: int = 0
    ) -> None:
        self.input_ids: Ids = np.array(input_ids, dtype=np.int32)
        self.labels: Ids = np.array(input_ids if labels is None else labels, dtype=np.int32)
        self.joinable = joinable
        """The example is joined with its neighbours into full windows."""
        self.source = source
        """For an encoder-decoder, how many of the first ids go to the encoder. The decoder's start token follows."""
        self.split = 0
        """For a preference pair, where the rejected side starts."""
        if self.input_ids.ndim != 1 or self.labels.shape != self.input_ids.shape:
            raise ValueError(f"an example has {self.input_ids.shape} ids but {self.labels.shape} labels")
        if not joinable:
            self.labels[: source + 1] = IGNORE  # Nothing comes before the first token to predict it from.

    @classmethod
    def pair(cls, chosen: "Example", rejected: "Example") -> "Example":
        """One example that holds both sides, each with its prompt. They are computed in the same pass."""
        both = cls(np.r_[chosen.input_ids, rejected.input_ids], np.r_[chosen.labels, rejected.labels])
        both.split = len(chosen)
        return both

    @property
    def sides(self) -> list["Example"]:
        """A pair's chosen and rejected sides; for any other example, itself alone."""
        if not self.split:
            return [self]
        return [Example(self.input_ids[part], self.labels[part]) for part in (np.s_[: self.split], np.s_[self.split :])]

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        """How many tokens have loss."""
        return int(np.count_nonzero(self.labels != IGNORE))

    def digest(self) -> int:
        content = self.input_ids.tobytes() + self.labels.tobytes() + bytes(self.source) + b"|" * self.split
        return _digest(content)


def prompt_digest(example: Example) -> int:
    """Of the tokens before the first answer. Plain text, which has loss throughout, is its own prompt."""
    first = int(np.argmax(example.labels != IGNORE))
    return _digest(example.input_ids[:first].tobytes()) if first > 1 else example.digest()


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


@dataclass(frozen=True)
class Examples:
    """A sequence of examples, whose tokens stay on the disk until they are used."""

    ids: Ids
    labels: Ids
    records: NDArray[np.void]
    origins: Sequence[str]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        record = self.records[index]
        span = slice(record["start"], record["start"] + record["length"])
        example = Example(self.ids[span], self.labels[span], source=int(record["encoded"]))
        example.split = int(record["split"])
        return example

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def longest(self) -> int:
        """The most positions that a model needs: for either half of an encoder-decoder, or either side of a pair."""
        lengths, sources = self.records["length"], self.records["encoded"]
        first = sources + self.records["split"]
        return int(np.maximum(lengths - first - (sources > 0), first).max(initial=0))

    @property
    def largest(self) -> int:
        """The most tokens that must go through the model at once."""
        return int(self.records["length"].max()) if self.are_pairs else self.longest

    @property
    def are_pairs(self) -> bool:
        return bool(self.records["split"].any())

    def select(self, which: NDArray[np.integer] | NDArray[np.bool_]) -> "Examples":
        return Examples(self.ids, self.labels, self.records[which], self.origins)

    def __add__(self, other: "Examples") -> "Examples":
        """Both sets in one. Unless they are of one store, this copies their tokens into memory."""
        if self.ids is other.ids:
            return Examples(self.ids, self.labels, np.concatenate([self.records, other.records]), self.origins)
        examples, records = [*self, *other], np.concatenate([self.records, other.records])
        records["start"] = records["length"].cumsum() - records["length"]
        records["origin"][len(self) :] += len(self.origins)
        ids, labels = (np.concatenate([getattr(one, name) for one in examples]) for name in ("input_ids", "labels"))
        return Examples(ids, labels, records, [*self.origins, *other.origins])

    def among(self, other: "Examples") -> NDArray[np.bool_]:
        """For each example, whether the other set has one with the same tokens and labels."""
        return np.isin(self.records["digest"], other.records["digest"])

    def place(self, index: int) -> Place:
        record = self.records[index]
        return Place(self.origins[record["origin"]], int(record["number"]))

    def fingerprint(self) -> str:
        """Equal for sets with the same tokens and labels in the same order, wherever they came from."""
        return hashlib.sha256(self.records["digest"].tobytes()).hexdigest()[:16]
