"""Finding the other processes that a launcher started."""

import datetime
import os
import socket
import time
import uuid

import psutil
from torch import distributed

from tunerhub.errors import RunError, UserError, some

JOIN_SECONDS = 900
_OTHER_LAUNCHERS = {"OMPI_COMM_WORLD_SIZE": "mpirun", "PMI_SIZE": "mpiexec", "SLURM_STEP_NUM_TASKS": "srun"}


def planned_size() -> int:
    """How many ranks a config is for. Unlike `launched_size`, this is also asked where nothing is launched."""
    size = os.environ.get("WORLD_SIZE", "")
    return max(1, int(size)) if size.isdecimal() else 1


def launched_size() -> int:
    if size := os.environ.get("WORLD_SIZE"):
        lacking = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
        if not size.isdecimal() or (int(size) > 1 and lacking):
            problem = f"{lacking[0]} is not set" if size.isdecimal() else "that is not a number"
            raise UserError(f"WORLD_SIZE is {size}, but {problem}. Start several processes with --nproc-per-node.")
        return max(1, int(size))
    for variable, launcher in _OTHER_LAUNCHERS.items():
        if os.environ.get(variable, "1") != "1":
            raise UserError(
                f"{launcher} started {os.environ[variable]} copies of this command, and each would train alone. Start "
                "one a node, with --nnodes and --nproc-per-node; or if they are separate runs, set WORLD_SIZE=1."
            )
    return 1


def node() -> tuple[str, str | None]:
    """Equal for the ranks of one node. The second part is torchrun's or DeepSpeed's number for it."""
    return socket.gethostname(), os.environ.get("GROUP_RANK") or os.environ.get("CROSS_RANK")


def connect(rank: int, size: int) -> tuple[distributed.Store, str]:
    """The launcher's store, and a prefix for keys that only this start of the processes uses."""
    _choose_interface(size)
    try:
        store, _, _ = next(
            distributed.rendezvous("env://", rank, size, timeout=datetime.timedelta(seconds=JOIN_SECONDS))
        )
        return store, _lead(store, size) if rank == 0 else _follow(store, rank)
    except distributed.DistError as error:
        where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RunError(f"rank {rank} could not join the others at {where}: {str(error).splitlines()[0]}") from error


def _lead(store: distributed.Store, size: int) -> str:
    """torchrun keeps its store over a restart, with the addresses of dead processes, and each node counts its own
    restarts. So rank 0 picks a new prefix, and hands it to whoever last called under each rank."""
    prefix, waiting, deadline = uuid.uuid4().hex, set(range(1, size)), time.monotonic() + JOIN_SECONDS
    while waiting:
        for rank in [rank for rank in waiting if store.check([f"tunerhub/caller/{rank}"])]:
            store.set(f"tunerhub/answer/{store.get(f'tunerhub/caller/{rank}').decode()}", prefix)
        time.sleep(0.02)
        waiting = {rank for rank in waiting if not store.check([f"{prefix}/joined/{rank}"])}
        if waiting and time.monotonic() > deadline:
            raise RunError(f"rank {some(map(str, sorted(waiting)), 8)} did not join within {JOIN_SECONDS} s.")
    return prefix


def _follow(store: distributed.Store, rank: int) -> str:
    caller = uuid.uuid4().hex
    store.set(f"tunerhub/caller/{rank}", caller)
    deadline = time.monotonic() + JOIN_SECONDS
    while not store.check([f"tunerhub/answer/{caller}"]):  # A blocking wait would not notice signals.
        time.sleep(0.02)
        if time.monotonic() > deadline:
            raise RunError(f"rank 0 did not join within {JOIN_SECONDS} s.")
    prefix = store.get(f"tunerhub/answer/{caller}").decode()
    store.set(f"{prefix}/joined/{rank}", "")
    return prefix


def _choose_interface(size: int) -> None:
    """gloo offers the address of the host's name, which is often loopback. Offer the one that reaches the master."""
    try:
        one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        family, *_, address = socket.getaddrinfo("127.0.0.1" if one_node else os.environ["MASTER_ADDR"], 9)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(address)  # This sends nothing.
            own = route.getsockname()[0]
    except OSError:
        return
    if one_node or not (own.startswith("127.") or own == "::1"):
        for name, addresses in psutil.net_if_addrs().items():
            if any(one.address == own for one in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
