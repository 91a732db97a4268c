"""Who the other ranks are, and the few things that they tell each other apart from gradients."""

import atexit
import datetime
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from tunerhub import console
from tunerhub.distributed import joining, launchers
from tunerhub.distributed.watchdog import Failure, Watchdog
from tunerhub.errors import RunError, Stopped, UserError, cause

Value = TypeVar("Value")
Error = TypeVar("Error", bound=Exception)

# Outside a step a rank may wait as long as another takes to load or save. The watchdog notices a dead one.
_UNTIMED = datetime.timedelta(days=7)
_LOST_CONTACT = re.compile(r"third_party/gloo|gloo/transport|NCCL")


@dataclass
class _World:
    rank: int
    size: int
    control: Any
    """A gloo group, which needs no accelerator and never queues behind one's work."""
    watchdog: Watchdog
    depth: int = 0
    broken: bool = False
    patience: datetime.timedelta = _UNTIMED


_world: _World | None = None


def rank() -> int:
    return _world.rank if _world else 0


def size() -> int:
    return _world.size if _world else 1


def is_main() -> bool:
    return rank() == 0


def local_rank() -> int:
    given = launchers.local_rank(_world.rank) if _world else None
    return given or 0


def group_for(device: torch.device) -> Any:
    return _world.control if _world and device.type == "cpu" else None


def gather(value: Value) -> list[Value]:
    """Every rank's value, by rank."""
    if _world is None:
        return [value]
    values: list[Any] = [None] * _world.size
    distributed.all_gather_object(values, value, _world.control)
    return values


def on_main(work: Callable[[], Value]) -> Value:
    """Do something on rank 0 alone. Every rank gets its result, or its error."""
    if _world is None or not _world.depth:
        return work()
    outcome: list[Any] = [None, None]
    if is_main():
        try:
            outcome[0] = work()
        except (UserError, RunError) as error:
            outcome[1] = error
    distributed.broadcast_object_list(outcome, 0, _world.control)
    if outcome[1]:
        raise on_all(outcome[1])
    return outcome[0]


def on_all(error: Error) -> Error:
    """Marks an error that every rank raises at the same point, so that they can still do something together."""
    vars(error)["is_on_all_ranks"] = True
    return error


def is_on_all(error: Exception) -> bool:
    return size() == 1 or "is_on_all_ranks" in vars(error)


@contextmanager
def alone() -> Iterator[None]:
    """Within the block this rank acts as a single process would. For work that the others only wait for."""
    global _world
    world, _world = _world, None
    try:
        yield
    finally:
        _world = world


@contextmanager
def together() -> Iterator[None]:
    """Work that all ranks do. If one of them fails, dies or is cut off, all end with the reason."""
    world = _world or _join()
    if world is None or world.depth:
        yield
        return
    world.depth += 1
    world.watchdog.watch(True)
    try:
        with reporting():
            yield
            gather(None)  # A rank that left early would look dead.
    except (KeyboardInterrupt, Stopped) as stop:
        status = int(stop.code or 0) if isinstance(stop, Stopped) else 130
        world.watchdog.report(Failure(f"rank {world.rank} was stopped by signal {status - 128}.", status))
        raise
    finally:
        world.watchdog.watch(False)
        world.depth -= 1


@contextmanager
def reporting() -> Iterator[None]:
    """Tell the other ranks of an error in the block at once, or if it is their doing, raise their reason."""
    try:
        yield
    except Exception as error:
        if _world is None or _world.watchdog.noticed:
            raise
        shared = _shared(_world, error)
        if shared is error:
            raise
        raise shared from error


def owes_reason() -> bool:
    """Whether an error is ending the ranks, and this one is to say which."""
    failure = _world.watchdog.failure() if _world else None
    return bool(_world and failure and failure.status < 128 and _world.watchdog.should_say())


def set_timeout(seconds: float) -> None:
    if _world:
        _world.watchdog.timeout = seconds


@contextmanager
def training(say: Callable[[], None]) -> Iterator[None]:
    """Within the block a rank's silence is held to the timeout. `say` runs first if this process has to be ended."""
    if _world:
        _world.watchdog.last_words = say
    try:
        yield
    finally:
        if _world:
            _world.watchdog.last_words = None


@contextmanager
def timed(on: bool = True) -> Iterator[None]:
    """Within the block, waiting for another rank is limited to the timeout; or with `on` false, it isn't."""
    if _world is None:
        yield
        return
    before = _world.patience
    watchdog = _world.watchdog
    _set_patience(_world, datetime.timedelta(seconds=watchdog.timeout - watchdog.grace / 2) if on else _UNTIMED)
    try:
        yield
    finally:
        _set_patience(_world, before)


def start_backend(store: distributed.Store, rank: int, size: int) -> None:
    """torch's default group, on the accelerator's own back end."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backend = distributed.Backend.default_device_backend_map.get(accelerator.type if accelerator else "cpu", "gloo")
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_UNTIMED)
    atexit.register(_leave)


def adopt_groups() -> None:
    """Groups that a library has just made wait as long as the others, in place of torch's default."""
    if _world:
        _set_patience(_world, _world.patience)


def _join() -> _World | None:
    global _world
    rank, size = launchers.identity()
    if size == 1:
        return None
    store, prefix = joining.connect(rank, size)
    if not distributed.is_initialized():
        start_backend(distributed.PrefixStore(prefix, store), rank, size)
    _world = _World(rank, size, distributed.new_group(backend="gloo", timeout=_UNTIMED), Watchdog(prefix, rank, size))
    atexit.register(_world.watchdog.close)
    console.stderr.quiet = rank != 0
    return _world


def _leave() -> None:
    if _world and _world.broken:  # torch would wait for the ranks that are gone.
        sys.stdout.flush()
        os._exit(1)
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _set_patience(world: _World, patience: datetime.timedelta) -> None:
    """There is no public way to reach the groups that libraries make, and they give them no timeout of ours."""
    world.patience = patience
    for group in list(distributed.distributed_c10d._world.pg_map):
        distributed.distributed_c10d._set_pg_timeout(patience, group)


def _shared(world: _World, error: Exception) -> Exception:
    """What to raise for an error here, once the others have heard of it or this rank has heard their reason."""
    watchdog = world.watchdog
    is_ours = isinstance(error, UserError | RunError)
    is_lost = _is_lost_contact(error)
    failure = Failure(_reason(world, error), 2 if isinstance(error, UserError) else 1)
    watchdog.noticed = True
    # A mistake in the config is every rank's, and is best reported as rank 0's.
    waits_for_others = is_lost or (is_ours and world.rank != 0)
    first = watchdog.failure(wait=watchdog.grace / 3 if waits_for_others else 0) or watchdog.report(failure)
    console.errors.quiet = not watchdog.should_say()
    world.broken = is_lost and first.status != 2
    if not (is_ours or is_lost) or first.message == str(error):
        return error
    return UserError(first.message) if first.status == 2 else RunError(first.message)


def _is_lost_contact(error: Exception) -> bool:
    names_backend = type(error) is RuntimeError and bool(_LOST_CONTACT.search(str(error)))
    return names_backend or isinstance(error, distributed.DistError)


def _reason(world: _World, error: Exception) -> str:
    """What the other ranks are told."""
    if isinstance(error, UserError | RunError):
        return f"rank {world.rank}: {error}" if world.rank else str(error)
    if not _is_lost_contact(error):
        return f"rank {world.rank}: {cause(error)}"
    if re.search("time(d )?out", str(error), re.IGNORECASE):
        timeout = world.watchdog.timeout
        return f"rank {world.rank} gave up waiting for another rank in a step: train.timeout = {timeout:g} s."
    detail = re.sub(r"\[/\S+\] |\. This is typically.*", "", cause(error))
    return f"rank {world.rank} lost contact with another rank, which may have died or been cut off ({detail})."
