import math

import pytest
import torch
import transformers
from support import metrics, summary, train

from tunerhub import registry
from tunerhub.optim.schedules import Timeline


def factors(name, total, warmup, **options):
    cls = registry.resolve("lr_schedulers", name)
    schedule = cls(cls.Options(**options))
    schedule.fit(Timeline(total, warmup))
    return [schedule.factor(step) for step in range(1, total + 1)]


@pytest.mark.parametrize("name", ["linear", "cosine", "constant"])
def test_after_the_warm_up_the_rates_are_transformers(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    stock = transformers.get_scheduler(name, optimizer, num_warmup_steps=4, num_training_steps=30)
    assert factors(name, 30, 4) == pytest.approx([0.25, 0.5, 0.75, 1, *map(stock.lr_lambdas[0], range(4, 30))])


def test_step_wsd_and_floors():
    assert factors("step", 6, 1, step_size=2, gamma=0.5) == [1, 1, 1, 0.5, 0.5, 0.25]
    assert factors("step", 6, 0) == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.01])
    assert factors("wsd", 8, 0, decay_ratio=0.5, min_ratio=0.2) == pytest.approx([1, 1, 1, 1, 1, 0.8, 0.6, 0.4])
    assert factors("cosine", 2, 0, min_ratio=0.5) == pytest.approx([1, 0.75])


@pytest.mark.parametrize("name", registry.BUILT_IN["lr_schedulers"])
def test_no_update_runs_at_a_rate_of_zero(name):
    for total in (1, 2, 7, 1000):
        for warmup in (0, 1, total, total + 5):
            assert all(factor > 0 and round(factor, 12) <= 1 for factor in factors(name, total, warmup))


@pytest.mark.slow
def test_the_logged_rates_are_the_cosine(llama, chats):
    train(llama, chats[:1], {"train.lr_scheduler.type": "cosine", "train.max_steps": 100, "train.warmup_ratio": 0.07})
    expected = [k / 7 for k in range(1, 8)] + [(1 + math.cos(math.pi * k / 93)) / 2 for k in range(93)]
    assert [row["lr"] for row in metrics()] == pytest.approx([2e-4 * factor for factor in expected])


@pytest.mark.parametrize("name", registry.BUILT_IN["optimizers"])
def test_every_optimizer_lowers_the_loss(llama, chats, name):
    lr = 0.1 if name in ("sgd", "adafactor") else 0.01
    train(llama, chats[:2], {"tuner.type": "full", "train.optimizer": {"type": name, "lr": lr}, "train.max_steps": 8})
    assert summary()["metrics"]["loss"] < 0.8 * metrics()[0]["loss"]


@pytest.mark.parametrize(("name", "stock"), [("adamw", "AdamW"), ("sgd", "SGD"), ("adafactor", "Adafactor")])
def test_defaults_are_torchs_except_weight_decay(name, stock):
    optimizer, weights = registry.resolve("optimizers", name), [torch.nn.Parameter(torch.zeros(2))]
    expected = getattr(torch.optim, stock)(weights, lr=0.5, weight_decay=0.0).defaults
    assert optimizer(optimizer.Options(lr=0.5)).build(weights).defaults == expected
