"""The contract of hooks."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, get_args
from unittest import mock

from tunerhub.errors import UserError
from tunerhub.testing.bench import Bench, Rows, Trace, bench, gap
from tunerhub.testing.contract import Contract, Nodes
from tunerhub.training.hook import Hook, Phase
from tunerhub.training.run import Event

_KEY = "checked"
_COLLECTIVE = ("answer", "evaluate", "stop", "save_checkpoint")
_STATE = "`state_dict` must give all that the hook remembers, and `load_state_dict` take it back."

Calls = list[tuple[int, str]]


def check_hook(
    name: str,
    options: Nodes | None = None,
    *,
    model: str | Path | None = None,
    rows: Rows | None = None,
    cfg: Nodes | None = None,
) -> None:
    """It leaves the updates alone, resumes with its state, hides no failure, and behaves on other ranks.

    The runs have four steps and validation data. Choose options under which the hook acts within them.
    """
    contract = Contract("hooks", name, options)
    if not issubclass(contract.component, Hook):
        raise UserError(f"{name!r} names the run's engine, and hears no events. `tunerhub doctor` checks engines.")
    phase = contract.component.phase
    contract.require(phase in get_args(Phase), f"its phase is {phase!r}, not one of {', '.join(get_args(Phase))}.")
    with bench(contract, {}, model, rows, cfg) as runs:
        runs.validates = True
        without = runs.train()
        runs.layers.append({f"train.hooks.{_KEY}": contract.node()})
        with _on_rank(contract, main=True) as calls:
            whole = runs.train()
        same = not gap(whole.last, without.weights[whole.steps])
        contract.require(same, "the weights differ from those of a run without it. A hook never does the update.")
        state = _state(whole)
        contract.require(json.loads(json.dumps(state)) == state, f"its state does not survive JSON: {state!r}.")
        resumed = _state(runs.require_exact_resume(whole, _STATE))
        contract.require(resumed == state, f"its last state is {state!r}, but {resumed!r} if resumed. {_STATE}")
        runs.train(crash_at=0)
        _check_other_rank(runs, calls, without)


def _check_other_rank(runs: Bench, on_main: Calls, without: Trace) -> None:
    with _on_rank(runs.contract, main=False) as calls:
        other = runs.train()
    for call in (*on_main, *calls):
        step, method = call
        runs.contract.require(
            on_main.count(call) == calls.count(call),
            f"at step {step} it calls run.{method} on some ranks only, so the others would wait for ever.",
        )
    written = sorted(_names(other) - _names(without))
    runs.contract.require(not written, f"it writes {', '.join(written)} where run.is_main is false.")


def _state(trace: Trace) -> dict[str, Any]:
    return trace.run.hooks[_KEY].state_dict()


def _names(trace: Trace) -> set[str]:
    return {path.name for path in trace.run.work_dir.iterdir()}


class _RankView:
    """A run as one rank's hook sees it, noting the requests that all ranks must make together."""

    def __init__(self, run: Any, main: bool, calls: Calls) -> None:
        vars(self).update(_run=run, _calls=calls, is_main=main)

    def __getattr__(self, name: str) -> Any:
        if name in _COLLECTIVE:
            self._calls.append((self._run.step, name))
        return getattr(self._run, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._run, name, value)


@contextmanager
def _on_rank(contract: Contract, main: bool) -> Iterator[Calls]:
    calls: Calls = []

    def wrapped(event: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def call(hook: Any, run: Any) -> None:
            ours = hook is run.hooks[_KEY] and not isinstance(run, _RankView)
            event(hook, _RankView(run, main, calls) if ours else run)

        return call

    with ExitStack() as stack:
        for name in get_args(Event):
            stack.enter_context(mock.patch.object(contract.component, name, wrapped(getattr(contract.component, name))))
        yield calls
