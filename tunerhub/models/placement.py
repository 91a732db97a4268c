"""The device and the precision that `auto` comes to, and how a model is to be loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import PartialState
from numpy.typing import NDArray

from tunerhub.cpu import host, products
from tunerhub.distributed import ranks
from tunerhub.errors import RunError, UserError, cause
from tunerhub.models import gpus, overflow

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# What a failed allocation says where it is a plain RuntimeError. None of them leaves the device unusable.
_SHORTAGES = (
    *("MPS backend out of memory", "Invalid buffer size"),
    *("CUDA error: out of memory", "CUDA driver error: out of memory", "HIP error: out of memory"),
    *("BLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"),
)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    """That of the weights as loaded. Trainable weights are raised to fp32 afterwards."""
    quantization: Any = None
    """A transformers quantization config."""
    partitioned: bool = False
    """ZeRO-3 cuts each weight up inside `from_pretrained`, which then takes no device map."""
    trains_base: bool = False
    """The loaded weights themselves will train, so a family may fold nothing into them."""


def offered_device() -> torch.device:
    """The kind of device that torch has here, untried. For what only plans, and must not fail for a GPU's sake."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_device(name: str) -> torch.device:
    """A device that has been seen to compute. `auto` is the CPU only where no GPU is meant for this process."""
    try:
        device = _of_this_rank(name) if ranks.size() > 1 else _of_one_process(name)
        torch.ones(1, device=device).add(1).item()  # Zeros would need no kernel.
    except (RuntimeError, AssertionError, ImportError) as error:
        if name == "auto":
            raise _no_gpu(gpus.why_failing(offered_device(), error)) from error
        raise UserError(f"train.device = {name!r} can't be used here ({cause(error)}).") from error
    reason = gpus.why_unused() if name == "auto" and device.type == "cpu" else None
    if reason:
        raise _no_gpu(reason)
    if device.type == "cpu":
        products.keep_few_kernels()
    return device


def _no_gpu(reason: str) -> UserError:
    return UserError(f"train.device = 'auto': {reason}, or set train.device=cpu to do without the GPU.")


def _of_one_process(name: str) -> torch.device:
    return PartialState().device if name == "auto" else torch.device(name)


def _of_this_rank(name: str) -> torch.device:
    device = offered_device() if name == "auto" else torch.device(name)
    if device.type == "cpu":
        return device
    if device.index is not None:
        raise UserError(f"train.device = {name!r} would put all ranks on one device. Write {device.type}.")
    count = torch.accelerator.device_count()
    index = ranks.local_rank()
    if index >= count:
        raise UserError(f"this node has {count} devices, too few for its processes. Lower --nproc-per-node.")
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def sent(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Values from the host, on a device. A blocking copy would wait for all that the device has yet to do.

    CUDA has taken the values by the time the call returns. MPS reads them later, when they may have been freed.
    """
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def computed_in(device: torch.device) -> torch.dtype:
    """The precision of the autocast that is on, if any."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device refused an allocation, so that a smaller try may succeed."""
    is_torchs = isinstance(error, RuntimeError) and not isinstance(error, RunError)  # Ours may quote one.
    return isinstance(error, torch.OutOfMemoryError) or (is_torchs and any(text in str(error) for text in _SHORTAGES))


def device_memory(device: torch.device) -> tuple[int, int] | None:
    """An accelerator's free and total bytes, where it tells. What torch has reserved but not allocated is free."""
    module = torch.get_device_module(device)
    if device.type == "mps":
        total, used = module.recommended_max_memory(), module.current_allocated_memory()
        # The memory is the host's, so other programs take from it too.
        return max(0, min(total - used, host.free_bytes() + module.driver_allocated_memory() - used)), total
    if not hasattr(module, "mem_get_info"):
        return None
    try:
        free, total = module.mem_get_info(device)
    except RuntimeError:
        if device.type != "xpu":
            raise
        total = module.get_device_properties(device).total_memory  # Some of Intel's drivers can't tell what is free.
        free = total - module.memory_reserved(device)
    return free + module.memory_reserved(device) - module.memory_allocated(device), total


def free_bytes(model: Any, device: torch.device) -> int:
    """This rank's. A model that is spread over devices has the room of them all."""
    devices = {weight.device for weight in model.parameters() if weight.device.type == device.type} or {device}
    known = list(filter(None, map(device_memory, devices)))
    if known:
        return sum(device_free for device_free, _ in known)
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1) if ranks.size() > 1 else 1
    return host.free_bytes() // ranks_here


def choose_dtype(name: str, device: torch.device, config: Mapping[str, Any]) -> torch.dtype:
    """`config` is the model's config.json. Other models that overflow in fp16 show it as they are loaded."""
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":
        return torch.float32
    if _has_bf16(device):
        return torch.bfloat16
    return torch.float32 if overflow.is_expected(config) else torch.float16


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        # torch's own test is of the current card. One that is absent, and only planned for, counts as a recent one.
        is_nvidias = torch.cuda.is_available() and not torch.version.hip
        return not is_nvidias or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return bool(supported and supported())


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    is_16_bit = dtype != torch.float32
    return torch.autocast(device.type, dtype=dtype if is_16_bit else None, enabled=is_16_bit)
