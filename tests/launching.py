"""Starting several processes from a test."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

ON_RANKS = Path(__file__).parent / "distributed" / "on_ranks.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TUNERHUB = [sys.executable, "-m", "tunerhub"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def started(command, cwd=None, **variables):
    """A process whose stdout and stderr are pipes. Neither it nor its children outlive the block."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([str(part) for part in command], cwd=cwd, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            for one in [*process.children(recursive=True), process] if process.poll() is None else ():
                one.kill()


def outcome(process, seconds=300):
    out, err = process.communicate(timeout=seconds)
    return process.returncode, out, err


def completed(command, seconds=300, **options):
    with started(command, **options) as process:
        return outcome(process, seconds)
