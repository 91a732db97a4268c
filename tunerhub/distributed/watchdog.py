"""Noticing that another rank has failed or gone silent, even while this one is stuck waiting for it."""

import datetime
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from torch import distributed

from tunerhub import console

TICK = 0.25
WINDING_DOWN = 25.0
# Loading a library can hold Python's lock, and with it the heartbeat, for a long time.
WHILE_LOADING = 300.0


class Failure(NamedTuple):
    message: str
    status: int = 1


class Watchdog:
    """One thread talks to the launcher's store, where a cut link may block it for good; another keeps the time."""

    def __init__(self, prefix: str, rank: int, size: int) -> None:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = distributed.TCPStore(address, port)
        store.set_timeout(datetime.timedelta(days=7))  # How long a silence may last is for `timeout` to say.
        self._store = distributed.PrefixStore(prefix, store)
        self.rank, self._address = rank, address
        self._neighbour = (rank + 1) % size
        self.timeout = 600.0
        self.last_words: Callable[[], None] | None = None
        """Set during training. It runs before the process is ended from here."""
        self.noticed = False
        """The main thread knows of the failure, and is ending the run by itself."""
        self._section = 0
        """Counts the calls of `watch(True)`, since each has failures of its own."""
        self._watching = False
        self._failures: dict[int, Failure] = {}
        self._to_post: dict[int, Failure] = {}
        self._first_to_say: dict[int, bool] = {}
        self._neighbour_silent = self._store_silent = 0.0
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._closed = threading.Event()
        self._talker = threading.Thread(target=self._talk, daemon=True)
        self._talker.start()
        threading.Thread(target=self._keep_time, daemon=True).start()

    @property
    def grace(self) -> float:
        """The part of the timeout that is left for the main thread to end the run by itself."""
        return min(3.0, self.timeout / 3)

    def watch(self, on: bool) -> None:
        if on:
            self._section += 1
        self._watching = on
        self.noticed = False

    def failure(self, wait: float = 0.0) -> Failure | None:
        """The first failure that any rank has reported since `watch`."""
        deadline = time.monotonic() + wait
        while self._section not in self._failures and time.monotonic() < deadline:
            time.sleep(TICK / 5)
        return self._failures.get(self._section)

    def report(self, failure: Failure) -> Failure:
        """Tell the others. Returns the failure that was reported first."""
        self._to_post.setdefault(self._section, failure)
        first = self.failure(min(self.grace, 4 * TICK)) or failure
        if self.rank == 0:
            time.sleep(2 * TICK)  # With no launcher the store is in this process, and the others must read it first.
        return first

    def should_say(self) -> bool:
        """A launcher merges its ranks' output, so one of them gives the reason."""
        return self._first_to_say.get(self._section, True)

    def close(self) -> None:
        self._closed.set()
        self._talker.join(1)

    def _talk(self) -> None:
        launcher = os.environ.get("GROUP_RANK", f"rank {self.rank}")
        seen = 0
        with suppress(RuntimeError):
            while not self._closed.wait(TICK):
                section = self._section
                self._store.add(f"beat/{self.rank}", 1)
                beats = self._store.add(f"beat/{self._neighbour}", 0)
                if beats != seen:
                    seen = beats
                    self._neighbour_silent = 0.0
                if section in self._to_post:
                    self._store.compare_set(f"failure/{section}", "", json.dumps(self._to_post[section]))
                if section not in self._failures and self._store.check([f"failure/{section}"]):
                    failure = Failure(*json.loads(self._store.get(f"failure/{section}")))
                    self._first_to_say[section] = self._store.add(f"said/{section}/{launcher}", 1) == 1
                    self._failures[section] = failure
                self._store_silent = 0.0

    def _keep_time(self) -> None:
        """Silence is counted in ticks, so that a time when this process was itself suspended doesn't count."""
        overdue = 0.0
        while not self._closed.wait(TICK):
            self._neighbour_silent += TICK
            self._store_silent += TICK
            self._stop_if_orphaned()
            section = self._section
            limit = self.timeout - self.grace if self.last_words else max(self.timeout, WHILE_LOADING)
            if self._watching and self._neighbour_silent > limit:
                cut_off = self._store_silent > limit / 2
                who = f"the launcher at {self._address}" if cut_off else f"rank {self._neighbour}"
                message = f"rank {self.rank} has not heard from {who} within train.timeout = {self.timeout:g} s"
                self._to_post.setdefault(section, Failure(f"{message}: it is dead or frozen, or the link is cut."))
                if cut_off:
                    self._failures.setdefault(section, self._to_post[section])
            if self._watching and not self._talker.is_alive():
                message = f"rank {self.rank} lost contact with the job's host at {self._address}, which has died."
                self._failures.setdefault(section, Failure(message))
            overdue = overdue + TICK if self._watching and section in self._failures else 0.0
            if overdue and overdue >= (WINDING_DOWN if self.noticed else self.grace - 2 * TICK):
                self._end(self._failures[section])

    def _stop_if_orphaned(self) -> None:
        """torchrun's ranks outlive it when it is killed, with nothing left to stop or restart them."""
        if self._watching and self._launcher not in (None, os.getppid()):
            self._launcher = None
            os.kill(os.getpid(), signal.SIGTERM)
            with suppress(OSError):  # Its terminal may have gone with it.
                console.error(f"the launcher of rank {self.rank} has died, so the run stops.")

    def _end(self, failure: Failure) -> None:
        try:
            if self.should_say():
                console.error(failure.message)
            if self.last_words:
                self.last_words()
        finally:
            os._exit(failure.status)
