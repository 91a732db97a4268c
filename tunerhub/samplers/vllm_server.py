"""Requests to a vLLM server."""

import http.client
import json
import multiprocessing
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tunerhub import console
from tunerhub.errors import RunError, cause

Value = TypeVar("Value")

PAUSES = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0)
"""Seconds before each retry. The last one repeats."""
_CONNECTING = 10.0


class Failure(RunError):
    status: int | None = None
    may_pass = False


class Server:
    """http.client follows no redirect and asks no proxy, so the key and the prompts go only where the user said."""

    def __init__(self, url: str, key: str, timeout: float, retries: int) -> None:
        self.url, self._key, self._timeout, self._retries = url, key, timeout, retries
        self._sockets: set[socket.socket] = set()
        self._given_up = threading.Event()

    def failure(self, what: str, status: int | None = None, may_pass: bool = False) -> Failure:
        what = what.replace(self._key, "(hidden)") if self._key else what
        error = Failure(f"trainer.sampler: the vLLM server at {self.url} {what}")
        error.status, error.may_pass = status, may_pass
        return error

    def ask(self, route: str, body: dict[str, Any] | None = None) -> bytes:
        """One attempt."""
        url = urlsplit(self.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        path = f"{url.path.rstrip('/').removesuffix('/v1')}/v1/{route}"
        opened = None
        try:
            with closing(kind(url.netloc, timeout=min(self._timeout, _CONNECTING))) as connection:
                connection.connect()
                opened = connection.sock
                self._sockets.add(opened)
                if self._given_up.is_set():
                    raise ConnectionAbortedError
                opened.settimeout(self._timeout)
                connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
                reply = connection.getresponse()
                content = reply.read()
        except (OSError, http.client.HTTPException) as error:
            if opened and isinstance(error, TimeoutError):  # It would take as long again.
                raise self.failure(f"did not answer {path} in {self._timeout:g} s (trainer.sampler.timeout).") from None
            raise self.failure(f"can't be reached ({cause(error)}).", may_pass=True) from None
        finally:
            self._sockets -= {opened}
        if reply.status != 200:
            hint = " Set VLLM_API_KEY to its key." if reply.status == 401 else ""
            what = f"answered {path} with {reply.status}: {_message(content)}{hint}"
            raise self.failure(what, reply.status, may_pass=reply.status == 429 or reply.status >= 500)
        return content

    def retrying(self, attempt: Callable[[], Value]) -> Value:
        for number in range(self._retries):
            try:
                return attempt()
            except Failure as error:
                if not error.may_pass or self._given_up.wait(PAUSES[min(number, len(PAUSES) - 1)]):
                    raise
        return attempt()

    def all_of(self, jobs: Sequence[Callable[[], None]], at_once: int, is_stopping: Callable[[], bool]) -> None:
        """Ends at the first error or signal, and then hangs up on the rest, which makes vLLM drop them."""
        # Unlike those of concurrent.futures, these threads don't keep the process from exiting.
        with ThreadPool(min(at_once, len(jobs))) as pool, console.counting("waiting for the vLLM server") as show:
            results = pool.imap_unordered(self.retrying, jobs)
            done = 0
            try:
                while done < len(jobs):
                    if is_stopping():
                        raise RunError("sampling was stopped by a signal.")
                    with suppress(multiprocessing.TimeoutError):
                        results.next(timeout=0.2)
                        done += 1
                    show(done)
            except BaseException:
                self._hang_up()
                raise

    def _hang_up(self) -> None:
        self._given_up.set()
        for opened in self._sockets.copy():
            with suppress(OSError):
                opened.shutdown(socket.SHUT_RDWR)


def _message(content: bytes) -> str:
    try:
        text = str(json.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = content.decode(errors="replace")
    return " ".join(text.split())[:500].rstrip(".") + "."
