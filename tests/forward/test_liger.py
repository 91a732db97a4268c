"""Liger's kernels take the place only of what they compute rightly, and the update stays the textbook's."""

import os
import re

import liger_support
import pytest
import torch
from support import PLAIN_SGD, behind_one_prefix, beside_the_textbook, load, metrics, train
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama

import tunerhub
from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.forward import liger, shortcuts
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.testing import tiny_model

ALL = "norms, rotary embeddings, gated activations"
# What each has of its own: Qwen3 norms in its heads, Gemma an offset and GELU, Phi-3 one layer for gate and up,
# GLM and Cohere another rotation, and the last two LayerNorm.
FUSED = {
    **dict.fromkeys(("llama", "qwen3", "gemma2", "gemma3_text", "olmo2", "phi3"), ALL),
    "glm4": "norms, gated activations",
    "cohere": "gated activations",
    "gpt2": "",
}


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr(liger, "DEVICES", ("cpu",))
    return liger_support.stand_in(monkeypatch)


@pytest.fixture(params=["stand-ins", "interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The nodes for a run that has the kernels."""
    if request.param == "stand-ins":
        request.getfixturevalue("stand_ins")
    elif request.param == "interpreted":
        if not os.environ.get("TRITON_INTERPRET"):
            pytest.skip("this needs liger-kernel, and TRITON_INTERPRET=1")
        monkeypatch.setattr(liger, "DEVICES", ("cpu",))
        liger_support.interpret(monkeypatch)
    else:
        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")
        pytest.importorskip("liger_kernel")
        request.getfixturevalue("true_fp32")
    return {"train.device": "cuda" if request.param == "cuda" else "cpu", "model.dtype": "fp32"}


def fused(said):
    found = re.search(r"Liger's kernels compute the (.*)\.", said)
    return found[1] if found else ""


def with_uneven_norms(folder):
    model = load(folder)
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("tuner", "recompute"), [("lora", False), ("full", False), ("lora", True)])
@pytest.mark.parametrize("name", FUSED)
def test_the_update_is_the_textbooks(chats, device, name, tuner, recompute, capsys):
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0) if name == "gpt2" else {}
    folder = tiny_model("model", name, **no_dropout)
    rows, cfg = behind_one_prefix(chats[:5]), {"train.gradient_checkpointing": recompute}
    _, gap = beside_the_textbook(lambda: with_uneven_norms(folder), rows, device, cfg, tuner=tuner)
    assert fused(capsys.readouterr().err) == FUSED[name]
    assert gap < (1e-4 if device["train.device"] == "cuda" else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_in_16_bits_the_losses_and_gradients_are_those_of_fp32(llama, chats, device, tuner, capsys):
    cfg = PLAIN_SGD | device | {"tuner": tuner, "train.optimizer.lr": 0.01}
    train(llama, chats[:5], cfg, {"model.dtype": "fp16"})
    assert fused(capsys.readouterr().err) == ALL
    train(llama, chats[:5], cfg, {"train.packing": "off"}, work_dir="plain")
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in metrics()] == pytest.approx([row[key] for row in metrics("plain")], rel=0.01)


class OuterEpsilonRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, hidden):
        return self.weight * hidden / (hidden.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class ClampedMLP(modeling_llama.LlamaMLP):
    def forward(self, hidden):
        return self.down_proj(self.act_fn(self.gate_proj(hidden).clamp(max=2.5)) * self.up_proj(hidden).clamp(-2, 2))


class ShiftedMLP(modeling_llama.LlamaMLP):
    def forward(self, hidden):
        return self.down_proj((self.act_fn(self.gate_proj(hidden)) + 1) * self.up_proj(hidden))


class BoundedMLP(modeling_llama.LlamaMLP):
    """tanh keeps its output for its gradient, and Liger overwrites that."""

    def forward(self, hidden):
        return self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden).tanh())


@pytest.mark.parametrize(
    ("own", "used", "reason"),
    [
        (OuterEpsilonRMSNorm, "rotary embeddings, gated activations", "its own give other values"),
        (ClampedMLP, ALL, ""),
        (ShiftedMLP, "norms, rotary embeddings", "it failed there"),
        (BoundedMLP, "norms, rotary embeddings", "its gradients then differ"),
    ],
)
def test_a_model_keeps_what_it_does_in_its_own_way(llama, chats, device, own, used, reason, capsys):
    def changed():
        model = load(llama)
        for module in model.modules():
            if type(module) is own.__base__:
                module.__class__ = own
        return model

    assert beside_the_textbook(changed, chats[:5], device)[1] < 1e-4
    said = capsys.readouterr().err
    assert fused(said) == used and reason in said


def test_a_kernel_whose_gradient_is_a_little_wrong_or_that_fails_is_not_used(llama, chats, stand_ins, capsys):
    stand_ins.LigerSiLUMulFunction = liger_support.gated(functional.silu, error=1.001)
    del stand_ins.LigerStridedRopeFunction  # As in an older release.
    assert beside_the_textbook(lambda: load(llama), chats[:5], {"train.device": "cpu"})[1] < 1e-5
    said = capsys.readouterr().err
    assert fused(said) == "norms" and "rotary embeddings in this model: the kernel failed" in said


@pytest.mark.parametrize("nodes", [{"train.liger": False}, {"train.packing": "off"}])
def test_they_can_be_turned_off(llama, chats, stand_ins, nodes, capsys):
    train(llama, chats[:4], nodes, {"train.device": "cpu"})
    assert "Liger" not in capsys.readouterr().err


def test_outside_a_step_the_model_is_the_stock_one(llama, chats, stand_ins):
    rotation = modeling_llama.apply_rotary_pos_emb
    trainer, _ = beside_the_textbook(lambda: load(llama), chats[:5], {"train.device": "cpu"})
    assert modeling_llama.apply_rotary_pos_emb is rotation
    assert not [module for module in trainer.model.modules() if "forward" in vars(module)]


def scorer_and_batch(model, with_liger=True):
    example = Example(list(range(5, 69)))
    path = shortcuts.add_to(ForwardPath(packed=True), model, [example], model.dtype, 64, with_liger)
    return Scorer(model, path), packing.tree([example])


def test_a_second_backward_pass_is_refused(llama, stand_ins):
    scorer, batch = scorer_and_batch(load(llama))
    with scorer.mode(training=True):
        loss = scorer(batch).log_probs.sum()
        loss.backward(retain_graph=True)
        with pytest.raises(tunerhub.RunError, match=r"train\.liger=false"):
            loss.backward()


def test_a_norm_that_is_given_more_keeps_its_own_code(stand_ins):
    class GatedRMSNorm(nn.RMSNorm):
        def forward(self, hidden, gate=1):
            return super().forward(hidden * gate)

    norm, hidden, gate = GatedRMSNorm(8, eps=1e-6), torch.randn(3, 8), torch.randn(3, 8)
    with liger.Norms([norm]).installed():
        assert torch.equal(norm(hidden, gate), functional.rms_norm(hidden * gate, (8,), eps=1e-6))
