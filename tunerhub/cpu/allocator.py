"""Starting the process again with glibc's cache of small blocks off, which can only be asked for at the start.

Aligning a tensor leaves slivers of memory beside it. That cache hands them to long-lived objects, and the tensor's
place is then too small for the next of its size. On a CPU, such holes would take as much room as the activations.
"""

import os
import platform
import sys

_VARIABLE, _NO_CACHE = "GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"


def restart_without_cache() -> None:
    """Returns if there is no need, or if this process is more than the command, as under a debugger."""
    if os.environ.get(_VARIABLE) == _NO_CACHE:
        del os.environ[_VARIABLE]  # The workers that encode data are faster with the cache.
        return
    is_command = sys.orig_argv[1:] in (
        sys.argv,
        ["-m", "tunerhub", *sys.argv[1:]],
        ["-u", "-m", "tunerhub", *sys.argv[1:]],
    )
    if is_command and _VARIABLE not in os.environ and platform.libc_ver()[0] == "glibc" and "torch" not in sys.modules:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_VARIABLE: _NO_CACHE})
