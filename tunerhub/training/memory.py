"""What `micro_batch_tokens: auto` and `gradient_checkpointing: auto` come to, and how much memory was used."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from tunerhub.config.schema import TrainOptions
from tunerhub.cpu import host
from tunerhub.data.packing import Budget
from tunerhub.data.store import Examples
from tunerhub.distributed import ranks
from tunerhub.errors import UserError
from tunerhub.forward.needs import Needs
from tunerhub.models.placement import free_bytes

# Larger passes than the first are no faster, and are made only to keep a shared prefix together.
CPU_BUDGET = Budget(usual=640, most=2048)
ACCELERATOR_BUDGET = Budget(usual=8192, most=16384)
# The share of the free memory that a pass's tokens may plan on. A host that runs out kills without warning.
CPU_SHARE = 0.25
ACCELERATOR_SHARE = 0.7
# With less room than this many tokens, recomputing in larger passes is the faster way.
FEWEST_TOKENS = 256


class Lengths(NamedTuple):
    """In tokens that must go through the model at once."""

    typical: int
    """Half of all tokens are in examples of at most this length."""
    largest: int

    @classmethod
    def of(cls, train: Examples, *others: Examples) -> Self:
        lengths = np.sort(train.records["length"]).astype(np.int64)
        typical = int(lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)])
        return cls(min(typical, train.largest), max(examples.largest for examples in (train, *others)))


@dataclass(frozen=True)
class Plan:
    budget: Budget
    recompute_above: float
    """A pass of more tokens than this uses gradient checkpointing. 0 is every pass, and infinity none."""
    free: int

    def __str__(self) -> str:
        where = f" in passes of over {self.recompute_above:,}" if self.recompute_above else ""
        how = f", with gradient checkpointing{where}" if self.recompute_above < math.inf else ""
        return f"up to {self.budget.most:,} tokens a pass{how}"


def largest_budget(options: TrainOptions, device_type: str) -> Budget:
    if options.micro_batch_tokens != "auto":
        return Budget(options.micro_batch_tokens, options.micro_batch_tokens)
    return CPU_BUDGET if device_type == "cpu" else ACCELERATOR_BUDGET


def plan_for(
    model: Any,
    device: torch.device,
    options: TrainOptions,
    needs: Needs,
    data: Sequence[Examples],
    reserved: int | None,
) -> Plan:
    """For a loaded model. `reserved` is what training has yet to allocate, or None if the model only scores."""
    lengths = Lengths.of(*data)
    free = min(ranks.gather(free_bytes(model, device))) - (reserved or 0)
    if reserved is None:
        return plan_to_score(options, needs, free, lengths, device.type)
    chosen = plan(options, needs, free, lengths, device.type, model.supports_gradient_checkpointing)
    check_fits(chosen, needs, options, needs.held(lengths.largest), reserved)
    return chosen


def plan_to_score(options: TrainOptions, needs: Needs, free: int, lengths: Lengths, device_type: str) -> Plan:
    """With no backward pass, a layer's activations go as they do under gradient checkpointing."""
    options = options.model_copy(update={"gradient_checkpointing": True})
    return replace(plan(options, needs, free, lengths, device_type, can_recompute=True), recompute_above=math.inf)


def plan(
    options: TrainOptions, needs: Needs, free: int, lengths: Lengths, device_type: str, can_recompute: bool
) -> Plan:
    """`free` is what is left beside the weights, their gradients and the optimizer's state."""
    if options.gradient_checkpointing is True and not can_recompute:
        raise UserError("train.gradient_checkpointing is on, but this model can't do that.")
    share = CPU_SHARE if device_type == "cpu" else ACCELERATOR_SHARE
    budget = largest_budget(options, device_type)
    lengths = Lengths(*map(needs.held, lengths))

    def fits(tokens: int, recompute: bool) -> bool:
        fixed = needs.of(0, recompute)
        return needs.of(tokens, recompute) - fixed <= (free - fixed) * share

    may_choose = options.gradient_checkpointing == "auto" and can_recompute
    usual = max(lengths.typical, min(FEWEST_TOKENS, budget.most, _in_an_update(options, lengths.largest)))
    always = options.gradient_checkpointing is True or (may_choose and not fits(usual, recompute=False))
    # Halving, so that a little more or less free memory seldom changes how a resumed run cuts its updates.
    while options.micro_batch_tokens == "auto" and budget.most > FEWEST_TOKENS and not fits(budget.most, always):
        budget = budget.halved()
    largest = max(lengths.largest, min(budget.most, _in_an_update(options, lengths.largest)))
    if always or not may_choose or fits(largest, recompute=False):
        return Plan(budget, 0 if always else math.inf, free)
    most_that_fit = bisect_left(range(1, largest), True, key=lambda tokens: not fits(tokens, recompute=False))
    return Plan(budget, most_that_fit, free)


def _in_an_update(options: TrainOptions, largest: int) -> int:
    """The most tokens. A `pack_length` is a number by now."""
    return options.batch_size * max(largest, int(options.pack_length or 0))


def check_fits(chosen: Plan, needs: Needs, options: TrainOptions, largest: int, state: int) -> None:
    """For an unusual architecture the estimate may be a third too high, and a run that could fit is not refused."""
    asked = min(chosen.budget.most, _in_an_update(options, largest)) if options.micro_batch_tokens != "auto" else 0
    tokens = max(largest, asked)
    needed = needs.of(tokens, tokens > chosen.recompute_above)
    if needed * 0.66 <= chosen.free:
        return
    ways = ["lower train.micro_batch_tokens" if tokens > largest else "lower preprocessor.sequence_length"]
    if options.gradient_checkpointing is False:
        ways.append("set train.gradient_checkpointing=auto")
    ways.append("use tuner.type=lora or qlora" if state > needed else "use tuner.type=qlora")
    ways.append("spread the model with train.hooks.fsdp or deepspeed")
    raise UserError(
        f"this run doesn't fit: {(chosen.free + state) / 1e9:.1f} GB are free beside the weights, but gradients and "
        f"optimizer take about {state / 1e9:.1f} GB, and a pass of {tokens:,} tokens {needed / 1e9:.1f} GB. "
        f"To make it fit, {', or '.join(ways)}. `tunerhub plan`, with the same arguments, finds settings that do."
    )


def peak(device: torch.device) -> int:
    """The accelerator's, where it keeps count; else the process's resident memory."""
    module = torch.get_device_module(device)
    return module.max_memory_allocated(device) if hasattr(module, "max_memory_allocated") else host.peak_bytes()
