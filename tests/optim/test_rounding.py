"""adamw_bf16 against torch's AdamW in fp32."""

import pytest
import torch
from safetensors.torch import load_file
from support import PLAIN_SGD, load, metrics, textbook, train, weight_gap

import tunerhub
from tunerhub.optim import rounding

OPTIONS = {"lr": 1e-5, "weight_decay": 0.1, "betas": (0.9, 0.999), "eps": 1e-8}
FULL = PLAIN_SGD | {"tuner": "full", "model.dtype": "bf16", "train.optimizer": {"type": "adamw_bf16", "lr": 1e-3}}


def after(steps, dtype, build):
    """Weights of one, whose gradients are noisy and shrink half way."""
    weight, random = torch.nn.Parameter(torch.ones(3, 4000, dtype=dtype)), torch.Generator().manual_seed(0)
    optimizer = build([weight])
    for step in range(steps):
        gradient = (1 + torch.randn(weight.shape, generator=random)) * (1 if step < steps / 2 else 0.1)
        weight.grad = gradient.bfloat16().to(dtype)
        optimizer.step()
    return weight.detach().float() - 1, optimizer.state[weight]["exp_avg_sq"].float()


def ours(weights):
    return rounding.AdamWBf16(rounding.AdamWBf16.Options(**OPTIONS)).build(weights)


def stock(weights):
    return torch.optim.AdamW(weights, **OPTIONS)


def test_updates_far_below_a_weights_last_digit_are_kept_on_average(monkeypatch):
    monkeypatch.setattr(rounding, "_BLOCK", 5000)
    monkeypatch.setattr(rounding, "_noise", rounding._noise.__wrapped__)
    (moved, squares), (expected, expected_squares) = after(400, torch.bfloat16, ours), after(400, torch.float32, stock)
    assert not after(400, torch.bfloat16, stock)[0].any()
    assert moved.mean(1).tolist() == pytest.approx(expected.mean(1).tolist(), rel=0.1)
    assert float(squares.mean()) == pytest.approx(float(expected_squares.mean()), rel=0.01)


def test_fp32_weights_get_adamws_update():
    torch.testing.assert_close(after(20, torch.float32, ours)[0], after(20, torch.float32, stock)[0], atol=2e-6, rtol=0)


def test_full_tuning_holds_eight_bytes_a_weight_and_follows_the_textbook(llama, chats):
    trainer = tunerhub.build_trainer(
        FULL | {"train.work_dir": "run", "train.max_epochs": 2}, model=llama, train_dataset=chats
    )
    trainer.train()
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.bfloat16}
    state = load_file("run/checkpoints/step-000006/optimizer-00001.safetensors")
    assert sum(one.nbytes for one in state.values()) == 4 * trainer.model.num_parameters()
    history = textbook(llama, chats, 2, optimizer=lambda weights: torch.optim.AdamW(weights, 1e-3, weight_decay=0))[1]
    assert [row["loss"] for row in metrics()] == pytest.approx([loss for loss, _ in history], rel=0.01)
    assert [row["grad_norm"] for row in metrics()] == pytest.approx([norm for _, norm in history], rel=0.05)


def test_it_says_so_where_the_weights_stay_in_fp32(llama, chats, capsys):
    result = train(llama, chats, FULL, {"model.dtype": "auto", "train.max_steps": 1})
    assert "model.dtype=bf16 halves them" in capsys.readouterr().err and load(result.model_dir).dtype == torch.float32


@pytest.mark.parametrize("tuner", ["full", "freeze", "lora"])
def test_a_resumed_run_rounds_as_an_unbroken_one(llama, chats, tuner):
    cfg = FULL | {"tuner": tuner}
    unbroken = train(llama, chats, cfg, {"train.max_steps": 3}, work_dir="unbroken")
    train(llama, chats, cfg, {"train.max_steps": 1})
    resumed = train(llama, chats, cfg, {"train.max_steps": 3}, resume=True)
    assert weight_gap(load(unbroken.model_dir), load(resumed.model_dir)) == 0
