"""The device and the precision that `auto` comes to, and how a model is to be loaded."""

from dataclasses import dataclass
from typing import Any

import torch
from accelerate import PartialState
from numpy.typing import NDArray

from tunerhub.distributed import ranks
from tunerhub.errors import UserError, cause

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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


def choose_device(name: str) -> torch.device:
    if name == "auto" and ranks.size() == 1:
        return PartialState().device
    try:
        device = torch.device(name) if ranks.size() == 1 else _of_this_rank(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"train.device = {name!r} can't be used here ({cause(error)}).") from error
    return device


def _of_this_rank(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = (accelerator or torch.device("cpu")) if name == "auto" else torch.device(name)
    if device.type == "cpu":
        return device
    if device.index is not None:
        raise UserError(f"train.device = {name!r} would put all ranks on one device. Write {device.type}.")
    count = torch.accelerator.device_count()
    if (index := ranks.local_rank()) >= count:
        raise UserError(f"this node has {count} devices, too few for its processes. Lower --nproc-per-node.")
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def sent(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Values from the host, on a device. A blocking copy would wait for all that the device has yet to do."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError)


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a weight's own shape is (0,)."""
    return getattr(tensor, "ds_shape", tensor.shape)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type == "cpu":
        return torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return torch.bfloat16 if supported and supported() else torch.float16


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    low = dtype != torch.float32
    return torch.autocast(device.type, dtype=dtype if low else None, enabled=low)
