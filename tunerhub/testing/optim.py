"""The contracts of optimizers and schedules."""

import math
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from tunerhub.optim.schedules import Timeline
from tunerhub.testing.bench import Rows, bench
from tunerhub.testing.contract import Contract, Nodes

_RATE = 0.01
_TIMELINES = (Timeline(1), Timeline(7, 2, steps_per_epoch=3), Timeline(40, 4, steps_per_epoch=20))
# Large enough that an 8-bit optimizer quantises its state.
_SHAPE = (80, 64)


def check_optimizer(
    name: str,
    options: Nodes | None = None,
    *,
    model: str | Path | None = None,
    rows: Rows | None = None,
    cfg: Nodes | None = None,
) -> None:
    """It descends at the rate that a schedule sets, is elementwise if it says so, and a resume is exact."""
    contract = Contract("optimizers", name, {"lr": _RATE, **(options or {})})
    # Of very different sizes, so that a statistic over a tensor differs from that over a piece of it.
    start = torch.randn(_SHAPE, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1, _SHAPE[0])[:, None]
    with contract.attempting("stepping"):
        [end] = _descend(contract, [start])
        contract.require(end.norm() < start.norm(), "its steps don't lower the loss of a plain quadratic.")
        [slower] = _descend(contract, [start], factor=0.5)
        contract.require(not torch.equal(end, slower), "it ignores param_groups' lr, through which schedules act.")
        if contract.build().elementwise:
            pieces = _descend(contract, list(start.flatten().tensor_split([7, 1000])))
            contract.require(
                torch.allclose(torch.cat(pieces), end.flatten(), rtol=1e-6, atol=1e-7),
                "it claims to be elementwise, but updates a tensor differently once that is flattened and cut.",
            )
    with bench(contract, {"train.optimizer": contract.node()}, model, rows, cfg) as runs:
        runs.require_exact_resume(runs.train(), "A checkpoint keeps only what is in `state`, under each parameter.")


def _descend(contract: Contract, tensors: list[Tensor], factor: float = 1.0) -> list[Tensor]:
    parameters = [nn.Parameter(tensor.clone()) for tensor in tensors]
    component = contract.build()
    optimizer = component.build(parameters)
    contract.require(isinstance(optimizer, torch.optim.Optimizer), "`build` must return a torch optimizer.")
    held = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    contract.require(sorted(held) == sorted(map(id, parameters)), "it must hold just the parameters that it is given.")
    rates = [group["lr"] for group in optimizer.param_groups]
    contract.require(component.options.lr in rates, f"lr is {component.options.lr}, but its groups have {rates}.")
    for group in optimizer.param_groups:
        group["lr"] *= factor
    for _ in range(4):
        for parameter in parameters:
            parameter.grad = parameter.detach().clone()
        optimizer.step()
    return [parameter.detach() for parameter in parameters]


def check_schedule(name: str, options: Nodes | None = None) -> None:
    """Its factor is a pure function of the step, finite, and above zero, in runs of several lengths."""
    contract = Contract("lr_schedulers", name, options)
    for timeline in _TIMELINES:
        steps = range(1, timeline.total + 1)
        with contract.attempting(f"a run of {timeline.total} steps"):
            schedule, resumed = contract.build(), contract.build()
            schedule.fit(timeline)
            resumed.fit(timeline)
            factors = {step: schedule.factor(step) for step in steps}
            again = {step: schedule.factor(step) for step in reversed(steps)}
            afresh = {step: resumed.factor(step) for step in reversed(steps)}
        for step, factor in factors.items():
            where = f"step {step} of {timeline.total}"
            # The base class lifts what is zero or less to epsilon, which still wastes the step.
            contract.require(sys.float_info.epsilon < factor < math.inf, f"{where} has no finite rate above zero.")
            contract.require(
                factor == again[step] == afresh[step],
                f"the rate of {where} depends on earlier calls, so a resumed run would get another.",
            )
