"""Rewards that match a sample's text against a pattern, or against the right answer."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import regex
from pydantic import AfterValidator

from tunerhub import console
from tunerhub.component import Mark
from tunerhub.data.rows import column_key
from tunerhub.errors import RowError, UserError, brief, suggest
from tunerhub.generation.reading import without_reasoning
from tunerhub.preprocessors import cells
from tunerhub.rewards.base import Completion, Reward

PATTERN_SECONDS = 1.0


def _valid_pattern(pattern: str | None) -> str | None:
    try:
        regex.compile(pattern or "")
    except regex.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    if "\b" in (pattern or ""):
        raise ValueError("holds a backspace, which is what \\b means in double quotes. Use single quotes")
    return pattern


def last_match(pattern: str, text: str) -> Any:
    """None if there is none, or if the search takes too long."""
    try:
        matches = list(regex.finditer(pattern, text, regex.DOTALL, timeout=PATTERN_SECONDS))
    except TimeoutError:
        console.warn(f"the pattern {brief(pattern)} took too long on {brief(text, 40)}, which counts as no match.")
        return None
    # A pattern such as (.*) matches once more, in the nothing at the text's end.
    return max(matches, key=lambda match: (bool(match[0]), match.start()), default=None)


class Regex(Reward):
    """1 if the pattern is found in the sample's whole text, with any reasoning, and else 0."""

    class Options(Reward.Options):
        pattern: Annotated[str, Mark.VERBATIM, AfterValidator(_valid_pattern)]
        """A regular expression, in which a dot matches a line break too. Put it between ^ and $ to match all."""

    options: Options

    def score(self, samples: Sequence[Completion]) -> list[float | None]:
        return [float(last_match(self.options.pattern, sample.text) is not None) for sample in samples]


class Extracting(Reward):
    """Judges a sample's reply, or a part of that."""

    class Options(Reward.Options):
        extract: Annotated[str | None, Mark.VERBATIM, AfterValidator(_valid_pattern)] = None
        """A regular expression for the part to judge: its last match, or that match's first group. No match gets 0."""

    options: Options

    def extracted(self, text: str) -> str | None:
        if not self.options.extract:
            return text
        match = last_match(self.options.extract, text)
        if match is None:
            return None
        return next((group for group in match.groups() if group is not None), match[0]).strip()


class Comparing(Extracting):
    """Compares a sample with the right answer. It doesn't apply to a row that has none."""

    class Options(Extracting.Options):
        column: Annotated[str | None, Mark.VERBATIM] = None
        """The column of the right answer. By default that is the row's own answer, the one that sft would train on."""

    options: Options

    def compare(self, right: str, given: str) -> float | None:
        raise NotImplementedError

    def score(self, samples: Sequence[Completion]) -> list[float | None]:
        scores: list[float | None] = [None] * len(samples)
        for number, sample in enumerate(samples):
            with suppress(RowError):
                scores[number] = self.compare(self._right_answer(sample), self.extracted(sample.reply) or "")
        return scores

    def check_columns(self, columns: Sequence[str]) -> None:
        column = self.options.column
        if column and column_key(column) not in map(column_key, columns):
            raise UserError(f"no row has the column {column!r}. {suggest(column, columns)}")

    def check(self, sample: Completion) -> None:
        self._reference(sample)

    def _right_answer(self, sample: Completion) -> str:
        """It may be written as the samples should be, or be the bare value."""
        reference = self._reference(sample)
        return self.extracted(reference) or reference

    def _reference(self, sample: Completion) -> str:
        column = self.options.column
        value = sample.column(column) if column else sample.answer
        text = "" if value is None else without_reasoning(cells.text(value, f"its column {column!r}"))
        if text:
            return text
        if column:
            raise RowError(f"it has no value in the column {column!r}")
        columns = ", ".join(sample.row)
        raise RowError(f"it has no answer to compare with, or several. The reward's `column` can name one of {columns}")


class ExactMatch(Comparing):
    """1 if the reply is the right answer, apart from white space at either end, and else 0."""

    class Options(Comparing.Options):
        ignore_case: bool = False
        """Whether upper and lower case are the same."""

    options: Options

    def compare(self, right: str, given: str) -> float:
        if self.options.ignore_case:
            return float(right.casefold() == given.casefold())
        return float(right == given)
