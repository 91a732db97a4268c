"""What the environment says of how this process was started, and of how many others it is to start."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from tunerhub.errors import UserError


class Launcher(NamedTuple):
    """The variables in which a launcher tells each copy of a command who it is."""

    name: str
    size: str
    rank: str
    local_rank: str


# An inner launcher comes first, since its processes inherit the variables of an outer one.
_LAUNCHERS = (
    Launcher("a launcher", "WORLD_SIZE", "RANK", "LOCAL_RANK"),
    Launcher("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    Launcher("mpirun_rsh", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    Launcher("mpiexec", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    # SLURM_NTASKS is also set in a batch script, which is a single process.
    Launcher("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)
_ALONE = {"nproc_per_node": "1", "nnodes": "1", "node_rank": "0"}
_ADDRESS = ("master_addr", "master_port")
_SEPARATE_RUNS = "if they are separate runs, set WORLD_SIZE=1"


class Copies(NamedTuple):
    launcher: str
    size: int
    number: str | None
    """This copy's, if the launcher gave one."""


def copies() -> Copies | None:
    """The copies of this command that a launcher started, if there are several."""
    if os.environ.get("WORLD_SIZE") == "1":
        return None
    for launcher in _LAUNCHERS:
        count, number = os.environ.get(launcher.size, ""), os.environ.get(launcher.rank)
        # Scripts also export WORLD_SIZE by itself, as the number of ranks that they are about to start.
        if count.isdecimal() and int(count) > 1 and (number or launcher.size != "WORLD_SIZE"):
            return Copies(launcher.name, int(count), number)
    return None


def planned_size() -> int:
    """How many ranks a config is for. This is also asked where nothing is launched."""
    size = os.environ.get("WORLD_SIZE", "")
    if size.isdecimal():
        return max(1, int(size))
    outer = copies()
    return outer.size if outer else 1


def is_rank() -> bool:
    """Whether a launcher of ranks, rather than of nodes, started this process."""
    several = os.environ.get("WORLD_SIZE", "1") != "1"
    return "TORCHELASTIC_RUN_ID" in os.environ or (several and "LOCAL_RANK" in os.environ)


def with_variables(flags: Mapping[str, str]) -> dict[str, str]:
    """torchrun's flags as typed, over those that NPROC_PER_NODE and its like stand for."""
    asked = _asked_by_variables() | dict(flags)
    if asked.get("nnodes", "1") == "1" or asked.get("rdzv_backend", "static") != "static":
        return asked
    implied = {key: value for key in _ADDRESS if (value := _variable(key))}
    outer = copies()
    if outer and outer.number:
        implied["node_rank"] = outer.number
    return implied | asked


def check_system() -> None:
    """PyTorch for Windows lacks NCCL, and libuv, without which torchrun's store does not open."""
    if sys.platform == "win32":
        raise UserError("on Windows, tunerhub trains in one process only. For several, run it under WSL 2.")


def check_nodes(least: int, most: int) -> None:
    """Each copy of a command that launches is a node."""
    outer = copies()
    if outer and not least <= outer.size <= most:
        raise UserError(
            f"{outer.launcher} started {outer.size} copies of this command, but --nnodes (or NNODES) is {most}. "
            f"Start one copy a node; or {_SEPARATE_RUNS}."
        )


def identity() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    outer = copies()
    size = os.environ.get("WORLD_SIZE") or str(outer.size if outer else 1)
    if not size.isdecimal():
        raise UserError(f"WORLD_SIZE is {size}, but that is not a number.")
    if int(size) <= 1:
        _check_nothing_is_asked()
        return 0, 1
    check_system()
    rank = os.environ.get("RANK") or _implied_rank(size)
    needed = {"MASTER_ADDR": os.environ.get("MASTER_ADDR"), "MASTER_PORT": os.environ.get("MASTER_PORT"), "RANK": rank}
    lacking = [name for name, value in needed.items() if not value]
    if lacking:
        start = f"WORLD_SIZE is {size}"
        if outer and not os.environ.get("WORLD_SIZE"):
            start = f"{outer.launcher} started {size} copies of this command"
        raise UserError(
            f"{start}, and each would train alone, since {lacking[0]} is not set. Set MASTER_ADDR and MASTER_PORT to "
            f"rank 0's address and a free port there, or start the ranks with --nproc-per-node; or {_SEPARATE_RUNS}."
        )
    if not (rank.isdecimal() and int(rank) < int(size)):
        raise UserError(f"RANK is {rank}, but the {size} ranks are numbered from 0 to {int(size) - 1}.")
    return int(rank), int(size)


def local_rank(rank: int) -> int | None:
    """A rank's number on its node, if the launcher that started this very rank gave one."""
    for launcher in _LAUNCHERS:
        given = os.environ.get(launcher.local_rank, "")
        if given.isdecimal() and os.environ.get(launcher.rank, str(rank)) == str(rank):
            return int(given)
    return None


def _implied_rank(size: str) -> str:
    outer = copies()
    if outer and str(outer.size) != size:
        return ""
    if outer:
        return outer.number or ""
    return os.environ.get("SLURM_PROCID", "") if os.environ.get("SLURM_NTASKS") == size else ""


def _variable(flag: str) -> str | None:
    """ms-swift's spelling, or else torchrun's own. An operator that sets the latter beside RANK starts ranks too."""
    torchruns = None if os.environ.get("RANK") else os.environ.get(f"PET_{flag.upper()}")
    return os.environ.get(flag.upper()) or torchruns


def _asked_by_variables() -> dict[str, str]:
    """Nothing if they ask for one process, or only describe the ranks that are already started."""
    asked = {key: value for key in _ALONE if (value := _variable(key))}
    if is_rank() or _ALONE | asked == _ALONE or {"WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys():
        return {}
    per_node, nodes = asked.get("nproc_per_node", "1"), asked.get("nnodes", "1")
    outer = copies()
    if outer:
        all_ranks = per_node.isdecimal() and nodes.isdecimal() and int(per_node) * int(nodes) == outer.size
        if all_ranks or "nproc_per_node" not in asked:
            return {}
    return asked


def _check_nothing_is_asked() -> None:
    """The command has launched by now, but a Python program can't."""
    asked = {} if os.environ.get("WORLD_SIZE") else _asked_by_variables()
    if asked:
        listed = " ".join(f"{key.upper()}={value}" for key, value in asked.items())
        raise UserError(
            f"the environment has {listed}, but this program runs as one process. Start it with torchrun, or use "
            "`tunerhub train`; or to train alone, set WORLD_SIZE=1."
        )
