"""`as_on_windows.py ARGUMENTS` runs `tunerhub ARGUMENTS` on Linux, under those of Windows' rules that we know of.

tunerhub's modules get a standard library with what Windows lacks taken out; other libraries go on as on Linux. Pipes
and text files are cp1252, lines end in CR LF, and a file that is open or mapped here can't be moved or deleted.
"""

import builtins
import enum
import errno
import fcntl
import io
import mmap
import os
import platform
import signal
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace

import psutil

NO_MODULES = {"fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "readline"}
NOT_IN_OS = ("fork", "sched_", "uname", "getuid", "geteuid", "getgid", "getpg", "setsid", "killpg", "sysconf", "nice")
SIGNALS = ("SIGINT", "SIGILL", "SIGABRT", "SIGFPE", "SIGSEGV", "SIGTERM")
REAL = SimpleNamespace(open=io.open, load=builtins.__import__, rename=os.rename)


class Altered(ModuleType):
    def __init__(self, module, lacks=lambda name: False, **changes):
        vars(self).update(changes, _module=module, _lacks=lacks)

    def __getattr__(self, name):
        if self._lacks(name):
            raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r} on Windows")
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def open_descriptor(path, flags, *rest):
    if Path(path).is_dir():
        raise PermissionError(errno.EACCES, "Permission denied", str(path))
    return os.open(path, flags, *rest)


def fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")


def utime(path, *rest):
    os.utime(os.fspath(path), *rest)  # Not by a descriptor.


class Process(psutil.Process):
    def memory_info(self):
        found = super().memory_info()
        return SimpleNamespace(rss=found.rss, peak_wset=found.rss)


ALTERED = {
    "sys": Altered(sys, platform="win32"),
    "os": Altered(
        os, lambda name: name.startswith(NOT_IN_OS), name="nt", open=open_descriptor, fsync=fsync, utime=utime
    ),
    "signal": Altered(
        signal,
        lambda name: name.startswith("SIG") and name not in (*SIGNALS, "SIG_IGN", "SIG_DFL"),
        # Linux's SIGQUIT stands for Ctrl-Break.
        Signals=enum.IntEnum("Signals", {name: getattr(signal, name) for name in SIGNALS} | {"SIGBREAK": 3}),
    ),
    "mmap": Altered(mmap, lambda name: name.startswith(("MADV_", "MAP_", "PROT_"))),
    "platform": Altered(platform, libc_ver=lambda: ("", ""), system=lambda: "Windows"),
    "psutil": Altered(psutil, Process=Process),
}


def is_ours(variables):
    return (variables or {}).get("__name__", "").partition(".")[0] == "tunerhub"


def load(name, globals=None, locals=None, fromlist=(), level=0):
    if is_ours(globals) and name in NO_MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}")
    if is_ours(globals) and name in ALTERED:
        return ALTERED[name]
    return REAL.load(name, globals, locals, fromlist, level)


def open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *rest, **options):
    if "b" not in mode:
        if encoding in (None, "locale"):
            frame, encoding = sys._getframe(1), "cp1252"
            while frame.f_globals["__name__"].startswith("pathlib"):
                frame = frame.f_back
            if is_ours(frame.f_globals):
                os.write(2, f"NO ENCODING in {frame.f_code.co_filename}, line {frame.f_lineno}\n".encode())
        newline = "\r\n" if newline is None and set(mode) & set("wax") else newline
    return REAL.open(file, mode, buffering, encoding, errors, newline, *rest, **options)


def in_use():
    names = [line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_bytes().decode().splitlines()]
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            names += [str(link.readlink())] if stat.S_ISREG(link.stat().st_mode) else []
    return names


def refuse_what_is_in_use(event, arguments):
    if event not in ("os.rename", "os.remove"):
        return
    base = Path(f"/proc/self/fd/{arguments[-1]}").resolve() if arguments[-1] not in (None, -1) else Path.cwd()
    for path in arguments[: 2 if event == "os.rename" else 1]:
        whole = str(base / os.fsdecode(path))
        if any(name == whole or name.startswith(f"{whole}/") for name in in_use()):
            raise PermissionError(errno.EACCES, "The file is being used by another process", path)


def rename(path, target, **options):
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists", str(target))
    REAL.rename(path, target, **options)


class Pipe(io.FileIO):
    def write(self, content):
        try:
            return super().write(content)
        except BrokenPipeError:
            raise OSError(errno.EINVAL, "Invalid argument") from None


def begin():
    for name in [name for name in sys.modules if name.startswith("tunerhub")]:
        del sys.modules[name]
    tempfile.tempdir = None  # A warm Python has chosen one before it got this process's variables.
    builtins.__import__, builtins.open, io.open, os.rename = load, open_file, open_file, rename
    sys.addaudithook(refuse_what_is_in_use)
    sys.stdin.reconfigure(encoding="cp1252", errors="surrogateescape")
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.BufferedWriter(Pipe(number, "w", False)), "cp1252", errors, "\r\n", number == 2)
        for number, errors in ((1, "surrogateescape"), (2, "backslashreplace"))
    )


if __name__ == "__main__":
    begin()
    from tunerhub.cli import command

    sys.exit(command())
