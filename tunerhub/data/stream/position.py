"""How far a stream has come. Checkpoints hold these records, and all later updates follow from them and the seed."""

from dataclasses import dataclass, field

from tunerhub.data.rows import Mark
from tunerhub.data.stats import DataStats, Finding


@dataclass(frozen=True)
class Cursor:
    """The next row of a part that is being read."""

    part: int
    shard: int = 0
    mark: Mark = ()
    skip: int = 0
    """How many rows have been read from the mark on, or without one, from the start of the shard."""
    rows: int = 0
    """How many the part has given."""
    in_shard: int = 0
    """How many of those are the shard's. This still finds the row once an edit has moved the mark's bytes."""


@dataclass(frozen=True)
class Bookmark:
    """Where a buffer's rows start."""

    passes: int = 0
    """How many are complete."""
    begun: int = 0
    """How many parts this pass has opened."""
    cursors: tuple[Cursor, ...] = ()
    """Of those that are still open, in the order of their turns."""


@dataclass(frozen=True)
class StrandPosition:
    bookmark: Bookmark = Bookmark()
    buffer: int = 0
    kinds: dict[str, str] = field(default_factory=dict)
    """The usual kind of row in each file of the buffer before."""
    checksum: int | None = None
    """Of the buffer's rows, once it has been read."""
    portion: int = 0
    used: int = 0
    """Of that portion's examples."""
    examples: int = 0
    """How many the strand has given in all."""


@dataclass(frozen=True)
class Stamp:
    """What is known of a file without reading all of it."""

    content: str
    modified: int = 0


@dataclass(frozen=True)
class Position:
    strands: tuple[StrandPosition, ...]
    stamps: tuple[Stamp, ...]
    rows: int = 0
    """These three are as in `DataStats`, and count a row once, on the first pass."""
    lost: int = 0
    findings: tuple[Finding, ...] = ()

    def stats(self) -> DataStats:
        stats = DataStats()
        stats.add(DataStats(self.rows, list(self.findings), lost=self.lost))
        return stats
