"""The host's memory: how much this process may still take, and how the C library hands it out."""

import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of cgroups: the limit's file, the usage's, and the statistic of cache that can be given up.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_MXFAST, _TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = 1, -1, -2, -3, -4
_HUGE_PAGE, _HUGE_HEAP = 2 << 20, 3 << 29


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
            own, (limit, usage, cache) = Path(path.lstrip("/")), _FILES[controller]
            for folder in (CGROUPS / controller / part for part in (own, *own.parents)):
                with suppress(OSError, ValueError):  # No such group is visible, or its limit is `max`.
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text("ascii").splitlines()))
                    caches = sum(int(statistics.get(key, 0)) for key in (cache, cache.replace("inactive", "active")))
                    yield int((folder / limit).read_bytes()) - int((folder / usage).read_bytes()) + caches


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc returns each freed activation to the kernel, and the next pass then faults it in again, page by page."""
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        yield
        return
    library = ctypes.CDLL(None)
    library.mallopt(_MMAP_THRESHOLD, 32 << 20)
    library.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    _ask_for_huge_pages(library)
    library.mallopt(_TOP_PAD, 64 << 20)  # Or another thread's heaps, of this size, go back whatever the threshold.
    library.mallopt(_MXFAST, 0)  # Small blocks that are held back keep freed tensors from joining up.
    try:
        yield
    finally:
        library.mallopt(_TRIM_THRESHOLD, 64 << 20)  # Both are now where glibc's own adjustment ends up.
        library.mallopt(_TOP_PAD, 128 << 10)
        library.mallopt(_MXFAST, 128)
        library.malloc_trim(0)


def _ask_for_huge_pages(library: ctypes.CDLL) -> None:
    """Grow the heap ahead of its use, which takes no memory yet, and mark that part. It then has far fewer faults."""
    library.malloc.restype = ctypes.c_void_p
    library.mallopt(_MMAP_MAX, 0)
    block = library.malloc(ctypes.c_size_t(_HUGE_HEAP))
    library.mallopt(_MMAP_MAX, 65536)
    if block and sys.platform == "linux":
        start = ctypes.c_void_p(block + -block % _HUGE_PAGE)
        library.madvise(start, ctypes.c_size_t(_HUGE_HEAP - _HUGE_PAGE), mmap.MADV_HUGEPAGE)
        library.free(ctypes.c_void_p(block))
