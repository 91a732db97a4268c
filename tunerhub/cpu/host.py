"""The host's memory: how much this process may still take, and the most that it has had."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of cgroups: the limit's file, the usage's, and the statistic of cache that can be given up.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes() -> int:
    """A container or a Slurm job may be allowed far less than the machine has."""
    return min([psutil.virtual_memory().available, *_below_limits()])


def peak_bytes() -> int:
    """The most that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _below_limits() -> Iterator[int]:
    lines = os.fsdecode(OWN_CGROUPS.read_bytes()).splitlines() if OWN_CGROUPS.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller in _FILES:
            limit, usage, cache = _FILES[controller]
            group = Path(path.lstrip("/"))
            for folder in (CGROUPS / controller / part for part in (group, *group.parents)):
                with suppress(OSError, ValueError):  # No such group is visible, or its limit is `max`.
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text("ascii").splitlines()))
                    caches = sum(int(statistics.get(key, 0)) for key in (cache, cache.replace("inactive", "active")))
                    yield int((folder / limit).read_bytes()) - int((folder / usage).read_bytes()) + caches
