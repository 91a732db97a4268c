"""The `tunerhub` command: arguments in, text out, and an exit status."""

import gc
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from tunerhub.cli.arguments import parse
from tunerhub.compat.swift.table import TRAINING
from tunerhub.cpu import allocator
from tunerhub.errors import RunError, Stopped, UserError

_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGUSR1", "SIGBREAK")]
_BROKEN_PIPE = 141  # As a shell reports SIGPIPE, which Windows lacks.


def command() -> int:
    """What the script and `python -m tunerhub` run."""
    _choose_encodings()
    if sys.argv[1:2] == ["train"] or (sys.argv[1:2] == ["swift"] and set(sys.argv[2:3]) & set(TRAINING)):
        allocator.restart_without_cache()
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    from tunerhub import console  # --help and --version have exited by now, without waiting for rich.

    # Until training starts there is nothing to save, but the exit status and the clean-up should be the same.
    handlers = {number: signal.signal(number, _stop) for number in _STOP_SIGNALS}
    try:
        dispatch(arguments)
        sys.stdout.flush()
    except (UserError, RunError) as error:
        console.error(str(error))
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Stopped as stopped:
        return int(stopped.code or 0)
    except OSError as error:
        if not console.is_broken_pipe(error):  # As in `tunerhub preview --json | head`.
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 0


def dispatch(arguments: Namespace) -> None:
    if "WORLD_SIZE" in os.environ or arguments.launch:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Or a lost connection prints pages of C++ frames.
    module, function = arguments.handler.split(":")
    getattr(_imported(f"tunerhub.cli.{module}"), function)(arguments)


def _choose_encodings() -> None:
    """Windows gives pipes and files a code page such as cp1252, which lacks most of what a model may write."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        # PowerShell may start what it pipes in with a byte order mark.
        for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8"), (sys.stderr, "utf-8")):
            if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
                stream.reconfigure(encoding=encoding, errors=stream.errors)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")


def _imported(name: str) -> ModuleType:
    """The libraries are a million lasting objects. Searching them for cycles would take a third of the start."""
    if "torch" in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _stop(number: int, frame: object) -> None:
    raise Stopped(number)
