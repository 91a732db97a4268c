import math
from pathlib import Path

import pytest
import torch
import transformers
from support import PLAIN_SGD, SHORT_REPORT, load, metrics, summary, train, weight_gap

from tunerhub import registry
from tunerhub.config.schema import Choice, TrainOptions
from tunerhub.errors import UserError
from tunerhub.optim.optimizers import AdamW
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


@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("cosine_with_min_lr", "cosine", {"min_lr": 0.1}),
        ("constant_with_warmup", "constant", {}),
    ],
)
@pytest.mark.parametrize(
    ("total", "warmup"), [(100, 0.07), (30, 0.05), (1, 0.03), (9, 0.0), (9, 1), (9, 4), (9, 9), (9, 20)]
)
def test_as_transformers_every_rate_is_the_trainers(theirs, ours, options, total, warmup):
    steps = transformers.TrainingArguments(warmup_steps=warmup, use_cpu=True).get_warmup_steps(total)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    stock = transformers.get_scheduler(theirs, optimizer, steps, total, scheduler_specific_kwargs=options)

    given = {"warmup_ratio" if isinstance(warmup, float) else "warmup_steps": warmup, "warmup_as_transformers": True}
    nodes = TrainOptions.model_construct(optimizer=Choice("adamw", AdamW, AdamW.Options(lr=0.5)), **given)
    cls = registry.resolve("lr_schedulers", ours)
    schedule = cls(cls.Options(**options))
    schedule.fit(Timeline.of(nodes, total, total))
    expected = pytest.approx(list(map(stock.lr_lambdas[0], range(total))), rel=1e-9, abs=0)
    assert [schedule.factor(step) for step in range(1, total + 1)] == expected


def test_a_run_has_the_steps_rates_and_weights_of_transformers_trainer(llama):
    rows = [{"input_ids": [3 + at, 9, 20 + at, 7], "labels": [3 + at, 9, 20 + at, 7]} for at in range(7)]
    optimizer = {"type": "adamw", "lr": 0.01, "weight_decay": 0.5, "eps": 1e-4}
    ours = {"optimizer": optimizer, "lr_scheduler": {"type": "cosine"}, "batch_size": 2, "shuffle": False}
    ours |= {"max_epochs": 1.6, "warmup_ratio": 0.3, "warmup_as_transformers": True, "decay_norms_and_biases": False}
    train(llama, rows, SHORT_REPORT, {"tuner.type": "full", "train": ours})

    theirs = {"learning_rate": 0.01, "weight_decay": 0.5, "adam_epsilon": 1e-4, "lr_scheduler_type": "cosine"}
    theirs |= {"per_device_train_batch_size": 2, "num_train_epochs": 1.6, "warmup_steps": 0.3, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        "stock", use_cpu=True, save_strategy="no", train_sampling_strategy="sequential", **theirs
    )
    stock = transformers.Trainer(load(llama), arguments, train_dataset=rows)
    stock.train()
    logged = [(row["step"], row["epoch"], row["learning_rate"]) for row in stock.state.log_history if "loss" in row]
    assert [(row["step"], row["epoch"], row["lr"]) for row in metrics()] == list(map(pytest.approx, logged))
    assert len(logged) == 7 and metrics()[0]["lr"] == 0
    assert weight_gap(load("run/model"), stock.model) < 1e-5
    assert Path("run/report.html").exists()


def test_a_part_of_an_epoch_is_evaluated_at_its_end_and_may_grow_but_not_shrink(llama, chats):
    for epochs in (0.5, 1.1):
        train(llama, chats, PLAIN_SGD, {"train.max_epochs": epochs}, val=chats[:1], resume=True)
    assert [row["step"] for row in metrics(key="eval_loss")][-3:] == [2, 3, 4]
    with pytest.raises(UserError, match=r"max_epochs = 0\.9 makes 3 steps, but .* a run of 4"):
        train(llama, chats, PLAIN_SGD, {"train.max_epochs": 0.9}, val=chats[:1], resume=True)


def test_a_whole_number_of_epochs_is_saved_as_an_integer(llama, chats):
    train(llama, chats[:1], {"train.max_epochs": 2.0})
    assert "max_epochs: 2\n" in Path("run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"max_epochs": math.inf}, "finite number"),
        ({"max_epochs": math.nan}, "train.max_epochs"),
        ({"warmup_as_transformers": True, "warmup_curve": {"shape": "linear"}}, "each say how the rate rises"),
    ],
)
def test_what_gives_no_schedule_is_refused(llama, chats, nodes, message):
    with pytest.raises(UserError, match=message):
        train(llama, chats, {"train": nodes})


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
