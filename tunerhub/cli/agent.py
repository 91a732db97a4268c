"""torchrun's agent, which runs one node's ranks, with what it has no public way to do."""

import signal
from collections.abc import Mapping

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from tunerhub import console
from tunerhub.distributed.nodes import SILENCE_SECONDS, Nodes, is_stop
from tunerhub.training.signals import STOP_SIGNALS

# A rank that ends with one of these has given its reason, or was told to stop.
_EXPLAINED = {2, -signal.SIGTERM, *(128 + number for number in STOP_SIGNALS)}


class JobEnded(SignalException):  # type: ignore[misc]
    """Another node has ended the job. As after a signal, torchrun ends the ranks and leaves the rendezvous open."""

    def __init__(self, status: int) -> None:
        super().__init__("another node has ended the job", signal.SIGTERM)
        self.status = status


class Agent(LocalElasticAgent):  # type: ignore[misc]
    """Says when a rank of this node dies, and restarts or ends with the other nodes."""

    least = 1
    """The fewest nodes with which the job goes on."""
    silence = SILENCE_SECONDS
    """How long a restart waits for a node that is silent."""
    _nodes: Nodes | None = None

    def run(self, role: str = "default") -> RunResult:
        try:
            return super().run(role)
        finally:
            if self._nodes:
                self._nodes.close()

    def _invoke_run(self, role: str = "default") -> RunResult:
        try:
            result = super()._invoke_run(role)
        except Exception as error:
            if self._nodes:
                self._leave(self._nodes, error)
            raise
        if self._nodes and result.is_failed():
            self._nodes.leave(exit_status(result.failures))
        return result

    def _leave(self, nodes: Nodes, error: Exception) -> None:
        nodes.leave(128 + error.sigval if isinstance(error, SignalException) else 1)
        if nodes.ending:
            message = f"{nodes.ending.message}, so the job ends on this node too."
            if is_stop(nodes.ending.status):
                console.note(message)
            else:
                console.error(message)
                self._stop_workers(self._worker_group)  # No rank is saving, so none is waited for long.
            raise JobEnded(nodes.ending.status) from error

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, int]:
        if self._nodes and not self._has_numbers:
            self._nodes.close()
            self._nodes = None
        if worker_group.group_world_size > 1 and not self._nodes:
            place = worker_group.group_rank, worker_group.group_world_size
            self._nodes = Nodes(worker_group.store, *place, self.least)
        return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result = super()._monitor_workers(worker_group)
        for rank, failure in sorted(result.failures.items()):
            _say_death(rank, failure.exitcode)
        if result.state == WorkerState.HEALTHY and self._nodes and self._nodes.others_have_restarted():
            self._remaining_restarts -= 1
            self._restart_workers(worker_group)
        return result

    def _restart_workers(self, worker_group: WorkerGroup) -> None:
        if self._nodes and self._has_numbers:
            self._stop_workers(worker_group)
            self._nodes.restart_together(self.silence)
        if self._nodes and self._nodes.ending:
            raise JobEnded(self._nodes.ending.status)
        console.note(f"restarting the ranks. Restarts left after this one: {max(0, self._remaining_restarts)}.")
        super()._restart_workers(worker_group)

    @property
    def _has_numbers(self) -> bool:
        """Otherwise torchrun has all nodes meet again after a failure, and numbers them anew."""
        return self._worker_group.spec.rdzv_handler.get_backend() == "static"


def _say_death(rank: int, status: int) -> None:
    if status < 0 and status != -signal.SIGTERM:
        name = signal.Signals(-status).name
        hint = ", as happens to one that is frozen or out of memory" if name == "SIGKILL" else ""
        console.error(f"rank {rank} was ended by {name}{hint}.")
    elif status not in _EXPLAINED:
        console.error(f"rank {rank} ended with status {status}.")


def exit_status(failures: Mapping[int, ProcessFailure]) -> int:
    """torchrun itself ends the others with SIGTERM once a rank has failed."""
    statuses = [failure.exitcode for failure in failures.values()]
    if any(status < 0 and status != -signal.SIGTERM for status in statuses):
        return 1
    return min((status for status in statuses if status > 0), default=128 + signal.SIGTERM)
