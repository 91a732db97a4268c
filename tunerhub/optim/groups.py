"""An optimizer's groups: weights that train at another rate, or without weight decay."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from tunerhub.config.schema import TrainOptions
from tunerhub.errors import UserError
from tunerhub.optim.optimizers import Optimizer

_NORM_OR_BIAS = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


class Group(NamedTuple):
    rate_multiple: float = 1.0
    is_undecayed: bool = False


def spares_norms_and_biases(options: TrainOptions) -> bool:
    return not options.decay_norms_and_biases and bool(getattr(options.optimizer.options, "weight_decay", 0))


def norms_and_biases(model: nn.Module) -> set[nn.Parameter]:
    """By the rule of transformers' Trainer, which goes by names, since most models have norms of their own class."""
    named = {weight for name, weight in model.named_parameters() if _NORM_OR_BIAS.search(name)}
    return named.union(*(module.parameters() for module in model.modules() if isinstance(module, nn.LayerNorm)))


def check(options: TrainOptions) -> None:
    """A plugin's optimizer that keeps its weight decay elsewhere would go on decaying all weights."""
    if not spares_norms_and_biases(options):
        return
    built = options.optimizer.build().build([nn.Parameter(torch.zeros(2, 2))])
    if any("weight_decay" not in group for group in built.param_groups):
        raise UserError(
            f"train.decay_norms_and_biases is false, but train.optimizer.type = {options.optimizer.name!r} has no "
            "`weight_decay` in its parameter groups. Set that to true, or train.optimizer.weight_decay to 0."
        )


def build(optimizer: Optimizer, groups: Mapping[Group, list[nn.Parameter]]) -> torch.optim.Optimizer:
    """The first group has the plain rate, if any has."""
    first, *others = sorted(groups, key=lambda group: (group.rate_multiple != 1, group.is_undecayed))
    built = optimizer.build(groups[first])
    rate = built.param_groups[0]["lr"]
    for own in built.param_groups:  # A plugin may make several of its own.
        own.update(_options(first, own["lr"]))
    for group in others:
        built.add_param_group({"params": groups[group], **_options(group, rate)})
    return built


def _options(group: Group, rate: float) -> dict[str, float]:
    return {"lr": rate * group.rate_multiple} | ({"weight_decay": 0.0} if group.is_undecayed else {})
