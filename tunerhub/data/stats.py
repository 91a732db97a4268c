"""What happened to the rows while they were encoded."""

from dataclasses import dataclass, field
from typing import Literal

from tunerhub.console import printable
from tunerhub.errors import UserError

Level = Literal["shape", "note", "warning", "incomplete", "dropped", "removed"]
"""`incomplete` rows are trained, but lack a part of what they were for. `removed` ones went at the user's request."""
LOSSES: tuple[Level, ...] = ("dropped", "incomplete")
"""The levels that count towards `dataset.max_dropped`."""


@dataclass
class Finding:
    level: Level
    message: str
    rows: int
    """0 for a finding about a whole file."""
    first: str
    """Where it first happened."""


@dataclass
class DataStats:
    rows: int = 0
    findings: list[Finding] = field(default_factory=list)
    stop_ids: set[int] = field(default_factory=set)
    """The tokens that end trained turns."""
    control_ids: set[int] = field(default_factory=set)
    """The tokenizer's added tokens that occur in the examples."""
    system_prompts: set[str] = field(default_factory=set)
    """Enough of the conversations' to tell whether they all have the same. An empty one stands for none."""
    layouts: set[str] = field(default_factory=set)
    """Likewise, of the columns in which a classifier's rows have their texts and labels, as JSON."""
    highest_id: int = 0
    lost: int = 0
    """How many rows were dropped or are incomplete. A row counts once, however many findings it has."""
    growth: list[float] = field(default_factory=list)
    """For each source of one side, how many times as large it must become to fill its `sample`. It is not added up."""

    def count(self, level: Level, message: str, first: object, rows: int = 1) -> None:
        message = printable(message)
        for finding in self.findings:
            if finding.message == message and finding.level == level:
                finding.rows += rows
                return
        self.findings.append(Finding(level, message, rows, printable(str(first))))

    def add(self, other: "DataStats") -> None:
        self.rows += other.rows
        self.lost += other.lost
        for finding in other.findings:
            self.count(finding.level, finding.message, finding.first, finding.rows)
        self.stop_ids |= other.stop_ids
        self.control_ids |= other.control_ids
        self.system_prompts = set(sorted(self.system_prompts | other.system_prompts)[:2])
        self.layouts = set(sorted(self.layouts | other.layouts)[:2])
        self.highest_id = max(self.highest_id, other.highest_id)

    def check_dropped(self, side: str, most: float) -> None:
        if self.lost > most * self.rows:
            fate = "dropped or incomplete" if self.of("incomplete") else "dropped"
            raise UserError(
                f"dataset.{side}: {self.lost} of {self.rows} rows would be {fate}, more than dataset.max_dropped = "
                f"{most:g} allows: {self.losses()}. Mend the rows or preprocessor.sequence_length, or raise "
                "dataset.max_dropped."
            )

    def losses(self) -> str:
        return "; ".join(f"{loss.rows} {loss.message} (first: {loss.first})" for loss in self.of(*LOSSES))

    def dropped(self) -> dict[str, int]:
        return {finding.message: finding.rows for finding in self.of("dropped", "removed")}

    def of(self, *levels: Level) -> list[Finding]:
        return [finding for finding in self.findings if finding.level in levels]
