"""Messages for people. They go to stderr, so that stdout holds only results."""

import errno
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.text import Text


def is_broken_pipe(error: OSError) -> bool:
    """Windows calls a write to a pipe that nobody reads an invalid argument."""
    on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
    return on_windows or isinstance(error, BrokenPipeError)


class _PipeSafeConsole(Console):
    def print(self, *objects: Any, **options: Any) -> None:
        try:
            super().print(*objects, **options)
        except OSError as error:
            if not is_broken_pipe(error):
                raise
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        """Ctrl-C ends a `| tee` too. rich would exit here, before the run had saved."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


# Markup is off because messages quote users' text, in which `[PAD]` is not a style.
stderr: Console = _PipeSafeConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
errors: Console = _PipeSafeConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
"""Separate, because a rank that is otherwise silent may be the one to give the reason for a failure."""

_in_bar: Callable[[str], None] | None = None

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that data can't drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def command_line(*words: str) -> str:
    """Quoted for the user to paste. Windows' cmd knows no single quotes."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def say(message: str) -> None:
    stderr.print(printable(message))


def note(message: str) -> None:
    _labelled("note", "cyan", message)


def warn(message: str) -> None:
    _labelled("warning", "yellow", message)


def warn_on_any_rank(message: str) -> None:
    """Usually only rank 0 prints. This is for what happens on another rank alone."""
    _labelled("warning", "yellow", message, errors)


def error(message: str) -> None:
    _labelled("error", "bold red", message, errors)


def show_counts_with(show: Callable[[str], None] | None) -> None:
    """While a progress bar has the terminal's last line, `counting` gives it the text, and at the end an empty one."""
    global _in_bar
    _in_bar = show


@contextmanager
def counting(what: str) -> Iterator[Callable[[int], None]]:
    """Show a growing count: in place on a terminal, else as a line now and then. Quick work shows nothing."""
    interval = 0.2 if stderr.is_terminal else 10.0
    shown_at = time.monotonic()
    shown = False

    def show(count: int) -> None:
        nonlocal shown_at, shown
        if time.monotonic() - shown_at > interval and not stderr.quiet:
            shown_at = time.monotonic()
            shown = True
            if _in_bar:
                _in_bar(f"{what}: {count:,}")
            else:
                stderr.print(f"{what}: {count:,}", end="" if stderr.is_terminal else "\n")
                stderr.file.write("\r" if stderr.is_terminal else "")

    try:
        yield show
    finally:
        if shown and _in_bar:
            _in_bar("")
        elif shown and stderr.is_terminal:
            stderr.file.write("\x1b[2K")


@contextmanager
def silenced() -> Iterator[None]:
    """For a first look at something whose notes will come again."""
    before = stderr.quiet
    stderr.quiet = True
    try:
        yield
    finally:
        stderr.quiet = before


def _labelled(label: str, style: str, message: str, where: Console = stderr) -> None:
    where.print(Text.assemble((f"{label}:", style), " ", printable(message)))
