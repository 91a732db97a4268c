"""Weight decay that leaves norms and biases alone. tests/distributed holds the engines to one process."""

from pathlib import Path

import pytest
import torch
from head_support import encoder
from peft import LoraConfig, get_peft_model
from support import PLAIN_SGD, load, textbook, train, weight_gap
from transformers import AutoModel, Trainer

from tunerhub import registry
from tunerhub.errors import UserError
from tunerhub.optim import groups
from tunerhub.testing import tiny_model

SPARING = PLAIN_SGD | {"train.decay_norms_and_biases": False, "train.optimizer.weight_decay": 0.5}
ELSEWHERE = """
import torch, tunerhub

class Elsewhere(tunerhub.Optimizer):
    def build(self, parameters):
        return torch.optim.Optimizer(parameters, {"lr": self.options.lr, "decay": self.options.weight_decay})
"""


def trainers_groups(model, rate=lambda name: 0.1):
    decayed = Trainer.get_decay_parameter_names(None, model)
    return [
        {"params": [weight], "lr": rate(name), "weight_decay": 0.5 * (name in decayed)}
        for name, weight in model.named_parameters()
        if weight.requires_grad
    ]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "t5", "bert", "modernbert", "adapter"])
def test_the_weights_without_decay_are_the_trainers(kind):
    if kind == "adapter":
        adapter = LoraConfig(target_modules=["q_proj"], use_dora=True, modules_to_save=["norm"])
        model = get_peft_model(load(tiny_model("base", attention_bias=True)), adapter)
    else:
        model = AutoModel.from_pretrained((encoder if "bert" in kind else tiny_model)("base", kind))
    decayed = Trainer.get_decay_parameter_names(None, model)
    expected = {weight for name, weight in model.named_parameters() if name not in decayed}
    assert expected and groups.norms_and_biases(model) == expected


def test_a_resumed_run_equals_the_textbook_loop_with_the_trainers_groups(chats):
    model = load(tiny_model("base", attention_bias=True))
    for epochs in (0.5, 2):
        nodes = {"tuner.type": "full", "train.optimizer.momentum": 0.9, "train.max_epochs": epochs}
        train("base", chats, SPARING, nodes, resume=True)
    optimizer = torch.optim.SGD(trainers_groups(model), momentum=0.9)
    expected, _ = textbook("base", chats, epochs=2, model=model, optimizer=lambda _: optimizer)
    assert weight_gap(load("run/model"), expected) < 1e-5


def test_lora_plus_keeps_its_rates(llama, chats):
    tuner = {"lora_plus": 4, "target_modules": ["q_proj"], "modules_to_save": ["model.norm"]}
    train(llama, chats, SPARING, {"tuner": tuner})
    base = load(llama)
    torch.manual_seed(42)
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj"], modules_to_save=["model.norm"])
    model = get_peft_model(base, adapter)
    optimizer = torch.optim.SGD(trainers_groups(model, lambda name: 0.4 if "lora_B" in name else 0.1))
    expected, _ = textbook(llama, chats, model=model, optimizer=lambda _: optimizer)
    assert weight_gap(load("run/model"), expected) < 1e-5


@pytest.mark.parametrize("name", [*sorted(set(registry.BUILT_IN["optimizers"]) - {"torch"}), "Adagrad", "RAdam"])
@pytest.mark.parametrize("with_others", [False, True])
def test_no_optimizer_decays_them(name, with_others):
    kind, options = (name, {}) if name.islower() else ("torch", {"name": name})
    component = registry.resolve("optimizers", kind)
    spared, other = (torch.nn.Parameter(torch.ones(4, 4)) for _ in range(2))
    members = {groups.Group(is_undecayed=True): [spared]} | ({groups.Group(): [other]} if with_others else {})
    built = groups.build(component(component.Options(lr=0.1, weight_decay=0.5, **options)), members)
    spared.grad, other.grad = torch.zeros(4, 4), torch.zeros(4, 4)
    built.step()
    assert (spared == 1).all() and (other < 1).all() == with_others


def test_an_optimizer_that_keeps_its_decay_elsewhere_is_refused(llama, chats):
    Path("mine.py").write_text(ELSEWHERE)
    with pytest.raises(UserError, match="has no `weight_decay` in its parameter groups"):
        train(llama, chats, SPARING, {"train.optimizer.type": "mine.py:Elsewhere"})
