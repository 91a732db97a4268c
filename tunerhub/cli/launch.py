"""Handing `tunerhub train` over to torchrun."""

import logging
import os
import re
import select
import signal
import socket
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from torch.distributed import DistError, Store, run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from tunerhub import console
from tunerhub.cli.agent import Agent, JobEnded, exit_status
from tunerhub.distributed import joining, launchers
from tunerhub.errors import RunError, Stopped, UserError, cause
from tunerhub.libraries import torchrun
from tunerhub.training.signals import STOP_SIGNALS, is_hangup_under_nohup

# torchrun would kill the ranks 30 s after a signal. The user's own flags follow these, and win.
_DEFAULTS = ["--shutdown-timeout=3600"]
_ELASTIC = "torch.distributed.elastic"
_QUIET_SECONDS = 2


def launch(arguments: Namespace) -> None:
    if launchers.is_rank():
        raise UserError(f"{arguments.launch[0]} starts a launcher, but one has already started this process.")
    launchers.check_system()
    options = torchrun.parse([*_DEFAULTS, *arguments.launch, "--module", "tunerhub", *arguments.for_ranks])
    passed_on = [number.name for number in STOP_SIGNALS if not is_hangup_under_nohup(number)]
    options.signals_to_handle = ",".join([*passed_on, "SIGQUIT"])  # torchrun's own list lacks SIGUSR1.
    ranks_here, least_nodes, nodes = _counts(options)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _physical_cores() // ranks_here)))
    for name in [_ELASTIC, *logging.root.manager.loggerDict]:
        if name == _ELASTIC or name.startswith(f"{_ELASTIC}."):
            logging.getLogger(name).setLevel(logging.CRITICAL)  # The ranks say what went wrong.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As torchrun heeds it later, even in the background.

    class ForThisJob(Agent):
        least = least_nodes
        silence = _timeout(options) or Agent.silence

    try:
        with _all_nodes(options, nodes):
            torchrun.start(options, ForThisJob)
    except JobEnded as end:
        raise SystemExit(end.status) from None
    except SignalException as stop:
        raise Stopped(stop.sigval) from None
    except ChildFailedError as error:
        raise SystemExit(exit_status(error.failures)) from None
    except ValueError as error:
        raise UserError(f"torchrun refuses its flags: {error}") from error
    except (DistError, RendezvousError) as error:
        raise RunError(f"the launcher could not reach the other nodes ({cause(error)}).") from error


def _physical_cores() -> int:
    """Of those that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _counts(options: Namespace) -> tuple[int, int, int]:
    """The ranks on this node, and the fewest and the most nodes."""
    try:
        count = run.determine_local_world_size(options.nproc_per_node)
        least, most = run.parse_min_max_nnodes(options.nnodes)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"--nproc-per-node or --nnodes is not valid ({error}).") from error
    if count < 1 or not 0 < least <= most or options.max_restarts < 0:
        raise UserError("--nproc-per-node and --nnodes start from 1, and --max-restarts from 0.")
    if not 0 <= options.node_rank < most:
        raise UserError(
            f"--node-rank (or NODE_RANK) is {options.node_rank}, but --nnodes (or NNODES) is {most}, and nodes are "
            "numbered from 0."
        )
    if options.standalone and least > 1:
        raise UserError(f"--standalone is for one node, but --nnodes (or NNODES) is {least}. Leave one of them out.")
    launchers.check_nodes(least, most)
    return count, least, most


def _timeout(options: Namespace) -> int | None:
    """How long the user lets nodes wait for each other."""
    given = re.search(r"\btimeout=(\d+)", options.rdzv_conf)
    return int(given[1]) if given else None


@contextmanager
def _all_nodes(options: Namespace, nodes: int) -> Iterator[Store | None]:
    """Wait for the other nodes where they have numbers. Node 0's store must last, for torchrun to go on in it."""
    if nodes == 1:
        yield None
        return
    where = options.rdzv_endpoint or options.master_addr
    store = None
    if options.rdzv_backend == "static":
        address, port = parse_rendezvous_endpoint(where, options.master_port or torchrun.DEFAULT_PORT)
        limit = _timeout(options) or joining.JOIN_SECONDS
        meeting = joining.Meeting("node", options.node_rank, nodes, address, port, _QUIET_SECONDS, limit)
        store, _ = meeting.attend(serve=options.node_rank == 0)
        where = meeting.where
    with _while_idle(f"this node is waiting for the other nodes at {where}; --nnodes is {options.nnodes}."):
        yield store


@contextmanager
def _while_idle(message: str) -> Iterator[None]:
    """While this node has no ranks, say why, and let a signal end it.

    torchrun then waits for other nodes inside C++, where Python's handlers can't run. Only the wake-up file hears.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier_file = signal.set_wakeup_fd(writer.fileno())
    threading.Thread(target=_watch, args=(reader, message), daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier_file)
        writer.close()


def _watch(wake_ups: socket.socket, message: str) -> None:
    """Each signal arrives as one byte, its number. The watch ends when the socket's other end is closed."""
    idle_seconds = first_signal = 0
    with wake_ups:
        while True:
            readable, _, _ = select.select([wake_ups], [], [], 1)
            if readable:
                received = wake_ups.recv(1)
                if not received:
                    return
                first_signal = first_signal or received[0]
                continue
            idle_seconds = 0 if psutil.Process().children() else idle_seconds + 1
            if first_signal and idle_seconds > 1:
                os._exit(128 + first_signal)
            if idle_seconds % joining.REMIND_SECONDS == 2 * _QUIET_SECONDS:
                console.note(message)
