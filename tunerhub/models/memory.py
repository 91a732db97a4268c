"""What `micro_batch_tokens: auto` and `gradient_checkpointing: auto` come to, and how much memory was used."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from tunerhub.compat.transformers import disable_checkpointing, enable_checkpointing, is_checkpointing
from tunerhub.config.schema import TrainOptions
from tunerhub.data.packing import Budget
from tunerhub.distributed import ranks
from tunerhub.errors import UserError
from tunerhub.models import head, host
from tunerhub.models.scorer import Route
from tunerhub.preprocessors import embeddings

# Larger passes than the first are no faster, and are made only to keep a shared prefix together.
CPU_BUDGET, ACCELERATOR_BUDGET = Budget(usual=640, most=2048), Budget(usual=8192, most=16384)
# The share of the free memory that a pass may plan on. A host that runs out kills without warning.
CPU_SHARE, ACCELERATOR_SHARE = 0.25, 0.7
# With less room than this many tokens, recomputing in larger passes is the faster way.
FEWEST_TOKENS = 256


@dataclass(frozen=True)
class Needs:
    """An estimate of what a pass takes, in bytes."""

    fixed: int
    per_token: int
    per_token_recomputing: int

    def of(self, tokens: int, recompute: bool) -> int:
        return self.fixed + tokens * (self.per_token_recomputing if recompute else self.per_token)


@dataclass(frozen=True)
class Plan:
    budget: Budget
    recompute: bool
    free: int

    def __str__(self) -> str:
        how = ", with gradient checkpointing" if self.recompute else ""
        return f"up to {self.budget.most:,} tokens a pass{how} ({self.free / 1e9:.1f} GB free)"


def largest_budget(options: TrainOptions, device_type: str) -> Budget:
    if (asked := options.micro_batch_tokens) != "auto":
        return Budget(asked, asked)
    return CPU_BUDGET if device_type == "cpu" else ACCELERATOR_BUDGET


def estimate(model: Any, route: Route, dtype: torch.dtype, device: torch.device, longest: int) -> Needs:
    """For a gated transformer. tests/models/test_large.py holds it to what traced 7B and 70B models keep."""
    config = model.config.get_text_config()
    hidden, layers = getattr(config, "hidden_size", 0), getattr(config, "num_hidden_layers", 0)
    layers *= 2 if model.config.is_encoder_decoder else 1
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden
    experts = getattr(config, "num_experts_per_tok", None)
    inner *= experts if isinstance(experts, int) else 1
    # Norms keep their inputs in fp32, whatever the precision.
    whole = (8 * hidden + 4 * inner) * dtype.itemsize + 2 * hidden * 4
    kept = whole - (2 * inner + hidden) * dtype.itemsize if route.lean and not experts else whole
    spelt_out = getattr(config, "attn_logit_softcapping", None) or (
        not route.packed and config._attn_implementation == "eager"
    )
    scores = getattr(config, "num_attention_heads", 0) * longest * 8 if spelt_out else 0
    logits = embeddings.size(model) * 4 * 3
    working = 2 * (whole + scores) + (0 if route.head else logits)
    fixed = head.chunk_logits(device) * 4 * 4 if route.head else 0
    return Needs(fixed, layers * (kept + scores) + working, layers * hidden * dtype.itemsize + working)


def plan(options: TrainOptions, needs: Needs, free: int, longest: int, device_type: str, can_recompute: bool) -> Plan:
    """`free` is what is left beside the weights, their gradients and the optimizer's state."""
    room = free * (CPU_SHARE if device_type == "cpu" else ACCELERATOR_SHARE)
    budget, automatic = largest_budget(options, device_type), options.micro_batch_tokens == "auto"
    least = max(longest, min(FEWEST_TOKENS if automatic else budget.most, options.batch_size * longest))
    recompute = options.gradient_checkpointing
    if recompute == "auto":
        recompute = can_recompute and needs.of(least, recompute=False) - needs.fixed > room
    # Halving, so that a little more or less free memory seldom changes how a resumed run cuts its updates.
    while automatic and budget.most > FEWEST_TOKENS and needs.of(budget.most, recompute) - needs.fixed > room:
        budget = budget.halved()
    return Plan(budget, recompute, free)


def check_fits(chosen: Plan, needs: Needs, options: TrainOptions, longest: int, state: int) -> None:
    """The estimate may be a third too high, and a run that could fit is not refused."""
    tokens = max(
        longest, min(chosen.budget.most, options.batch_size * longest) if options.micro_batch_tokens != "auto" else 0
    )
    if (needed := needs.of(tokens, chosen.recompute)) * 0.66 <= chosen.free:
        return
    ways = [
        *(["lower train.micro_batch_tokens"] if tokens > longest else ["lower preprocessor.sequence_length"]),
        *(["set train.gradient_checkpointing=auto"] if options.gradient_checkpointing is False else []),
        "use tuner.type=lora or qlora" if state > needed else "use tuner.type=qlora",
        "spread the model with train.hooks.deepspeed",
    ]
    raise UserError(
        f"this run doesn't fit: {(chosen.free + state) / 1e9:.1f} GB are free beside the weights, but gradients and "
        f"optimizer take about {state / 1e9:.1f} GB, and a pass of {tokens:,} tokens {needed / 1e9:.1f} GB. "
        f"To make it fit, {', or '.join(ways)}."
    )


def set_recomputation(model: Any, wanted: bool) -> None:
    if wanted and not model.supports_gradient_checkpointing:
        raise UserError(f"train.gradient_checkpointing is on, but a {model.config.model_type} model can't do that.")
    if wanted:
        enable_checkpointing(model)
    elif is_checkpointing(model):
        disable_checkpointing(model)


def free_bytes(model: Any, device: torch.device) -> int:
    """The least that any rank has. A model that is spread over devices has the room of them all."""
    if ask := getattr(module := torch.get_device_module(device), "mem_get_info", None):
        devices = {one.device for one in model.parameters() if one.device.type == device.type} or {device}
        free = sum(ask(one)[0] + module.memory_reserved(one) - module.memory_allocated(one) for one in devices)
    else:
        free = host.free_bytes() // (int(os.environ.get("LOCAL_WORLD_SIZE") or 1) if ranks.size() > 1 else 1)
    return min(ranks.gather(free))


def peak(device: torch.device) -> int:
    """The accelerator's, where it keeps count; else the process's resident memory."""
    if ask := getattr(torch.get_device_module(device), "max_memory_allocated", None):
        return ask(device)
    return host.peak_bytes()
