"""Handing `tunerhub train` over to torchrun."""

import logging
import os
import signal
from argparse import Namespace

import psutil
from torch.distributed import DistError, run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from tunerhub.errors import RunError, Stopped, UserError, cause

# torchrun would kill the ranks 30 s after a signal, and drop SIGUSR1. The user's own flags follow these, and win.
_DEFAULTS = ["--shutdown-timeout=3600", "--signals-to-handle=SIGTERM,SIGINT,SIGQUIT,SIGUSR1"]


def launch(arguments: Namespace) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ or (os.environ.get("WORLD_SIZE", "1") != "1" and "LOCAL_RANK" in os.environ):
        raise UserError(f"{arguments.launch[0]} starts a launcher, but one has already started this process.")
    options = run.parse_args([*_DEFAULTS, *arguments.launch, "--module", "tunerhub", *arguments.for_ranks])
    options.signals_to_handle += "" if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else ",SIGHUP"  # nohup
    try:
        count = run.determine_local_world_size(options.nproc_per_node)
        least, most = run.parse_min_max_nnodes(options.nnodes)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"--nproc-per-node or --nnodes is not valid ({error}).") from error
    if count < 1 or not 0 < least <= most or options.max_restarts < 0 or not 0 <= options.node_rank < most:
        raise UserError("--nproc-per-node and --nnodes start from 1, and --node-rank and --max-restarts from 0.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(cores, psutil.cpu_count(logical=False) or cores) // count)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # The ranks say what went wrong.
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed.elastic.")]:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        run.run(options)
    except SignalException as stop:
        raise Stopped(stop.sigval) from None
    except ChildFailedError as error:
        raise _outcome({rank: failure.exitcode for rank, failure in error.failures.items()}) from None
    except ValueError as error:
        raise UserError(f"torchrun refuses its flags: {error}") from error
    except (DistError, RendezvousError) as error:
        raise RunError(f"the launcher could not reach the other nodes ({cause(error)}).") from error


def _outcome(statuses: dict[int, int]) -> BaseException:
    """A rank that was killed could not say so. torchrun itself ends the others with SIGTERM."""
    for rank, status in sorted(statuses.items()):
        if status < 0 and status != -signal.SIGTERM:
            hint = ", as happens to one that is frozen or out of memory" if status == -signal.SIGKILL else ""
            return RunError(f"rank {rank} was ended by {signal.Signals(-status).name}{hint}.")
    said = sorted(status for status in statuses.values() if status > 0)
    return SystemExit(said[0] if said else 128 + signal.SIGTERM)
