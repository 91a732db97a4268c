"""What differs between torchrun's releases."""

import signal
from argparse import Namespace
from typing import Any
from unittest import mock

from torch.distributed import run
from torch.distributed.launcher.api import LaunchConfig

# Without --shutdown-timeout, as in torch 2.11, torchrun kills the ranks 30 s after it has passed a signal on.
_HAS_SHUTDOWN_TIMEOUT = hasattr(LaunchConfig, "shutdown_timeout")
DEFAULT_PORT = 29500


def parse(flags: list[str]) -> Namespace:
    """torchrun's flags, --shutdown-timeout among them. `master_port` is None unless one was asked for."""
    parser = run.get_args_parser()
    if parser.get_default("master_port") == DEFAULT_PORT:
        parser.set_defaults(master_port=None)
    if not _HAS_SHUTDOWN_TIMEOUT:
        parser.add_argument("--shutdown-timeout", type=int, default=30)
    return parser.parse_args(flags)


def start(options: Namespace, agent: type) -> None:
    """Run the ranks under a subclass of `LocalElasticAgent`. torchrun has no public way to choose one."""
    if options.master_port is None:
        # One node takes a free port. torch 2.11 would take the same for every run, so that a second can't start.
        is_unplaced = options.rdzv_backend == "static" and not options.rdzv_endpoint
        options.standalone |= is_unplaced and run.parse_min_max_nnodes(options.nnodes)[1] == 1
        options.master_port = DEFAULT_PORT
    if not _HAS_SHUTDOWN_TIMEOUT:
        agent = _waiting(agent, options.shutdown_timeout)
    with mock.patch("torch.distributed.launcher.api.LocalElasticAgent", agent):
        run.run(options)


def _waiting(agent: Any, seconds: int) -> type:
    if seconds < 0:
        raise ValueError(f"shutdown_timeout must be non-negative, got {seconds}")

    class Waiting(agent):  # type: ignore[misc]
        def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM) -> None:
            if self._pcontext:
                self._pcontext.close(death_sig, seconds)
            super()._shutdown(death_sig)

        def _stop_workers(self, worker_group: Any) -> None:
            """After a failure no rank saves, so a frozen one must not hold up the restart for long."""
            super()._shutdown()

    return Waiting
