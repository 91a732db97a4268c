"""The products that AMD's processors get are right, on any processor that has oneDNN."""

import os
from unittest import mock

import pytest
import torch
from support import PLAIN_SGD, behind_one_prefix, beside_the_textbook, chat, load, metrics, stock_answer, train
from torch.nn import functional

from tunerhub.cpu import products
from tunerhub.forward import linears
from tunerhub.testing import tiny_model

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
ON_CPU = {"train.device": "cpu"}


@pytest.fixture
def onednn(monkeypatch):
    """Takes every product, however small. Gives a count of its calls."""
    monkeypatch.setattr(products, "are_slow", lambda: True)
    monkeypatch.setattr(products, "suit_onednn", lambda: True)
    monkeypatch.setattr(products, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(products, "_by_onednn", mock.Mock(side_effect=products._by_onednn))
    yield products._by_onednn
    products._by_onednn.reset_mock()


LAYOUTS = {
    "plain": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "strided": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "a part": lambda tensor: functional.pad(tensor, (0, 0, 3, 3))[..., 3:-3, :],
    "expanded": lambda tensor: tensor[..., :1, :].expand(tensor.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("rows", [(0,), (1,), (3,), (37,), (2, 2), (3, 11)])
@pytest.mark.parametrize(("width", "outputs"), [(70, 33), (1, 5), (5, 1), (16, 3)])
def test_values_and_gradients_are_those_of_fp64(onednn, layout, rows, width, outputs):
    torch.manual_seed(0)
    for odd in range(3):
        inputs, weight, direction = (
            layout(torch.randn(shape)) if at == odd else torch.randn(shape)
            for at, shape in enumerate([(*rows, width), (outputs, width), (*rows, outputs)])
        )
        narrow = [tensor.detach().requires_grad_() for tensor in (inputs, weight, torch.randn(2 * outputs)[::2])]
        wide = [tensor.detach().double().requires_grad_() for tensor in narrow]
        actual, expected = products.linear(*narrow), functional.linear(*wide)
        found = actual, *torch.autograd.grad(actual, narrow, direction)
        wanted = expected, *torch.autograd.grad(expected, wide, direction.double())
        torch.testing.assert_close([tensor.double() for tensor in found], list(wanted), rtol=1e-5, atol=1e-5)


def test_a_gradient_can_be_differentiated(onednn):
    def second(linear):
        torch.manual_seed(0)
        inputs, weight = torch.randn(9, 6, requires_grad=True), torch.randn(7, 6, requires_grad=True)
        [gradient] = torch.autograd.grad(linear(inputs, weight).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), (inputs, weight))

    torch.testing.assert_close(second(products.linear), second(functional.linear), rtol=1e-4, atol=1e-4)
    assert onednn.called


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_the_update_is_the_textbooks_and_the_answer_the_stock_one(chats, onednn, divided, name, tuner, capsys):
    folder = tiny_model("model", name)
    trainer, gap = beside_the_textbook(lambda: load(folder), behind_one_prefix(chats[:8]), ON_CPU, tuner=tuner)
    assert gap < 1e-5 and onednn.called and "note: doing" not in capsys.readouterr().err
    onednn.reset_mock()
    question = behind_one_prefix([chat("one two")])[0]["messages"]
    assert trainer.answer("one two", 6) == stock_answer(trainer.model, trainer.tokenizer, question, 6)
    assert onednn.called


def test_a_wrong_product_is_caught_by_the_probe(llama, chats, onednn, capsys):
    onednn.side_effect = lambda *factors: functional.linear(*factors) * 1.01
    assert beside_the_textbook(lambda: load(llama), chats[:8], ON_CPU)[1] < 1e-5
    assert "doing without the faster linear layers" in capsys.readouterr().err


def test_packing_off_keeps_pytorchs_own(llama, chats, onednn):
    train(llama, chats[:4], ON_CPU, {"train.packing": "off"})
    assert not onednn.called


def test_other_processors_keep_their_linear_layers(llama, monkeypatch):
    monkeypatch.setattr(products, "are_slow", lambda: False)
    assert not linears.forwards(load(llama).modules())


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_in_bf16_the_losses_and_gradients_are_near_those_of_fp32(llama, chats, onednn, tuner):
    rows, cfg = behind_one_prefix(chats[:8]), PLAIN_SGD | ON_CPU | {"tuner": tuner, "train.optimizer.lr": 0.01}
    train(llama, rows, cfg, {"model.dtype": "bf16", "train.packing": "on"})
    train(llama, rows, cfg, {"train.packing": "off"}, work_dir="plain")
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in metrics()] == pytest.approx([row[key] for row in metrics("plain")], rel=0.05)


def test_a_users_own_limit_on_kernels_stays():
    with mock.patch.dict(os.environ, ONEDNN_PRIMITIVE_CACHE_CAPACITY="7"):
        os.environ.pop("LRU_CACHE_CAPACITY", None)
        products.keep_few_kernels()
        assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "7" and int(os.environ["LRU_CACHE_CAPACITY"]) < 1024


@pytest.mark.parametrize(
    ("features", "is_noted"), [({"avx2": True, "avx512_bf16": False}, True), ({"amx_bf16": True}, False)]
)
def test_bf16_on_a_processor_without_it_is_noted(llama, chats, monkeypatch, capsys, features, is_noted):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    train(llama, chats[:1], ON_CPU, {"model.dtype": "bf16"})
    # A line of the plan. The doctor would give a note as the reason for a fall-back.
    assert ("\nthis processor has no instructions for bf16" in capsys.readouterr().err) == is_noted
