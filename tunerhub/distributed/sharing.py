"""Work that the ranks share out, such as the files of a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, distributed

from tunerhub.distributed import ranks
from tunerhub.errors import RunError, UserError

Value = TypeVar("Value")


def on_each(work: Callable[[], Value], names_rank: bool = True) -> list[Value]:
    """Every rank's result, by rank. If some fail, all raise the first one's error, which may say whose it is."""
    if ranks.size() == 1:
        return [work()]
    outcome: Value | UserError | RunError
    try:
        outcome = work()
    except (UserError, RunError) as error:
        outcome = error
    results = []
    for rank, theirs in enumerate(ranks.gather(outcome)):
        if isinstance(theirs, UserError | RunError):
            kind = UserError if isinstance(theirs, UserError) else RunError
            raise ranks.on_all(kind(f"rank {rank}: {theirs}") if rank and names_rank else theirs)
        results.append(theirs)
    return results


def deal(sizes: Mapping[str, int], among: Callable[[str], Sequence[int]] | None = None) -> dict[str, int]:
    """A rank for each name, so that their sizes add up about evenly. `among` gives the ranks that may have a name."""
    loads = [0] * ranks.size()
    choices = {name: among(name) if among else range(len(loads)) for name in sizes}
    dealt = {}
    for name in sorted(sizes, key=lambda name: (len(choices[name]), -sizes[name], name)):
        dealt[name] = min(choices[name], key=loads.__getitem__)
        loads[dealt[name]] += sizes[name]
    return dealt


def swap(given: Tensor, to: int, taken: Tensor, source: int) -> None:
    """Send one tensor on the host while another arrives. An empty one is neither sent nor waited for."""
    group = ranks.group_for(torch.device("cpu"))
    arriving = distributed.irecv(taken, source, group) if taken.numel() else None
    leaving = distributed.isend(given, to, group) if given.numel() else None
    for request in filter(None, (arriving, leaving)):
        request.wait()


def spread(tensor: Tensor, source: int) -> None:
    """Give every rank the values that one has in this tensor."""
    if ranks.size() == 1 or not tensor.numel():
        return
    dense = tensor.contiguous()
    distributed.broadcast(dense.view(-1).view(torch.uint8), source, ranks.group_for(tensor.device))
    if dense is not tensor:
        tensor.copy_(dense)
