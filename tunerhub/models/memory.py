"""What `micro_batch_tokens: auto` and `gradient_checkpointing: auto` come to, and how much memory was used."""

import resource
import sys
from typing import Any

import psutil
import torch

from tunerhub.config.schema import TrainOptions
from tunerhub.distributed import ranks
from tunerhub.errors import UserError

CPU_TOKENS, ACCELERATOR_TOKENS = 1024, 4096


def token_budget(options: TrainOptions, device_type: str) -> int:
    """This doesn't follow the free memory, because another cut of an update would round differently on resume."""
    if options.micro_batch_tokens != "auto":
        return options.micro_batch_tokens
    return CPU_TOKENS if device_type == "cpu" else ACCELERATOR_TOKENS


def set_recomputation(model: Any, options: TrainOptions, tokens: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Turn gradient checkpointing on or off for passes of up to `tokens` tokens, and say which."""
    wanted = options.gradient_checkpointing
    if wanted == "auto":
        needed = tokens * _activations_per_token(model.config.get_text_config()) * dtype.itemsize
        wanted = model.supports_gradient_checkpointing and any(ranks.gather(needed > _free_bytes(device) / 2))
    if wanted and not model.supports_gradient_checkpointing:
        raise UserError(f"train.gradient_checkpointing is on, but a {model.config.model_type} model can't do that.")
    if wanted:
        model.activation_checkpointing_enable({"use_reentrant": False})
    elif model.is_gradient_checkpointing:
        model.activation_checkpointing_disable()
    return wanted


def peak(device: torch.device) -> int:
    """The accelerator's, where it keeps count; else the process's resident memory."""
    if ask := getattr(torch.get_device_module(device), "max_memory_allocated", None):
        return ask(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _activations_per_token(config: Any) -> int:
    """A rough count of the values that a gated transformer layer keeps for its backward pass."""
    hidden = getattr(config, "hidden_size", 0)
    inner = getattr(config, "intermediate_size", None)
    return getattr(config, "num_hidden_layers", 0) * (
        10 * hidden + 5 * (inner if isinstance(inner, int) else 4 * hidden)
    )


def _free_bytes(device: torch.device) -> int:
    ask = getattr(torch.get_device_module(device), "mem_get_info", None)
    return ask(device)[0] if ask else psutil.virtual_memory().available
