"""Running one function over a stream of batches on every core, in order and in bounded memory."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import islice
from typing import Any, TypeVar

Batch = TypeVar("Batch")
Result = TypeVar("Result")

SERIAL_BATCHES = 4
MOST_WORKERS = 32

_work: Callable[[Any], Any]


def map_in_order(function: Callable[[Batch], Result], batches: Iterator[Batch]) -> Iterator[Result]:
    """Small data, and a mistake in the first rows, never wait for workers to start."""
    yield from map(function, islice(batches, SERIAL_BATCHES))
    # Forked workers inherit the function, so a plugin needn't be picklable. Only Linux forks safely.
    cores = 1
    if sys.platform == "linux":
        cores = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    if cores == 1 or multiprocessing.current_process().daemon:
        yield from map(function, batches)
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start_worker, (function,))
    running: deque[Future[Result]] = deque()
    try:
        for batch in batches:
            running.append(pool.submit(_call, batch))
            if len(running) > 2 * cores:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _work
    _work = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphan would wait for work for ever, and hold the cache's lock while it did."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _call(batch: Any) -> Any:
    return _work(batch)
