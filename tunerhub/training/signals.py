"""Holding back the signals that ask a run to stop, until it has saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tunerhub.distributed import ranks
from tunerhub.errors import Stopped

# Only Windows has SIGBREAK, which is Ctrl-Break, and it has neither SIGUSR1 nor SIGHUP.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")
STOP_SIGNALS = [number for number in signal.Signals if number.name in _NAMES]


class Signals:
    received: int | None = None
    agreed: int | None = None

    def agree(self) -> int | None:
        """The signal that any rank has had by now."""
        self.agreed = next(filter(None, ranks.gather(self.received)), None)
        return self.agreed

    def exception(self) -> BaseException:
        assert self.agreed is not None
        return KeyboardInterrupt() if self.agreed == signal.SIGINT else Stopped(self.agreed)

    def handle(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes a second Ctrl-C on as SIGTERM.
        again = number == signal.SIGINT or (number == signal.SIGTERM and "TORCHELASTIC_RUN_ID" in os.environ)
        if again and self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is None:
            self.received = number
            hint = " Ctrl-C again stops at once." if number == signal.SIGINT else ""
            # The handler may have interrupted a print, so it can't print through the same buffer.
            try:
                os.write(2, f"\n{signal.Signals(number).name}: saving after this step.{hint}\n".encode())
            except OSError:  # The terminal has hung up, and the next line of progress must not end the run.
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def is_hangup_under_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN


@contextmanager
def held() -> Iterator[Signals]:
    signals = Signals()
    in_main_thread = threading.current_thread() is threading.main_thread()
    wanted = [number for number in STOP_SIGNALS if not is_hangup_under_nohup(number)]
    handlers = {number: signal.signal(number, signals.handle) for number in wanted if in_main_thread}
    try:
        yield signals
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
