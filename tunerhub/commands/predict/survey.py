"""The look at all rows before any weights load: their prompts, their columns, and what to tell the user."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tunerhub import console
from tunerhub.commands.predict.predictor import ERROR, PREDICTION, TRUNCATED, Outcome, Predictor
from tunerhub.data.rows import Place, Row, check_limits, column_key
from tunerhub.data.sources import Opened
from tunerhub.data.stats import DataStats
from tunerhub.errors import RowError, UserError, some
from tunerhub.preprocessors.base import RowPrompt

_DOCUMENT = "the prompt is plain text with no chat template, and the prediction continues it"


@dataclass(frozen=True)
class Asked:
    number: int
    """From 0, over all the sources."""
    place: Place
    row: dict[str, Any]
    prompt: RowPrompt | None
    error: str = ""
    """Why it has no prompt."""


class Survey:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.rows = 0
        self.failed = 0
        self.first_error = ""
        self.columns: dict[str, None] = {}
        """Of all rows, in the order in which they first appear."""
        self.prompts = hashlib.sha256()
        """Changes with the tokenizer, the template, the preprocessor's options and the plugins' code."""
        self._unused: dict[str, None] = {}
        self._stats = DataStats()

    def read(self, sources: Sequence[Opened]) -> Iterator[Asked]:
        """Every row, with its prompt or its error. If none has a prompt, it ends in a `UserError`."""
        with console.counting("reading rows") as show:
            for source in sources:
                for row in source.rows():
                    check_limits(row.data, row.place)
                    _refuse_lost_columns(source)
                    self.columns |= dict.fromkeys(row.data)
                    yield self._ask(row)
                    self.rows += 1
                    show(self.rows)
                for level, message in source.findings:
                    self._stats.count(level, message, first="", rows=0)
        if self.failed == self.rows:
            raise UserError(f"no row can be answered. {_sentence(self.first_error)}")

    def announce(self) -> None:
        for finding in self._stats.findings:
            where = f" ({finding.rows:,} of {self.rows:,} rows; first: {finding.first})" if finding.rows else ""
            (console.note if finding.level == "note" else console.warn)(f"{finding.message}{where}.")
        if self._unused:
            console.warn(
                f"the model is not shown these columns, which are only copied: {some(self._unused, 20)}. "
                "If a prompt needs one, name it in preprocessor.src_txt, as in '{title}: {body}'."
            )
        if self.failed:
            console.warn(f"{self.failed:,} of {self.rows:,} rows can't be answered. {_sentence(self.first_error)}")
        for usual, name in self.names().items():
            if name != usual:
                console.note(f"the new column `{usual}` is named `{name}`, so that the rows keep their own.")

    def names(self) -> dict[str, str]:
        """What the added columns are called. Beside an earlier prediction, all of them get the same number."""
        taken = set(map(column_key, self.columns))
        names = {}
        least = 1
        for usual in self._predictor.added_columns:
            number = next(number for number in itertools.count(least) if _numbered(usual, number) not in taken)
            names[usual] = _numbered(usual, number)
            least = number if usual == PREDICTION else least
        return names

    def counted(self, answers: Iterable[tuple[int, Outcome]], done: int = 0) -> Iterator[tuple[int, Outcome]]:
        """The same answers, while their count is shown."""
        with console.counting(f"answering {self.rows - self.failed:,} rows") as show:
            for count, answer in enumerate(answers, done + 1):
                yield answer
                show(count)

    def _ask(self, row: Row) -> Asked:
        try:
            if row.problem:  # The row has no columns to be known by.
                raise RowError(f"{row.place}: {row.problem}")
            prompt = self._predictor.prompt(row.data, row.folder)
        except RowError as error:
            self.failed += 1
            self.first_error = self.first_error or (str(error) if row.problem else f"{row.place}: {error}")
            self.prompts.update(b"error")
            return Asked(self.rows, row.place, row.data, None, str(error))
        self.prompts.update(repr([int(token) for token in prompt.ids]).encode())
        self.prompts.update("".join(image.digest for image in prompt.images).encode())
        self._unused |= dict.fromkeys(prompt.unused)
        for level, message in sorted(self._predictor.preprocessor.findings):
            if level in ("warning", "incomplete"):
                self._stats.count(level, message, row.place)
        if prompt.is_document:
            self._stats.count("note", _DOCUMENT, row.place)
        return Asked(self.rows, row.place, row.data, prompt)


@dataclass
class Tally:
    """How the rows came out."""

    rows: int = 0
    truncated: int = 0
    failed: int = 0
    last_error: str = ""

    def add(self, outcome: Outcome) -> None:
        self.rows += 1
        if TRUNCATED in outcome:
            self.truncated += 1
        if ERROR in outcome:
            self.failed += 1
            self.last_error = outcome[ERROR]

    def announce(self, names: dict[str, str], what_is_truncated: str) -> None:
        if self.truncated:
            console.warn(
                f"{self.truncated:,} of {self.rows - self.failed:,} {what_is_truncated}. "
                f"They are marked in `{names[TRUNCATED]}`."
            )
        if self.failed:
            console.warn(f"{self.failed:,} of {self.rows:,} rows have no prediction. `{names[ERROR]}` says why.")


def with_outcome(row: dict[str, Any], outcome: Outcome, names: dict[str, str]) -> dict[str, Any]:
    return row | {names[usual]: value for usual, value in outcome.items()}


def _refuse_lost_columns(source: Opened) -> None:
    """A reader warns of what it leaves out, and a row must keep all of its columns."""
    for level, message in source.findings:
        if level == "warning":
            raise UserError(f"{message}. Give each a name of its own.")


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}_{number}"


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."
