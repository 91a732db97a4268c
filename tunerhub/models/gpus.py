"""Why PyTorch can't use a GPU that the machine has. A driver's tools or a CUDA build alone are no GPU."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from tunerhub.errors import cause

DEVICES, PCI = Path("/dev"), Path("/sys/bus/pci/devices")
_SELECTORS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# The last is what Slurm sets for a job that has no GPU.
_NONE = ("", "-1", "NoDevFiles")
_INSTALL = "(https://pytorch.org/get-started/locally)"


def why_unused() -> str | None:
    """Where torch offers no accelerator: the cause and the cure, if this process was meant to have a GPU."""
    if any(os.environ.get(name) in _NONE for name in _SELECTORS) or os.environ.get("ACCELERATE_TORCH_DEVICE"):
        return None
    card = _nvidia_card()
    if card:
        return _explained(card, "CUDA", torch.version.cuda)
    if _has_amd_card():
        return _explained("an AMD GPU", "ROCm", torch.version.hip)
    if _has_nvidia_card_without_driver():
        return "this machine has an NVIDIA GPU, but NVIDIA's driver isn't loaded. Install the driver"
    return None


def why_failing(device: torch.device, error: Exception) -> str:
    """The cause and the cure, where torch offers a device and then can't compute on it."""
    if "no kernel image" not in str(error):
        return f"torch {torch.__version__} can't compute on {device} ({cause(error)}). Mend that"
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"the {torch.cuda.get_device_name(device)} is sm_{major}{minor}, but torch {torch.__version__} was built for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install a build for this card {_INSTALL}"
    )


def _explained(card: str, toolkit: str, built_for: str | None) -> str:
    start = f"this machine has {card}, but torch {torch.__version__}"
    if not built_for:
        return f"{start} was built without {toolkit}. Install a {toolkit} build {_INSTALL}"
    reason = "it finds no device"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = cause(error)
    corrections = "".join(f"Correct {name}={os.environ[name]}, or " for name in _SELECTORS if name in os.environ)
    cure = f"{corrections}update" if corrections else "Update"
    return (
        f"{start}, built for {toolkit} {built_for}, can't use it ({reason}). "
        f"{cure} the driver, or install a build that suits the driver {_INSTALL}"
    )


def _nvidia_card() -> str | None:
    """Only one that is open to this process: a container or a scheduler may withhold the machine's."""
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        listed = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=20, check=True).stdout
        name, driver = listed.partition("\n")[0].rsplit(",", 1)
        return f"a GPU ({name}, driver {driver.strip()})"
    # nvidia-smi itself fails after an upgrade of the driver, until the next boot.
    nodes = DEVICES.glob("nvidia[0-9]*")
    return "an NVIDIA GPU" if any(os.access(node, os.R_OK | os.W_OK) for node in nodes) else None


def _has_amd_card() -> bool:
    """A laptop's built-in graphics have the same device file, so ROCm must be installed too."""
    has_rocm = torch.version.hip or shutil.which("amd-smi") or shutil.which("rocm-smi")
    return bool(has_rocm) and (DEVICES / "kfd").exists()


def _has_nvidia_card_without_driver() -> bool:
    for slot in PCI.glob("*"):
        with suppress(OSError):
            vendor, kind = ((slot / name).read_text("ascii") for name in ("vendor", "class"))
            driver = (slot / "driver").resolve().name if (slot / "driver").is_symlink() else None
            if vendor.startswith("0x10de") and kind.startswith("0x03") and driver in (None, "nouveau"):
                return True
    return False
