"""Precision on a device without bf16, for which the CPU stands in."""

import json

import pytest
import torch
from support import PLAIN_SGD, load, metrics, stock_answer, textbook, train, write_rows
from transformers import AutoTokenizer

import tunerhub
from tunerhub.models import placement
from tunerhub.testing import tiny_model

CUDA = torch.device("cuda")


@pytest.fixture
def without_bf16(monkeypatch):
    choose = placement.choose_dtype
    monkeypatch.setattr(placement, "_has_bf16", lambda device: False)
    for module in ("models.placement", "build.builder"):
        monkeypatch.setattr(f"tunerhub.{module}.choose_dtype", lambda name, device, config: choose(name, CUDA, config))


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """Its weights fit fp16, but not what its first layer adds to the residual stream."""
    model = load(folder := tiny_model(tmp_path_factory.mktemp("overflowing")))
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.data *= 1000
    model.save_pretrained(folder)
    with torch.no_grad():
        ids = torch.arange(5, 20)[None]
        assert model(ids).logits.isfinite().all() and not model.half()(ids).logits.isfinite().all()
    return folder


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gemma3_text"}, torch.float32),
        ({"model_type": "mt5"}, torch.float32),
        ({"model_type": "llava", "text_config": {"model_type": "gemma3_text"}}, torch.float32),
        ({"model_type": "gemma"}, torch.float16),
        ({"model_type": "llama", "text_config": None}, torch.float16),
    ],
)
def test_auto_is_fp32_for_what_is_known_to_overflow(monkeypatch, capsys, config, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(7, 5), (8, 6)][device.index])
    assert placement.choose_dtype("auto", torch.device("cuda:1"), config) == torch.bfloat16
    assert placement.choose_dtype("fp16", torch.device("cuda:0"), config) == torch.float16
    assert not capsys.readouterr().err
    assert placement.choose_dtype("auto", torch.device("cuda:0"), config) == expected
    assert ("overflow in fp16" in capsys.readouterr().err) == (expected == torch.float32)


def test_gemma_3_trains_and_opens_in_fp32(chats, without_bf16, capsys):
    train(tiny_model("model", "gemma3_text"), chats[:2])
    assert "on cpu in float32" in capsys.readouterr().err
    assert tunerhub.load_model("run")[0].dtype == torch.float32


@pytest.mark.parametrize("model_type", ["llama", "bart"])
def test_a_model_that_fits_fp16_stays_in_it(chats, without_bf16, capsys, model_type):
    train(tiny_model("model", model_type), [{"prompt": "one", "completion": "two"}])
    assert "on cpu in float16" in capsys.readouterr().err
    assert tunerhub.load_model("run")[0].dtype == torch.float16


def test_a_model_that_turns_out_to_overflow_is_loaded_again_in_fp32(overflowing, chats, without_bf16, cli, capsys):
    train(overflowing, chats[:4], PLAIN_SGD)
    assert "the model overflows in fp16" in capsys.readouterr().err
    [(loss, norm)] = textbook(overflowing, chats[:4], lora=True)[1]
    assert (metrics()[0]["loss"], metrics()[0]["grad_norm"]) == pytest.approx((loss, norm), rel=1e-4)

    status, out, _ = cli("eval", overflowing, "--data", write_rows("rows.jsonl", chats[:4]), "--json")
    assert status == 0 and json.loads(out)["metrics"]["loss"] == pytest.approx(loss, rel=1e-4)
    status, out, _ = cli("chat", overflowing, "--prompt", "one", "--max-new-tokens", 3)
    asked = [{"role": "user", "content": "one"}]
    expected = stock_answer(load(overflowing), AutoTokenizer.from_pretrained(overflowing), asked, 3)
    assert (status, out.strip()) == (0, expected.strip())


def test_an_fp16_that_was_asked_for_and_overflows_is_an_error(overflowing, chats):
    with pytest.raises(tunerhub.UserError, match=r"not finite: fp16 ends at 65,504.*model\.dtype=bf16"):
        train(overflowing, chats, {"model.dtype": "fp16"})
    with pytest.raises(tunerhub.UserError, match="fp16 ends at 65,504"):
        tunerhub.load_model(overflowing, {"model.dtype": "fp16"})


def test_a_model_object_that_overflows_is_an_error(overflowing, chats, without_bf16):
    with pytest.raises(tunerhub.UserError, match="passed as an object"):
        tunerhub.train(model=load(overflowing), tokenizer=overflowing, data=chats)


def test_a_model_object_in_fp16_keeps_its_loss_scale(chats, without_bf16, capsys):
    folder = tiny_model("model", "gemma3_text")
    tunerhub.train(model=load(folder).half(), tokenizer=folder, data=chats[:2], cfg=PLAIN_SGD)
    assert "on cpu in float16" in capsys.readouterr().err
