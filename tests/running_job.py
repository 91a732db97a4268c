"""A job of six steps for tests that launch it, and disturb it."""

import time
from pathlib import Path

import pytest
from launching import ON_RANKS, outcome
from support import PLAIN_SGD, load, metrics, weight_gap, write_rows

import tunerhub
from tunerhub.config import yaml_text

RUN = ["train", "job.yaml", "--work-dir", "run"]


@pytest.fixture(autouse=True)
def job(llama, chats):
    momentum = {"train.optimizer.momentum": 0.5, "train.optimizer.lr": 0.02, "train.max_epochs": 2, "tuner": "full"}
    nodes = {"model.name": str(llama), "dataset.train": write_rows("rows.jsonl", chats), **PLAIN_SGD, **momentum}
    Path("job.yaml").write_text(yaml_text.dump(nodes | {"train.hooks.checkpoint.interval": 2}))


def mishap(step, rank, what):
    return f"train.hooks.mishap={{type: '{ON_RANKS}:Mishap', step: {step}, rank: {rank}, what: '{what}'}}"


def assert_as_in_one_process():
    expected = tunerhub.train("job.yaml", work_dir="alone")
    assert weight_gap(load("run/model"), load(expected.model_dir)) < 1e-5
    assert [row["step"] for row in metrics()] == [1, 2, 3, 4, 5, 6]


def wait_for(path, *processes):
    while not Path(path).exists():
        assert all(process.poll() is None for process in processes), [outcome(one, 60) for one in processes]
        time.sleep(0.05)
