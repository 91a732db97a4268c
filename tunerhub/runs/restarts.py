"""Telling torchrun's restart of a run, which resumes, from a new start in the same folder, which is refused."""

import json
import os
import socket
from contextlib import suppress

import psutil

from tunerhub import disk
from tunerhub.distributed import ranks
from tunerhub.runs.folder import RunFolder

_FILE = ".launch"


def are_possible() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS") or 0) > 0


def is_restart(folder: RunFolder | None) -> bool:
    """Whether one of the present launchers has run other processes here before."""
    recorded: list[list[object]] = []
    with suppress(OSError, ValueError):
        recorded = json.loads((folder.path / _FILE).read_bytes()) if folder else []
    was_restarted = False
    if are_possible():  # On Windows, a parent that has ended can't be looked up.
        identity = _identity()
        was_restarted = identity not in recorded and identity[0] in [earlier[0] for earlier in recorded]
    return any(ranks.gather(was_restarted))


def record(folder: RunFolder) -> None:
    if any(ranks.gather(are_possible())):
        everyone = ranks.gather(_identity())
        ranks.on_main(lambda: disk.write_text(folder.path / _FILE, json.dumps(everyone)))


def _identity() -> list[object]:
    """This process's launcher, and its own id."""
    launcher = psutil.Process(os.getppid() or None)
    return [f"{socket.gethostname()} {launcher.pid} {launcher.create_time():.0f}", os.getpid()]
