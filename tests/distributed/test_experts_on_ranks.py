"""Adapters on fused experts on two ranks, against the textbook. All the cases share one launch."""

import json
from pathlib import Path

import pytest
import torch
from expert_support import ON_EXPERTS, mixture, stock_adapters
from launching import launch_folder, run_cases
from support import PLAIN_SGD, conversations, load, textbook, weight_gap, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("experts on ranks")]

ROWS = conversations(5)  # The last update has one row, so a rank has none.
LAYERS = {"mixtral": ["o_proj"], "gpt_oss": ["o_proj"], "llama4_text": ["o_proj"], "jetmoe": ["kv_proj"]}
LAYERS["glm4_moe"] = ["model.layers.1.mlp.shared_experts.down_proj"]
FRUGAL = {f"stage3_{key}": 0 for key in ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")}
COUNTING = {"train.hooks.a.type": f"{Path(__file__).with_name('expert_hooks.py')}:CountingWhole"}


def zero(stage):
    return {"train.hooks.deepspeed": {"stage": stage, "config": {"zero_optimization": FRUGAL}}} if stage else {}


ADAPTED = {
    **{f"stage-{stage}": ("mixtral", zero(stage)) for stage in range(3)},
    "stage-3": ("mixtral", zero(3) | COUNTING),
    "recomputed": ("gpt_oss", zero(3) | {"train.gradient_checkpointing": True}),
    "dense-products": ("llama4_text", zero(3) | COUNTING),
    "one-block": ("glm4_moe", zero(3)),
    "without-a-block": ("jetmoe", zero(3)),
}
OTHERS = {tuner: ("mixtral", PLAIN_SGD | {"tuner.type": tuner} | zero(3) | COUNTING) for tuner in ("lora", "full")}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with launch_folder(tmp_path_factory) as folder:
        for kind in LAYERS:
            mixture(kind, kind)
        rows = write_rows("rows.jsonl", ROWS)
        adapted = {
            name: (kind, ON_EXPERTS | {"tuner.target_modules": LAYERS[kind]} | cfg)
            for name, (kind, cfg) in ADAPTED.items()
        }
        cases = {
            name: {"model": kind, "data": rows, "work_dir": name, "cfg": cfg}
            for name, (kind, cfg) in (adapted | OTHERS).items()
        }
        run_cases(cases, 2, 600)
    return folder


@pytest.fixture(autouse=True)
def inside(isolated, launched, monkeypatch):
    monkeypatch.chdir(launched)


@pytest.mark.parametrize("name", ADAPTED)
def test_the_update_is_the_textbooks(name):
    assert json.loads(Path(f"{name}.0.json").read_text())["outcome"] == "finished"
    kind = ADAPTED[name][0]
    stock = stock_adapters(load(kind), LAYERS[kind])
    textbook(kind, ROWS, model=stock, optimizer=lambda weights: torch.optim.SGD(weights, 0.05))
    assert weight_gap(load(f"{name}/model"), stock) < 1e-5


@pytest.mark.parametrize("name", ["stage-3", "dense-products", *OTHERS])
def test_under_zero_3_no_layers_experts_stay_whole_until_the_backward_pass(name):
    assert json.loads(Path(name, "whole.json").read_text()) == [{"gathered": 4, "kept": 0}]
