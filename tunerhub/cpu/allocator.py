"""Tuning glibc's allocator for tensors that live in the host's memory."""

import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_VARIABLE, _NO_CACHE = "GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"
# NVIDIA's, AMD's and WSL's. torch, which could tell for certain, must not be imported before the restart.
GPU_DEVICES = [Path("/dev", name) for name in ("nvidiactl", "kfd", "dxg")]
_MXFAST, _TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX = 1, -1, -2, -3, -4
_HUGE_PAGE, _HUGE_HEAP = 2 << 20, 3 << 29


def restart_without_cache() -> None:
    """Start the process again with glibc's cache of small blocks off, which can only be asked for at the start.

    Aligning a tensor leaves slivers of memory beside it. That cache hands them to long-lived objects, and the tensor's
    place is then too small for the next of its size. This returns if there is no need, or if the process is more than
    the command, as under a debugger.
    """
    if os.environ.get(_VARIABLE) == _NO_CACHE:
        del os.environ[_VARIABLE]  # The workers that encode data are faster with the cache.
        return
    arguments = sys.argv[1:]
    is_command = sys.orig_argv[1:] in (sys.argv, ["-m", "tunerhub", *arguments], ["-u", "-m", "tunerhub", *arguments])
    if not is_command or "torch" in sys.modules or any(device.exists() for device in GPU_DEVICES):
        return
    if _VARIABLE not in os.environ and platform.libc_ver()[0] == "glibc":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_VARIABLE: _NO_CACHE})


@contextmanager
def keeping_freed_memory(device_type: str) -> Iterator[None]:
    """glibc returns each freed activation to the kernel, and the next pass then faults it in again, page by page."""
    is_tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if device_type != "cpu" or platform.libc_ver()[0] != "glibc" or is_tuned_by_user:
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
