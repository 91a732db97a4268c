"""What only a CUDA device can show. `pytest -m gpu` runs these alone, and they need no package of the extra `dev`."""

from unittest import mock

import pytest
import torch
from support import NO_REPORT, PLAIN_SGD, load, metrics, summary, textbook, train, weight_gap
from transformers import AutoTokenizer

import tunerhub
from tunerhub.doctor import hardware
from tunerhub.forward import varlen
from tunerhub.testing import tiny_model

pytestmark = [
    pytest.mark.usefixtures("true_fp32"),
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
DEVICE = torch.device("cuda")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Wide enough for the kernels that real models get: heads of 64, and whole blocks of 4-bit weights in a row."""
    shape = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.05}
    return tiny_model(tmp_path_factory.mktemp("llama"), **shape)


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.01)])
def test_the_packed_path_has_the_plain_ones_losses_and_gradients(llama, chats, tuner, dtype, tolerance):
    if dtype == "bf16" and not hardware.has_bf16(DEVICE):
        pytest.skip("the GPU has no bf16")
    cfg = PLAIN_SGD | {"tuner": tuner, "train.optimizer.lr": 0.01}
    train(llama, chats, cfg, {"model.dtype": dtype, "train.packing": "on"})
    train(llama, chats, cfg, {"model.dtype": "fp32", "train.packing": "off"}, work_dir="plain")
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in metrics()] == pytest.approx([row[key] for row in metrics("plain")], rel=tolerance)


def test_the_peak_memory_is_the_devices(llama, chats):
    torch.cuda.reset_peak_memory_stats()
    train(llama, chats)
    assert summary()["peak_memory_bytes"] == torch.cuda.max_memory_allocated() > 0


def test_adamw_is_fused_and_agrees_with_torchs_on_the_cpu(llama, chats):
    adam = {"train.optimizer": {"type": "adamw", "lr": 1e-3, "eps": 1e-4}, "tuner": "full", "model.dtype": "fp32"}
    expected, _ = textbook(llama, chats, optimizer=lambda all: torch.optim.AdamW(all, 1e-3, eps=1e-4, weight_decay=0))
    with mock.patch.object(torch, "_fused_adamw_", wraps=torch._fused_adamw_) as fused:
        result = train(llama, chats, PLAIN_SGD, adam)
    assert fused.called
    assert weight_gap(load(result.model_dir), expected) < 1e-4


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_lowers_the_loss(llama, chats, bits):
    pytest.importorskip("bitsandbytes")
    train(llama, chats[:4], PLAIN_SGD, {"tuner": {"type": "qlora", "bits": bits}, "train.max_steps": 5})
    assert metrics()[-1]["loss"] < metrics()[0]["loss"]


def test_attention_takes_one_launch_for_a_row(llama):
    if not hardware.has_flash_attention(DEVICE, torch.float16):
        pytest.skip("torch has no flash attention for this GPU")
    rows = [{"input_ids": [at + 5] * (10 + at)} for at in range(8)]
    cfg = NO_REPORT | {"train.packing": "on", "train.work_dir": "run"}
    training = tunerhub.build_trainer(cfg, model=llama, train_dataset=rows)
    with mock.patch.object(varlen, "varlen_attn", wraps=varlen.varlen_attn) as launches:
        training.train()
    assert launches.call_count == training.model.config.num_hidden_layers


def test_a_real_shortage_of_memory_is_survived(llama, capsys):
    model, rows = load(llama).to(DEVICE), [{"input_ids": [at + 5] * 100} for at in range(16)]
    memory = torch.cuda.get_device_properties(DEVICE).total_memory

    def hog(module, arguments):
        """A request that no card can grant, so that nothing is taken from others who share this one."""
        if module.training and arguments[0].shape[1] > 500:
            torch.empty(memory * 100, dtype=torch.uint8, device=DEVICE)

    model.model.norm.register_forward_pre_hook(hog)
    result = tunerhub.train(model=model, tokenizer=AutoTokenizer.from_pretrained(llama), data=rows, cfg=NO_REPORT)
    assert result.status == "finished" and "making the same update again" in capsys.readouterr().err
