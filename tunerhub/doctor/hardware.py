"""What torch says of the devices, and of what they can do."""

import platform
from contextlib import suppress
from typing import Any

import psutil
import torch


def versions() -> dict[str, str | None]:
    nccl = None
    with suppress(AttributeError, RuntimeError):  # A build without NCCL lacks the function behind this.
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return {"torch": str(torch.__version__), "cuda": torch.version.cuda, "rocm": torch.version.hip, "nccl": nccl}


def devices() -> list[dict[str, Any]]:
    """The accelerators, and then the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    accelerators = []
    if accelerator:
        for index in range(torch.accelerator.device_count()):
            accelerators.append(_described(torch.device(accelerator.type, index)))
    name = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {psutil.cpu_count()} cores"
    return [*accelerators, {"device": "cpu", "name": name, "memory_bytes": psutil.virtual_memory().total}]


def _described(device: torch.device) -> dict[str, Any]:
    try:
        properties = torch.get_device_module(device).get_device_properties(device)
    except AttributeError:  # Apple's has none.
        return {"device": str(device), "name": device.type, "memory_bytes": None}
    except RuntimeError as error:
        return {"device": str(device), "name": f"unknown ({type(error).__name__})", "memory_bytes": None}
    capability = f", compute capability {properties.major}.{properties.minor}" if device.type == "cuda" else ""
    return {"device": str(device), "name": properties.name + capability, "memory_bytes": properties.total_memory}


def has_bf16(device: torch.device) -> bool:
    """A GPU that only emulates it doesn't count. Every device has fp32 and fp16."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        torch.ones(1, dtype=torch.bfloat16, device=device).add(1)
    except (RuntimeError, TypeError):
        return False
    return True


def uses_tf32(device: torch.device) -> bool:
    """Whether fp32 products first round their inputs to fp16's ten bits. Some containers turn that on by a variable."""
    beyond_ten_bits = torch.full((256, 256), 1 + 2**-13, device=device)
    return bool((beyond_ten_bits @ torch.eye(256, device=device)).eq(1).all())


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """By torch's own account, so that a mistake in ours can't turn a failed check into a skipped one."""
    if device.type != "cuda":
        return False
    states = torch.zeros(1, 2, 8, 64, device=device, dtype=dtype, requires_grad=True)
    return torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(states, states, states, None, 0.0, True, False)
    )
