"""What the nodes' launchers tell each other, so that all restart or end together."""

import datetime
import json
import os
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from torch import distributed

from tunerhub.distributed.watchdog import TICK, Failure
from tunerhub.errors import some

# How long a node's ranks get to end by themselves, with their own reason, once another node's have.
GRACE_SECONDS = 5.0
SILENCE_SECONDS = 60.0


class _Report(NamedTuple):
    beats: int = 0
    restarts: int = 0
    status: int | None = None
    """What the launcher will exit with, once it has given up or had a signal."""


class Nodes:
    """Only a thread talks to the store, since a cut link may block it for good.

    When the job can't go on, that thread sends its own process SIGTERM, which ends a launcher wherever it is waiting.
    """

    def __init__(self, store: distributed.Store, number: int, size: int, least: int) -> None:
        self.ending: Failure | None = None
        """Why the job can't go on, if that is another node's doing."""
        self._store = distributed.PrefixStore("tunerhub/nodes", store.clone())
        self._store.set_timeout(datetime.timedelta(days=7))  # The ranks know how long a silence may last.
        self._number, self._least = number, least
        self._restarts = 0
        self._status: int | None = None
        self._reports = [_Report()] * size
        self._behind_since: float | None = None
        self._closed = threading.Event()
        self._talker = threading.Thread(target=self._talk, daemon=True)
        self._talker.start()

    def others_have_restarted(self) -> bool:
        """Whether they wait for this node, whose ranks have not noticed: those may be frozen, or not have joined."""
        if all(report.restarts <= self._restarts for report in self._reports):
            return False
        self._behind_since = self._behind_since or time.monotonic()
        return time.monotonic() - self._behind_since > GRACE_SECONDS

    def restart_together(self, silence: float) -> None:
        """Wait until every node has stopped its ranks. A node that is silent for so many seconds ends the job."""
        self._restarts += 1
        self._behind_since = None
        heard: dict[int, tuple[int, float]] = {}
        while not self.ending:
            now = time.monotonic()
            late = {number: one.beats for number, one in enumerate(self._reports) if one.restarts < self._restarts}
            if not late:
                return
            for number, beats in late.items():
                if number not in heard or heard[number][0] != beats:
                    heard[number] = beats, now
            if silent := [number for number in late if now - heard[number][1] > silence]:
                who = "the host" if self._number in silent else f"node {some(map(str, silent))}"
                self.ending = Failure(f"{who} has been silent for {silence:g} s")
            time.sleep(TICK / 5)

    def leave(self, status: int) -> None:
        """Tell the others, and give them time to read it, since the store may be in this process."""
        self._status = status
        if not self.ending:
            time.sleep(3 * TICK)

    def close(self) -> None:
        self._closed.set()
        self._talker.join(1)

    def _talk(self) -> None:
        keys = [str(number) for number in range(len(self._reports))]
        beats = 0
        with suppress(RuntimeError):
            while not self.ending and not self._closed.wait(TICK):
                beats += 1
                self._store.set(keys[self._number], json.dumps(_Report(beats, self._restarts, self._status)))
                if self._store.check(keys):
                    self._reports = [_Report(*json.loads(value)) for value in self._store.multi_get(keys)]
                if self._status is None:
                    self.ending = self.ending or self._too_few()
        if self._status is None and not self._closed.is_set():
            self.ending = self.ending or Failure("the host's launcher has ended")
            if not self._closed.wait(GRACE_SECONDS) and self._status is None:
                os.kill(os.getpid(), signal.SIGTERM)

    def _too_few(self) -> Failure | None:
        left = [(number, one.status) for number, one in enumerate(self._reports) if one.status is not None]
        if len(self._reports) - len(left) >= self._least:
            return None
        number, status = left[0]
        how = f"was stopped by signal {status - 128}" if is_stop(status) else f"ended with status {status}"
        return Failure(f"node {number} {how}", status)


def is_stop(status: int) -> bool:
    """Whether an exit status is that of a process that a signal asked to stop."""
    return status - 128 in signal.valid_signals()
