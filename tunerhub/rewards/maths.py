"""A reward for the right answer to a mathematical problem."""

import json
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunerhub import console
from tunerhub.errors import RunError, UserError, brief
from tunerhub.rewards.base import Completion
from tunerhub.rewards.matching import Comparing

SECONDS = 5.0
_ROWS_TRIED = 200
_TIMED_OUT = 1  # The status that faulthandler exits with.


class _Worker:
    """math-verify in a process of its own.

    Its own timeouts need the main thread, and fail on Windows. And 9^9^9^9 must not take the run's memory.
    """

    def __init__(self) -> None:
        # -P keeps the script's folder off the path. In its own session, it doesn't get the terminal's Ctrl-C.
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        self.close = weakref.finalize(self, _end, self._process)
        failure = json.loads(self._line() or '"its process ended"')
        if failure:
            self.close()
            raise UserError(
                f"the reward math needs math-verify, which can't be imported ({failure}). "
                'Install it with `pip install "tunerhub[math]"`.'
            )

    def compare(self, right: str, given: str) -> float | None:
        """Raises `TimeoutError`, and is then of no more use."""
        assert self._process.stdin is not None
        with suppress(OSError):  # It has ended, and its status says why.
            print(json.dumps([right, given, SECONDS]), file=self._process.stdin, flush=True)
        line = self._line()
        if line:
            return json.loads(line)
        if self._process.wait() == _TIMED_OUT:
            raise TimeoutError
        raise RunError(f"math-verify's process ended with status {self._process.returncode}")

    def _line(self) -> str:
        assert self._process.stdout is not None
        return self._process.stdout.readline()


def _end(process: "subprocess.Popen[str]") -> None:
    with suppress(OSError), process:  # Leaving the block closes the pipes, and waits.
        process.kill()


class Math(Comparing):
    """1 if the reply's final answer equals the right one by math-verify, and else 0. It needs tunerhub[math]."""

    _worker: _Worker | None = None
    _tried = 0
    _parsed = False

    def check(self, sample: Completion) -> None:
        self._worker = self._worker or _Worker()
        super().check(sample)
        if not self._parsed and self._tried < _ROWS_TRIED:  # Parsing all of a large file would take minutes.
            self._tried += 1
            self._parsed = self.compare(self._right_answer(sample), "0") is not None

    def check_columns(self, columns: Sequence[str]) -> None:
        super().check_columns(columns)
        if self._tried and not self._parsed:
            raise UserError(
                f"none of the first {self._tried} right answers is mathematics. For words, use exact_match."
            )

    def compare(self, right: str, given: str) -> float | None:
        # A worker is kept only once it has answered, or after an interruption it would answer the question before.
        worker, self._worker = self._worker or _Worker(), None
        try:
            score = worker.compare(right, given)
        except TimeoutError:
            console.warn(
                f"math took over {SECONDS:g} seconds to compare {brief(given)} with {brief(right)}: it gets 0."
            )
            return 0.0
        self._worker = worker
        return score
