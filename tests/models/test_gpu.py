"""What only a CUDA device can show. `pytest -m gpu` runs these alone."""

import pytest
import torch
from support import PLAIN_SGD, load, metrics, summary, textbook, train, weight_gap
from transformers import AutoTokenizer

import tunerhub
from tunerhub.models import varlen

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.01)])
def test_the_packed_path_has_the_plain_ones_losses_and_gradients(llama, chats, tuner, dtype, tolerance):
    cfg = PLAIN_SGD | {"tuner": tuner, "train.optimizer.lr": 0.01}
    train(llama, chats, cfg, {"model.dtype": dtype, "train.packing": "on"})
    train(llama, chats, cfg, {"model.dtype": "fp32", "train.packing": "off"}, work_dir="plain")
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in metrics()] == pytest.approx([row[key] for row in metrics("plain")], rel=tolerance)
    assert summary()["peak_memory_bytes"] == torch.cuda.max_memory_allocated()


def test_fused_adamw_is_torchs(llama, chats):
    adam = {"train.optimizer": {"type": "adamw", "lr": 1e-3, "eps": 1e-4}, "tuner": "full", "model.dtype": "fp32"}
    expected, _ = textbook(llama, chats, optimizer=lambda all: torch.optim.AdamW(all, 1e-3, eps=1e-4, weight_decay=0))
    assert weight_gap(load(train(llama, chats, PLAIN_SGD, adam).model_dir), expected) < 1e-4


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_lowers_the_loss(llama, chats, bits):
    train(llama, chats[:4], PLAIN_SGD, {"tuner": {"type": "qlora", "bits": bits}, "train.max_steps": 5})
    assert metrics()[-1]["loss"] < metrics()[0]["loss"]


def test_attention_takes_one_launch_for_a_row():
    query, key = (torch.zeros(1, 4, heads, 64, device="cuda", dtype=torch.bfloat16) for heads in (8, 2))
    if not varlen.is_offered(query, key):
        pytest.skip("flash attention needs an Ampere GPU or a later one")
    assert varlen.is_sound(query, key, key)


def test_a_real_shortage_of_memory_is_survived(llama, capsys):
    model, rows = load(llama).cuda(), [{"input_ids": [at + 5] * 100} for at in range(16)]
    too_much = torch.cuda.get_device_properties(0).total_memory // 500

    def hog(module, arguments):
        torch.empty(too_much * arguments[0].shape[1] * module.training, dtype=torch.uint8, device="cuda")

    model.model.norm.register_forward_pre_hook(hog)
    result = tunerhub.train(model=model, tokenizer=AutoTokenizer.from_pretrained(llama), data=rows)
    assert result.status == "finished" and "making the same update again" in capsys.readouterr().err
