"""Devices that this machine lacks, as their drivers and torch's modules would answer."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import train, write_rows

import tunerhub
from tunerhub.cpu import host
from tunerhub.distributed import ranks
from tunerhub.models import gpus, placement

CPU, CUDA, MPS, XPU = map(torch.device, ("cpu", "cuda", "mps", "xpu"))
T4 = "Tesla T4, 470.82.01\n"


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """With no GPU, NVIDIA's tools, and a CPU build of torch. `listed` is what nvidia-smi prints."""
    state, run = SimpleNamespace(listed=None), subprocess.run

    def nvidia_smi(command, **options):
        if command[0] != "nvidia-smi":
            return run(command, **options)
        if state.listed is None:
            raise subprocess.CalledProcessError(9, command)
        return subprocess.CompletedProcess(command, 0, state.listed)

    monkeypatch.setattr(subprocess, "run", nvidia_smi)
    monkeypatch.setattr(gpus.shutil, "which", lambda name: None)
    for name in ("DEVICES", "PCI"):
        monkeypatch.setattr(gpus, name, tmp_path / name)
        (tmp_path / name).mkdir()
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ACCELERATE_TORCH_DEVICE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("cuda", "hip"):
        monkeypatch.setattr(torch.version, name, None)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr(placement, "PartialState", lambda: SimpleNamespace(device=placement.offered_device()))
    return state


def put_in_slot(driver):
    (slot := gpus.PCI / "0000:01:00.0").mkdir()
    (slot / "vendor").write_text("0x10de\n")
    (slot / "class").write_text("0x030200\n")
    if driver:
        (slot / "driver").symlink_to(Path("..", "drivers", driver))


@pytest.mark.parametrize("size", [1, 2])
def test_a_gpu_beside_a_cpu_build_is_an_error(machine, monkeypatch, size):
    machine.listed = T4
    monkeypatch.setattr(ranks, "size", lambda: size)
    with pytest.raises(tunerhub.UserError, match=r"Tesla T4.*built without CUDA.*train\.device=cpu"):
        placement.choose_device("auto")
    assert placement.choose_device("cpu") == CPU


def test_an_old_driver_is_named(machine, monkeypatch):
    machine.listed = T4
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", failing(RuntimeError("The NVIDIA driver on your system is too old")))
    with pytest.raises(tunerhub.UserError, match=r"driver 470\.82\.01.*CUDA 13\.0.*too old.*Update the driver"):
        placement.choose_device("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(tunerhub.UserError, match="Correct CUDA_VISIBLE_DEVICES=7"):
        placement.choose_device("auto")


def test_a_card_that_the_build_has_no_kernels_for_is_named(machine, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: CUDA)
    monkeypatch.setattr(torch, "ones", failing(RuntimeError("CUDA error: no kernel image is available for execution")))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla P100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    with pytest.raises(tunerhub.UserError, match=r"P100 is sm_60.*built for sm_75, sm_80.*train\.device=cpu"):
        placement.choose_device("auto")


def test_a_gpu_is_found_where_nvidia_smi_fails(machine):
    put_in_slot(driver=None)
    with pytest.raises(tunerhub.UserError, match="driver isn't loaded"):
        placement.choose_device("auto")
    (gpus.DEVICES / "nvidia0").touch()
    with pytest.raises(tunerhub.UserError, match=r"an NVIDIA GPU.*built without CUDA"):
        placement.choose_device("auto")


def test_an_amd_gpu_counts_where_rocm_is_installed(machine, monkeypatch):
    (gpus.DEVICES / "kfd").touch()
    assert placement.choose_device("auto") == CPU
    monkeypatch.setattr(gpus.shutil, "which", lambda name: f"/opt/rocm/bin/{name}")
    with pytest.raises(tunerhub.UserError, match=r"an AMD GPU.*built without ROCm"):
        placement.choose_device("auto")


@pytest.mark.parametrize("value", ["", "-1"])
def test_hiding_the_gpus_is_a_choice(machine, monkeypatch, value):
    machine.listed = T4
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert placement.choose_device("auto") == CPU


def test_a_cuda_build_or_a_card_that_a_container_withholds_is_no_gpu(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    (gpus.DEVICES / "nvidiactl").touch()
    put_in_slot(driver="nvidia")
    assert placement.choose_device("auto") == CPU


def test_only_commands_that_need_a_device_fail_for_it(machine, llama, chats, cli):
    machine.listed, arguments = T4, ("--model", llama, "--data", write_rows("rows.jsonl", chats))
    assert cli("preview", *arguments)[0] == cli("config", *arguments)[0] == 0
    status, _, said = cli("train", *arguments, "--work-dir", "run")
    assert status == 2 and "train.device=cpu" in said and not Path("run").exists()


@pytest.mark.parametrize(("device", "waits"), [(CUDA, False), (MPS, True), (XPU, True)])
def test_a_copy_waits_unless_the_device_takes_its_values_at_once(monkeypatch, device, waits):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: non_blocking)
    assert placement.sent(np.arange(3), device) != waits


def test_no_other_module_copies_without_waiting():
    sources = Path(tunerhub.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "non_blocking" in path.read_text("utf-8")] == ["placement.py"]


@pytest.mark.parametrize(("macos", "expected"), [((13, 6), torch.float16), ((14, 0), torch.bfloat16)])
def test_mps_has_bf16_from_macos_14(monkeypatch, macos, expected):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: macos >= version)
    assert placement.choose_dtype("auto", MPS, {"model_type": "llama"}) == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("XPU out of memory"), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB, max allowed: 9.32 GiB)"), True),
        (RuntimeError("Invalid buffer size: 18.00 GiB"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"), False),
        (tunerhub.RunError("rank 1 failed: CUDA error: out of memory"), False),
    ],
)
def test_a_shortage_of_memory_is_told_from_other_failures(error, expected):
    assert placement.is_out_of_memory(error) == expected


def test_weights_that_do_not_fit_are_one_message(llama, chats, monkeypatch):
    short = failing(RuntimeError("MPS backend out of memory"))
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", short)
    with pytest.raises(tunerhub.RunError, match=r"weights of .* don't fit the device.*tuner\.type=qlora"):
        train(llama, chats)


@pytest.mark.parametrize("device", [CUDA, XPU])
def test_memory_that_is_only_reserved_is_free(monkeypatch, device):
    module = torch.get_device_module(device)
    for name, value in {"mem_get_info": (5, 16), "memory_reserved": 10, "memory_allocated": 7}.items():
        monkeypatch.setattr(module, name, lambda device, value=value: value)
    assert placement.device_memory(device) == (8, 16)
    if device == XPU:
        monkeypatch.setattr(module, "mem_get_info", failing(RuntimeError("can't query the available free memory")))
        monkeypatch.setattr(module, "get_device_properties", lambda device: SimpleNamespace(total_memory=16))
        assert placement.device_memory(device) == (9, 16)


@pytest.mark.parametrize(("on_host", "free"), [(20, 12), (1, 3)])
def test_mps_shares_its_memory_with_the_host(monkeypatch, on_host, free):
    for name, value in {"recommended_max": 16, "driver_allocated": 6, "current_allocated": 4}.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda value=value: value)
    monkeypatch.setattr(host, "free_bytes", lambda: on_host)
    assert (placement.device_memory(MPS), placement.device_memory(CPU)) == ((free, 16), None)
