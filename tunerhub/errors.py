"""The failures that tunerhub explains in one message, and the wording they share."""

import difflib
import re
from collections.abc import Iterable


class UserError(ValueError):
    """The user's input is wrong. The command exits with status 2."""


class RowError(UserError):
    """One row of data is wrong. The message gives the cause; the caller adds the file and line."""


class RunError(RuntimeError):
    """The run failed for a reason that needs no traceback. The command exits with status 1."""


class Stopped(SystemExit):
    """A signal ended the run. Left uncaught, it exits with 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that a word is a misspelling of: most of it is the same, or its letters are swapped."""
    word = word.lower()
    by_lower = {choice.lower(): choice for choice in choices}
    swapped = [choice for choice in by_lower if sorted(choice) == sorted(word)]
    close = difflib.get_close_matches(word, by_lower, 1, cutoff=0.75) or difflib.get_close_matches(word, swapped, 1)
    return by_lower[close[0]] if close else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid spelling. Empty if none is near."""
    spelling = nearest(word, choices)
    return f"Did you mean {spelling!r}?" if spelling else ""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid spelling, or else lists the choices."""
    listed = list(dict.fromkeys(choices))
    if not listed:
        return "There are none to choose from."
    return did_you_mean(word, listed) or f"Choose from: {', '.join(listed)}."


def brief(value: object, width: int = 80) -> str:
    """A value as it appears in a message: quoted, on one line, and cut if long."""
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def cause(error: BaseException) -> str:
    """A library's exception in one line."""
    lines = re.sub(r":\s*\n\s*", ": ", str(error).strip(), count=1).splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
