"""Each check is broken on purpose. bf16 has the widest limit, so a fault that shows there shows in any precision."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import BitsAndBytesConfig

from tunerhub import UserError
from tunerhub.doctor import checks, hardware
from tunerhub.doctor.findings import shareable
from tunerhub.doctor.textbook import Outcome
from tunerhub.engines.replicated import Replicated
from tunerhub.forward import attention, calls, probe
from tunerhub.training import saving
from tunerhub.tuners.qlora import QLora

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="the faults are in the CPU's code")


@pytest.fixture
def check(tmp_path):
    return lambda name: checks.make(name, tmp_path)


def fails(found, saying="updates differ"):
    return found.status == "failed" and saying in found.detail


@pytest.mark.parametrize("name", ["lora bf16", "full fp16"])
def test_sound_training_passes_in_16_bits(check, name):
    found = check(name)
    assert found.status == "ok" and found.detail.endswith("; packed path with SDPA"), found


@pytest.mark.parametrize("name", ["lora bf16", "full bf16"])
def test_a_gradient_that_is_an_eighth_too_large_fails(check, monkeypatch, name):
    monkeypatch.setattr(Replicated, "backward", lambda engine, loss: (loss * 1.125).backward())
    assert fails(check(name))


def test_another_kind_of_four_bits_fails(check, monkeypatch):
    fp4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    monkeypatch.setattr(QLora, "place", lambda tuner, placement: replace(placement, quantization=fp4))
    assert fails(check("qlora bf16"))


def test_attention_that_leaks_between_examples_fails_where_the_probe_misses_it(check, monkeypatch):
    positions_and_mask = calls.Call.positions_and_mask

    def all_kin(call):
        positions, kin = positions_and_mask(call)
        return positions, np.ones_like(kin)

    monkeypatch.setattr(calls.Call, "positions_and_mask", all_kin)
    for name in ("check_agreement", "check_isolation"):
        monkeypatch.setattr(probe.Probe, name, lambda *given: None)
    assert fails(check("packed bf16"), "differ from the plain path's")


def test_a_window_that_is_ignored_fails(check, monkeypatch):
    monkeypatch.setattr(attention.MaskRule, "is_causal", lambda mask_rule, length: True)
    assert fails(check("lora bf16"))


def test_a_resume_that_loses_the_optimizers_state_fails(check, monkeypatch):
    monkeypatch.setattr(Replicated, "load_optimizer_state", lambda engine, saved: None)
    assert fails(check("resume bf16"))


def test_a_resume_that_starts_over_fails_though_its_weights_are_right(check, monkeypatch):
    monkeypatch.setattr(saving, "restore", lambda run, checkpoint: None)
    assert fails(check("resume fp32"), "went on from step 0")


def test_a_fall_back_from_the_packed_path_shows(check, monkeypatch):
    def refuse(*given):
        raise attention.Unsupported("on purpose")

    monkeypatch.setattr(probe.Probe, "check_isolation", refuse)
    found = check("lora fp32")
    assert found.status == "ok" and "; plain path" in found.detail and "on purpose" in found.detail
    with pytest.raises(UserError, match="on purpose"):
        check("packed fp32")


def test_a_flash_kernel_that_torch_has_and_training_does_not_use_fails(check, monkeypatch):
    assert check("flash bf16").status == "skipped"
    monkeypatch.setattr(hardware, "has_flash_attention", lambda device, dtype: True)
    assert fails(check("flash bf16"), "not every layer took the flash kernel: packed path with SDPA")


def test_a_device_that_multiplies_wrongly_fails(check, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.matmul(a, b) + a.is_floating_point())
    assert fails(check("device"), "a product of whole numbers is wrong")


def test_what_is_absent_is_skipped_with_the_reason(check, monkeypatch):
    monkeypatch.setattr(checks, "find_spec", lambda package: None)
    monkeypatch.setattr(hardware, "has_bf16", lambda device: False)
    assert [(one.status, one.detail) for one in map(check, ("qlora fp32", "zero-2 fp32", "lora bf16"))] == [
        ("skipped", "bitsandbytes is not installed"),
        ("skipped", "deepspeed is not installed"),
        ("skipped", "cpu has no bf16"),
    ]


def test_tf32_is_told_by_its_rounding(monkeypatch):
    assert not hardware.uses_tf32(torch.device("cpu"))
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.matmul(a.half().float(), b.half().float()))
    assert hardware.uses_tf32(torch.device("cpu"))


@pytest.mark.parametrize("at", ["a", "b"])
def test_a_weight_that_is_not_a_number_is_within_no_limit(at):
    start, end = ({name: torch.full((2,), value) for name in "ab"} for value in (0.0, 1.0))
    found = Outcome(start, end | {at: torch.tensor([1.0, torch.nan])}, [1.0])
    assert not checks.gaps(found, Outcome(start, end, [1.0]))[0] <= 1e9


def test_a_detail_has_no_home_folder_or_secret(monkeypatch):
    for name, value in {"HOME": "/home/ann", "HF_TOKEN": "hf_made_up_value", "TOKENIZERS_PARALLELISM": "false"}.items():
        monkeypatch.setenv(name, value)
    said = "/home/ann/lib.so: false, hf_made_up_value at https://ann:word@proxy.invalid/a@b"
    assert shareable(said) == "~/lib.so: false, $HF_TOKEN at https://proxy.invalid/a@b"
