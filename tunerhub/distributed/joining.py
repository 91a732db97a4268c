"""Finding the other processes that a launcher started. All waiting is by polling, since torch's ignores signals."""

import datetime
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import psutil
import torch
from torch import distributed

from tunerhub import console
from tunerhub.distributed import launchers
from tunerhub.errors import RunError, UserError, some

JOIN_SECONDS = 900.0
REMIND_SECONDS = 60.0
# Ranks come up this far apart when nothing is wrong.
QUIET_SECONDS = 10.0


def node() -> tuple[str, str | None]:
    """Equal for the ranks of one node. The second part is torchrun's or DeepSpeed's number for it."""
    return socket.gethostname(), os.environ.get("GROUP_RANK") or os.environ.get("CROSS_RANK")


@dataclass(frozen=True)
class Meeting:
    """Where the nodes or the ranks of a run find each other. Number 0 is the host."""

    kind: str
    """`node` or `rank`."""
    number: int
    size: int
    address: str
    port: int
    quiet_seconds: float = QUIET_SECONDS
    limit: float = JOIN_SECONDS

    def attend(self, serve: bool) -> tuple[distributed.Store, str]:
        """Once all have come: their store, and a prefix for keys that only this start of the processes uses."""
        try:
            store = self._open(serve)
            return store, self._lead(store) if self.number == 0 else self._follow(store)
        except distributed.DistError as error:
            reason = str(error).splitlines()[0]
            raise RunError(f"{self.kind} {self.number} could not join the others at {self.where}: {reason}") from error

    @property
    def where(self) -> str:
        return f"{self.address}:{self.port}"

    def _open(self, serve: bool) -> distributed.Store:
        timeout = datetime.timedelta(seconds=self.limit)
        if serve:  # As one of several tenants, it shares its server with a store that torch opens on the same port.
            store = distributed.TCPStore("127.0.0.1", self.port, None, True, timeout, False, multi_tenant=True)
        self._wait(lambda: [] if self._answers() else [0], pause=0.2)
        return store if serve else distributed.TCPStore(self.address, self.port, timeout=timeout)

    def _answers(self) -> bool:
        try:
            socket.create_connection((self.address, self.port), timeout=2).close()
        except OSError:
            return False
        return True

    def _lead(self, store: distributed.Store) -> str:
        """torchrun keeps its store over a restart, with the addresses of dead processes, and each node counts its own
        restarts. So the host picks a new prefix, and hands it to whoever last called under each number."""
        prefix = uuid.uuid4().hex
        absent = set(range(1, self.size))

        def call_roll() -> list[int]:
            for number in sorted(absent):
                key = f"tunerhub/{self.kind}/{number}"
                if store.check([f"{prefix}/joined/{number}"]):
                    absent.remove(number)
                elif store.check([key]):
                    store.set(f"tunerhub/answer/{store.get(key).decode()}", prefix)
            store.set(f"{prefix}/absent", " ".join(map(str, sorted(absent))))
            return sorted(absent)

        self._wait(call_roll)
        return prefix

    def _follow(self, store: distributed.Store) -> str:
        caller = uuid.uuid4().hex
        answer = f"tunerhub/answer/{caller}"
        prefix = ""
        store.set(f"tunerhub/{self.kind}/{self.number}", caller)

        def absent() -> list[int]:
            nonlocal prefix
            if not store.check([answer]):
                return [0]
            prefix = store.get(answer).decode()
            store.set(f"{prefix}/joined/{self.number}", "")
            listed = store.get(f"{prefix}/absent").split() if store.check([f"{prefix}/absent"]) else [b"0"]
            return [0 if int(number) == self.number else int(number) for number in listed]

        self._wait(absent)
        return prefix

    def _wait(self, absent: Callable[[], Iterable[int]], pause: float = 0.02) -> None:
        started = time.monotonic()
        say_at = self.quiet_seconds
        while numbers := sorted(absent()):
            waited = time.monotonic() - started
            whom = (
                "its own address to answer" if self.number in numbers else f"{self.kind} {some(map(str, numbers), 8)}"
            )
            if waited > self.limit:
                raise RunError(
                    f"{self.kind} {self.number} waited {self.limit:g} s for {whom} at {self.where}. Start each "
                    f"{self.kind} with that address and port, and a number of its own from 0 to {self.size - 1}."
                )
            if waited >= say_at:
                console.note(
                    f"{self.kind} {self.number} is waiting for {whom} at {self.where}, for up to {self.limit:g} s."
                )
                say_at = waited + REMIND_SECONDS
            time.sleep(pause)


def connect(rank: int, size: int) -> tuple[distributed.Store, str]:
    """The launcher's store, and a prefix for keys that only this start of the processes uses."""
    port = os.environ["MASTER_PORT"]
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"MASTER_PORT is {port}, but a port is a number from 1 to 65535.")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))  # Libraries and hooks know only these names.
    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    meeting = Meeting("rank", rank, size, os.environ["MASTER_ADDR"], int(port))
    store, prefix = meeting.attend(serve=rank == 0 and not launcher_serves)
    _place_on_node(store, prefix, rank, size)
    _choose_interface(size)
    return store, prefix


def _place_on_node(store: distributed.Store, prefix: str, rank: int, size: int) -> None:
    """Where the launcher doesn't say which ranks share a node, the ranks tell each other."""
    store.set(f"{prefix}/node/{rank}", repr(node()))
    if os.environ.get("LOCAL_RANK") and os.environ.get("LOCAL_WORLD_SIZE"):
        return
    nodes = store.multi_get([f"{prefix}/node/{other}" for other in range(size)])
    local = launchers.local_rank(rank)
    if local is None:
        local = nodes[:rank].count(nodes[rank])
    # A scheduler may show each task only the devices that are its own.
    devices = 0 if os.environ.get("LOCAL_RANK") else torch.accelerator.device_count()
    if devices:
        local %= devices
    os.environ.update(LOCAL_RANK=str(local))
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(nodes.count(nodes[rank])))


def _choose_interface(size: int) -> None:
    """gloo offers the address of the host's name, which is often loopback. Offer the one that reaches the master."""
    try:
        one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        family, *_, address = socket.getaddrinfo("127.0.0.1" if one_node else os.environ["MASTER_ADDR"], 9)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # This sends nothing.
            local_address = probe.getsockname()[0]
    except OSError:
        return
    if one_node or not (local_address.startswith("127.") or local_address == "::1"):
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == local_address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
