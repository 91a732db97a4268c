import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import PLAIN_SGD, chat, load, metrics, summary, textbook, train, weight_gap

import tunerhub
from tunerhub.engines import base
from tunerhub.runs import shards


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_low_precision_follows_fp32_and_keeps_trainable_weights_in_fp32(llama, chats, dtype, tuner):
    cfg = {**PLAIN_SGD, "model.dtype": dtype, "tuner.type": tuner, "train.packing": "on", "train.work_dir": "run"}
    trainer = tunerhub.build_trainer(cfg, model=llama, train_dataset=chats)
    trainer.train()
    dtypes = {(parameter.requires_grad, parameter.dtype) for parameter in trainer.model.parameters()}
    frozen = {(False, {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype])} if tuner == "lora" else set()
    assert dtypes == {(True, torch.float32)} | frozen
    _, history = textbook(llama, chats, lora=tuner == "lora")
    assert [row["loss"] for row in metrics()] == pytest.approx([loss for loss, _ in history], rel=0.01)
    assert [row["grad_norm"] for row in metrics()] == pytest.approx([norm for _, norm in history], rel=0.05)


@pytest.mark.slow
def test_small_updates_move_a_bf16_weight_of_one(llama):
    model = load(llama).bfloat16()
    assert model.model.norm.weight.eq(1).all()
    cfg = {"tuner.type": "full", "model.dtype": "bf16", "train.optimizer.lr": 1e-5, "train.max_steps": 100}
    cfg |= {"train.lr_scheduler.type": "constant"}
    result = tunerhub.train(model=model, tokenizer=llama, data=[chat("one", "two")], cfg=cfg)
    moved = (load_file(result.model_dir / "model.safetensors")["model.norm.weight"] - 1).abs()
    assert moved.median().item() == pytest.approx(100 * 1e-5, rel=0.2)


def test_an_fp16_overflow_repeats_the_update_and_skips_no_rows(llama, chats, monkeypatch):
    monkeypatch.setattr(base, "FIRST_LOSS_SCALE", 2.0**30)
    train(llama, chats, PLAIN_SGD, {"model.dtype": "fp16"})
    _, history = textbook(llama, chats, lora=True)
    assert [row["grad_norm"] for row in metrics()] == pytest.approx([norm for _, norm in history], rel=0.02)
    assert summary()["examples"] == 9


def test_fp16_in_several_threads_has_the_textbooks_gradients(llama, chats, divided):
    train(llama, chats[:4], PLAIN_SGD, {"model.dtype": "fp16"})
    [(_, norm)] = textbook(llama, chats[:4], lora=True)[1]
    assert len(divided[0].queues) == 2 and metrics()[0]["grad_norm"] == pytest.approx(norm, rel=0.02)


def test_a_resume_goes_on_at_the_loss_scale_that_the_run_had_reached(llama, chats, monkeypatch):
    monkeypatch.setattr(base, "FIRST_LOSS_SCALE", 4.0)
    monkeypatch.setattr(base, "LOSS_SCALE_PATIENCE", 2)
    for steps in (3, 4):
        train(llama, chats, PLAIN_SGD, {"model.dtype": "fp16", "train.max_steps": steps}, resume=True)
    saved = json.loads(Path("run/checkpoints/step-000004/state.json").read_text())
    assert saved["optimizer"]["loss_scale"] == [16.0, 0]  # Doubled after steps 2 and 4.


def _poisoned(kind):
    @tunerhub.register("trainers", "poisoned")
    class Poisoned(tunerhub.Trainer):
        calls = 0

        def loss(self, scores):
            self.calls += 1
            loss = -scores.log_probs.sum()
            if self.calls < 3:
                return loss
            return {"nan": loss * torch.nan, "inf": loss + torch.inf, "gradient": loss + (loss * 0).abs().sqrt()}[kind]


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", ["nan", "inf", "gradient"])
def test_a_non_finite_step_reaches_neither_the_weights_nor_a_checkpoint(llama, chats, kind, dtype, monkeypatch):
    monkeypatch.setattr(base, "FIRST_LOSS_SCALE", 4.0)
    _poisoned(kind)
    cfg = {**PLAIN_SGD, "trainer.type": "poisoned", "train.hooks.checkpoint.interval": 1, "model.dtype": dtype}
    trainer = tunerhub.build_trainer({**cfg, "train.work_dir": "run"}, model=llama, train_dataset=chats)
    what = "gradient" if kind == "gradient" else "loss"
    with pytest.raises(tunerhub.RunError, match=f"step 3: the {what} is not finite.*train_dataset, row 9"):
        trainer.train()
    saved = load_file("run/checkpoints/step-000002/weights-00001.safetensors")
    assert all(torch.equal(saved[name], trainer.model.get_parameter(name)) for name in saved)
    assert (summary()["status"], summary()["steps"], len(metrics())) == ("failed", 2, 2)


def test_weights_that_an_update_overflows_are_not_saved(llama, chats, tmp_path):
    cfg = {"train.optimizer.lr": 3e38, "train.optimizer.weight_decay": 100, "train.max_steps": 1}
    with pytest.raises(tunerhub.RunError, match="no longer finite"):
        train(llama, chats, PLAIN_SGD, cfg)
    assert not list((tmp_path / "run/checkpoints").iterdir())
    assert not (tmp_path / "run/model").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_one_value_that_is_not_finite_is_found_wherever_it_is(dtype, bad):
    largest = torch.full((100_003,), torch.finfo(dtype).max)
    for sound in (largest, -largest, largest[:0], largest[0]):
        shards.check_finite("weight", sound.to(dtype))
    for at in (0, 7, 50_000, 100_002):
        with pytest.raises(tunerhub.RunError, match="weight is no longer finite"):
            shards.check_finite("weight", largest.index_fill(0, torch.tensor(at), bad).to(dtype))


@pytest.mark.parametrize("fused", [False, True])
def test_a_fused_optimizer_leaves_out_an_overflowed_update_as_any_other(llama, chats, monkeypatch, fused):
    """It is stepped before the host has seen the norm, and must change neither a weight nor its count of steps."""
    cfg = {"model.dtype": "fp16", "train.optimizer": {"fused": fused, "lr": 1e-3, "eps": 1e-4}, "train.batch_size": 4}
    monkeypatch.setattr(base, "FIRST_LOSS_SCALE", 2.0**24)
    overflowed = train(llama, chats, cfg, work_dir="overflowed")
    state = json.loads(Path("overflowed/checkpoints/step-000003/state.json").read_text())
    scale = state["optimizer"]["loss_scale"][0]
    monkeypatch.setattr(base, "FIRST_LOSS_SCALE", scale)
    assert scale < 2.0**24 and weight_gap(load(overflowed.model_dir), load(train(llama, chats, cfg).model_dir)) < 1e-5
    counts = load_file("overflowed/checkpoints/step-000003/optimizer-00001.safetensors")
    assert {int(count) for name, count in counts.items() if name.endswith("/step")} == {3}
