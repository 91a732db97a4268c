"""The values of a command line's flags, and the account of them: each is read, or named in a note, or refused."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunerhub.compat.swift.command_line import KNOWN
from tunerhub.compat.swift.table import TRANSLATED, commands_with
from tunerhub.compat.swift.untranslated import MACHINERY, REFUSED
from tunerhub.errors import UserError, brief, nearest
from tunerhub.textfile import read_json_object

Nodes = dict[str, Any]
"""Values by their dotted names."""

_SWITCHES = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


class Flags:
    def __init__(self, command: str, words: Mapping[str, list[str]]) -> None:
        self.command = command
        self.notes: list[str] = []
        self._values: dict[str, Any] = {}
        self._read: set[str] = set()
        self._machinery: list[str] = []
        self._refused: dict[str, list[str]] = defaultdict(list)
        for name, given in words.items():
            self._take(name, given)

    def __getitem__(self, name: str) -> Any:
        """The flag's value, or ms-swift's default. It then counts as translated."""
        self._read.add(name)
        return self._values.get(name, TRANSLATED[name].default)

    def get(self, name: str, default: Any) -> Any:
        """For a flag whose default depends on the others."""
        return default if self[name] is None else self[name]

    def has(self, name: str) -> bool:
        return name in self._values

    def nodes(self, *names: str) -> Nodes:
        """For flags whose values stand in their nodes as they are. One with no value sets none."""
        return {TRANSLATED[name].becomes: self[name] for name in names if self[name] not in (None, ())}

    def numbers(self, name: str) -> list[float]:
        """A flag's list of numbers. Empty if it is refused."""
        try:
            return [_number(word) for word in self[name] or ()]
        except ValueError as error:
            self.refuse(name, str(error))
            return []

    def variable(self, name: str) -> str | None:
        """A variable of the environment, which a key of --model_kwargs also sets."""
        given = {key.upper(): str(value) for key, value in (self["model_kwargs"] or {}).items()}
        return given.get(name) or os.environ.get(name) or None

    def refuse(self, name: str, reason: str) -> None:
        """`name` is a flag's, or in capitals a variable's. The translation goes on, to find all that are refused."""
        self._read.add(name)
        shown = name if name.isupper() else f"--{name}"
        if shown not in self._refused[reason]:
            self._refused[reason].append(shown)

    def close(self) -> list[str]:
        """Raise for all that was refused, or else give the notes on what was not used."""
        if self._refused:
            listed = "".join(f"\n  {' '.join(names)}: {reason}" for reason, names in self._refused.items())
            raise UserError(f"this `swift {self.command}` can't be run as it stands, so nothing was started.{listed}")
        idle = [name for name in self._values if name not in self._read]
        unused = {"change no result, and are not needed": self._machinery, "don't bear on this job": idle}
        listed_unused = (f"these flags {why}: --{' --'.join(names)}" for why, names in unused.items() if names)
        return [*self.notes, *listed_unused]

    def _take(self, name: str, words: list[str]) -> None:
        if name in MACHINERY:
            self._machinery.append(name)
        elif name in REFUSED:
            if _is_same(words, REFUSED[name].neutral):
                self._machinery.append(name)
            else:
                self.refuse(name, REFUSED[name].reason)
        elif name not in TRANSLATED:
            meant = _meant(name)
            self.refuse(name, "ms-swift 4.6 has no such flag" + (f". Did you mean '--{meant}'?" if meant else ""))
        elif self.command not in commands_with(name):
            self.refuse(name, f"it is for `swift {'`, `swift '.join(commands_with(name))}`")
        else:
            try:
                self._values[name] = _value(words, TRANSLATED[name].kind)
            except ValueError as error:
                self.refuse(name, str(error))


def _meant(typed: str) -> str | None:
    """The flag that was shortened or misspelt. One that can be used comes before one that is refused."""
    begun = [name for name in KNOWN if name.startswith(typed)]
    ended = [name for name in TRANSLATED if name.endswith(f"_{typed}")]
    if len(begun) == 1 or ended:
        return begun[0] if len(begun) == 1 else ended[0]
    return nearest(typed, KNOWN - REFUSED.keys()) or nearest(typed, REFUSED)


def _value(words: list[str], kind: type | tuple[str, ...]) -> Any:
    if kind is list:
        return words
    if kind is bool and not words:
        return True
    if len(words) != 1:
        raise ValueError(f"it takes one value, but got {brief(words)}" if words else "it needs a value")
    [word] = words
    if isinstance(kind, tuple):
        if word.lower() not in kind:
            raise ValueError(f"tunerhub has no {brief(word)}; it takes {', '.join(kind)}")
        return word.lower()
    readers: dict[type, Any] = {bool: switch, int: _integer, float: _number, dict: json_object, str: str}
    return readers[kind](word)


def switch(word: str) -> bool:
    if word.lower() not in _SWITCHES:
        raise ValueError(f"expected true or false, but got {brief(word)}")
    return _SWITCHES[word.lower()]


def _number(word: str) -> float:
    """An int where it is whole, as our own configs have it."""
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"expected a number, but got {brief(word)}")
    return int(number) if number.is_integer() else number


def _integer(word: str) -> int:
    number = _number(word)
    if not isinstance(number, int):
        raise ValueError(f"expected a whole number, but got {brief(word)}")
    return number


def json_object(word: str) -> dict[str, Any]:
    """The text itself, or the file that it names."""
    if os.path.isfile(word):  # noqa: PTH113 (pathlib raises on text that is no path)
        return read_json_object(Path(word))
    try:
        value = json.loads(word)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object or a file of one, but got {brief(word)}")
    return value


def _is_same(words: list[str], neutral: str) -> bool:
    if len(words) > 1:
        return False
    word = words[0] if words else "true"
    try:
        return switch(word) == switch(neutral) if neutral in ("true", "false") else _number(word) == _number(neutral)
    except ValueError:
        return word == neutral
