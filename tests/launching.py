"""Starting processes from a test."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ON_RANKS = Path(__file__).parent / "distributed" / "on_ranks.py"
TORCHRUN = ["-m", "torch.distributed.run"]
TUNERHUB = ["-m", "tunerhub"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def warm_python(environment):
    """A program to use in place of `python`; see warm.py. Libraries that read variables on import get these."""
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        command = [str(Path(__file__).with_name("warm.py")), f"{folder}/socket"]
        program = Path(folder, "python")
        program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", *command])} "$@"\n')
        program.chmod(0o755)
        one_thread = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, *command], cwd=folder, env=environment | one_thread, **pipes) as server:
            assert b"ready\n" in server.stdout
            yield program


def on_one_core():
    """Tiny ranks mostly wait for each other, and gloo spins if its thread may interrupt the one that it waits for."""
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def started(command, cwd=None, **variables):
    """A process whose stdout and stderr are pipes. Neither it nor its children outlive the block."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in variables.items()}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "preexec_fn": on_one_core}
    with psutil.Popen([str(part) for part in command], cwd=cwd, env=environment, **options) as process:
        try:
            yield process
        finally:
            for one in [*process.children(recursive=True), process] if process.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    one.kill()


def outcome(process, seconds=300):
    out, err = process.communicate(timeout=seconds)
    return process.returncode, out, err


def completed(command, seconds=300, **options):
    with started(command, **options) as process:
        return outcome(process, seconds)


@contextmanager
def launch_folder(tmp_path_factory):
    """For a launch that a module's tests share: a folder to work in, with a cache of its own."""
    folder = tmp_path_factory.mktemp("ranks")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / ".cache"))
        yield folder


def run_cases(cases, ranks, seconds, python=sys.executable, flags=(), **variables):
    """In one launch of on_ranks.py. ONLY_CASES is a pattern, to launch just the cases of the tests that -k picks."""
    only = os.environ.get("ONLY_CASES", "")
    Path("cases.json").write_text(json.dumps({name: one for name, one in cases.items() if re.search(only, name)}))
    command = [python, *TORCHRUN, f"--nproc-per-node={ranks}", *flags, ON_RANKS, "cases.json"]
    status, out, err = completed(command, seconds, **variables)
    assert status == 0, f"{out[-200:]}\n{err[-6000:]}"
