"""What a reader is told."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from tunerhub.config.schema import Source
from tunerhub.data.rows import Mark, Place
from tunerhub.data.stats import Level
from tunerhub.errors import UserError
from tunerhub.textfile import File

SPLIT_NAMES = {"train": ("train",), "val": ("validation", "val", "valid", "dev", "eval", "test")}


@dataclass(frozen=True)
class Request:
    path: File
    label: str
    """The file's name in messages."""
    source: Source
    side: str
    """train or val."""
    columns: frozenset[str]
    """The column names that the preprocessor can use. They tell a header from a title."""
    report: Callable[[Level, str], None]
    """Tells the user of a choice made in reading. It is cached with the examples, so every start shows it."""
    streamed: bool = False
    """The file may be of any size, so only its start tells how to read it."""
    start: Mark = ()
    """That of the row to begin with."""

    @property
    def is_json_lines(self) -> bool:
        return not {".jsonl", ".ndjson"}.isdisjoint(Path(self.path.name.lower()).suffixes)

    def place(self, number: int, unit: str = "line") -> Place:
        return Place(f"{self.label}, {unit}", number)


def subset_of(source: Source) -> str | None:
    """Of a source that is being read. One with a list is read a subset at a time."""
    assert not isinstance(source.subset, list)
    return source.subset


def choose_split(splits: Collection[str], source: Source, side: str) -> str:
    """The split that the user named, or else the usual one for this side."""
    wanted = (source.split,) if source.split else SPLIT_NAMES[side]
    for name in wanted:
        for split in splits:
            if split.lower().endswith(f".{name}") or split.lower() == name.lower():
                return split
    if len(splits) == 1 and not source.split:
        [only] = splits
        if side != "train" or set(re.split(r"[\W_]", only.lower())).isdisjoint(SPLIT_NAMES["val"]):
            return only
    raise UserError(
        f"{source.name} has no split {wanted[0]!r}, but has {', '.join(splits)}. "
        f"Name one, as in {{name: {source.name}, split: {next(iter(splits), 'NAME')}}}."
    )
