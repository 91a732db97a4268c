"""A path that saves memory changes no gradient. The exactness tests cover whole runs; these, its edges."""

import pytest
import torch
from support import PLAIN_SGD, beside_the_textbook, chat, load, textbook, train, weight_gap
from torch import nn

from tunerhub.forward import activations, attention
from tunerhub.forward.scorer import ForwardPath, Scorer

pytestmark = pytest.mark.slow


class Gated(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(4, 4) for _ in range(3))
        self.norm, self.act_fn, self.between = nn.RMSNorm(4), nn.SiLU(), between

    def forward(self, hidden):
        hidden = self.norm(hidden)
        return self.down_proj(self.between(self.act_fn(self.gate_proj(hidden)), self.up_proj(hidden)))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "between",
    [
        lambda active, up: active * up,
        lambda active, up: active * up.clamp(max=0.1),
        lambda active, up: 2 * active * up,
        lambda active, up: (active * up).add_(1),
        lambda active, up: active.mul_(2) * up,
        lambda active, up: active * up.mul_(2),
    ],
)
def test_only_what_is_exactly_the_product_is_made_again(between, hooked):
    torch.manual_seed(0)
    block, hidden = Gated(between), torch.randn(2, 3, 4, requires_grad=True)
    for module in (block.norm, block.act_fn) if hooked else ():
        module.register_forward_hook(lambda module, arguments, output: output + 1)
    expected = torch.autograd.grad(block(hidden).square().sum(), [hidden, *block.parameters()])
    with activations.watched(block.modules()), activations.remade_when_cheap():
        loss = block(hidden).square().sum()
    assert all(map(torch.equal, torch.autograd.grad(loss, [hidden, *block.parameters()]), expected))


@pytest.mark.parametrize("remade", [False, True])
def test_attention_behind_a_long_shared_prefix_is_recomputed_to_the_same_update(llama, monkeypatch, remade):
    monkeypatch.setattr(attention, "MOST_COPIES", 0)
    monkeypatch.setattr(activations, "are_remade", lambda: remade)
    rows = [chat("one", word, system="Tell me a story about the fox. " * 8) for word in ("a", "b c", "dog", "two")]
    assert weight_gap(load(train(llama, rows, PLAIN_SGD).model_dir), textbook(llama, rows, lora=True)[0]) < 1e-5


def test_a_module_with_its_own_train_method_keeps_its_say(llama):
    class Frozen(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    model = load(llama)
    model.model.extra = Frozen()
    with Scorer(model, ForwardPath()).mode(training=True):
        assert model.model.training and not model.model.extra.training
    assert not model.model.training


def test_compiled_blocks_give_the_same_update(llama, chats, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", True)  # Or it builds a trial for each instruction set.
    result = train(llama, chats[:4], PLAIN_SGD, {"train.compile": True, "train.max_epochs": 2})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 1
    assert weight_gap(load(result.model_dir), textbook(llama, chats[:4], epochs=2, lora=True)[0]) < 1e-5


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_the_output_of_a_head_that_needs_it_for_its_gradient_is_not_overwritten(llama, chats, tuner):
    class Bounded(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden).tanh()

    def bounded():
        model = load(llama)
        model.lm_head.__class__ = Bounded
        return model

    trainer, gap = beside_the_textbook(bounded, chats[:8], {"train.device": "cpu"}, tuner=tuner)
    assert gap < 1e-5 and trainer.train().summary["path"] == "packed path"
