"""A Python that has its imports behind it, since they take far longer than a tiny run.

`warm.py SOCKET` serves. `warm.py SOCKET ARGUMENTS` stands in for `python ARGUMENTS`: a fork of the server does the work
with this process's streams, folder, variables, cores and network, gets its signals, and decides how it ends.
"""

import contextlib
import gc
import io
import json
import os
import runpy
import selectors
import signal
import socket
import sys
from pathlib import Path

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)


def stand_in(address, arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [json.dumps([os.getpid(), arguments, dict(os.environ)]).encode()], [0, 1, 2])
        fork = int(server.recv(16))
        for number in PASSED_ON:
            signal.signal(number, lambda number, _: end(fork, number))
        status = int(server.recv(16))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to take off.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def end(pid, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def end_family(pid):
    import psutil

    for one in [*(child.pid for child in psutil.Process(pid).children(recursive=True)), pid]:
        end(one)


def warm_up():
    """A first run also fills the libraries' tables. It starts no threads, which would not survive a fork."""
    import threading

    from tqdm import tqdm

    # tqdm's own lock would be shared by all forks, and one that is killed could leave it locked.
    tqdm.set_lock(threading.RLock())
    tqdm.monitor_interval = 0

    import tunerhub
    from tunerhub.cli import launch, preview, training  # noqa: F401
    from tunerhub.engines.zero import engine  # noqa: F401
    from tunerhub.testing import tiny_model

    cfg = {"train.hooks.report": None, "dataset.cache_dir": "cache"}
    with contextlib.redirect_stderr(io.StringIO()):
        tunerhub.train(model=tiny_model("model"), data=[{"prompt": "one", "completion": "two"}], cfg=cfg)


def serve(address):
    """Returns in each fork, with its request and streams. The server itself ends when its input does."""
    listener, waiting, running = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), selectors.PollSelector(), {}
    listener.bind(address)
    listener.listen()
    waiting.register(listener, selectors.EVENT_READ)
    waiting.register(sys.stdin, selectors.EVENT_READ)
    print("ready", flush=True)
    while True:
        for key, _ in waiting.select(0.02):
            if key.fileobj is sys.stdin:
                for fork in running:
                    end_family(fork)
                os._exit(0)
            if key.fileobj is not listener:  # A stand-in was killed.
                end_family(waiting.unregister(key.fileobj).data)
                continue
            client, _ = listener.accept()
            request, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
            if not (fork := os.fork()):
                for other in (listener, client, *running.values()):
                    other.close()
                return json.loads(request), streams
            for stream in streams:
                os.close(stream)
            tell(client, fork)
            running[fork] = client
            waiting.register(client, selectors.EVENT_READ, fork)
        while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with running.pop(ended[0]) as client, contextlib.suppress(KeyError):
                waiting.unregister(client)
                tell(client, os.waitstatus_to_exitcode(ended[1]))


def tell(client, number):
    with contextlib.suppress(ConnectionError):
        client.send(b"%d" % number)


def take_the_place_of(pid, variables, streams):
    import ctypes

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(Path(f"/proc/{pid}/cwd").readlink())
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:1] = [str(Path.cwd()), *filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    os.sched_setaffinity(0, os.sched_getaffinity(pid))
    os.sched_setscheduler(0, os.sched_getscheduler(pid), os.sched_param(0))
    if not (network := Path(f"/proc/{pid}/ns/net")).samefile("/proc/self/ns/net"):
        with network.open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def python(first, *rest):
    if first == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        python(*rest)
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[2:]:
        stand_in(sys.argv[1], sys.argv[2:])
    gc.disable()
    warm_up()
    gc.freeze()
    gc.enable()
    (client, arguments, variables), streams = serve(sys.argv[1])
    take_the_place_of(client, variables, streams)
    python(*arguments)
