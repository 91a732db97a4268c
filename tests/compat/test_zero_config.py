"""Users' DeepSpeed JSON, and what is refused before any rank starts."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from launching import TUNERHUB, completed, free_port
from support import PLAIN_SGD, SHORT_REPORT, load, metrics, summary, textbook, train, weight_gap, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.compat.deepspeed_json import ZeroConfig
from tunerhub.config import yaml_text
from tunerhub.distributed import agreement, ranks

CONFIGS = Path(__file__).parents[2] / "configs"
OWN = {
    "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}, "reduce_bucket_size": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "betas": [0.8, 0.9], "eps": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 7}},
    "bf16": {"enabled": True},
    "gradient_clipping": 0,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 3,
}


def configured(content, **nodes):
    Path("ds.json").write_text(json.dumps(content))
    return tunerhub.load_config(cfg={"train.hooks.deepspeed.config": "ds.json"} | nodes)


def test_the_file_sets_what_the_user_left_unset(capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    cfg = configured(OWN)
    train, hook = cfg.train, cfg.train.hooks.deepspeed
    assert (hook.stage, hook.offload_param, hook.offload_optimizer, cfg.model.dtype) == (3, True, False, "bf16")
    assert (train.optimizer.lr, train.optimizer.betas, train.optimizer.eps) == (1e-5, [0.8, 0.9], 1e-8)
    assert (train.lr_scheduler.type, train.warmup_steps, train.max_grad_norm, train.batch_size) == (
        "constant",
        7,
        None,
        24,
    )
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("node", "value", "key"),
    [
        ("train.lr_scheduler.type", "cosine", "scheduler.type = 'WarmupLR'"),
        ("train.optimizer.type", "sgd", "optimizer.type = 'AdamW'"),
        ("train.optimizer.lr", 0.5, "optimizer.params.lr = 1e-05"),
        ("train.warmup_ratio", 0.5, "scheduler.params.warmup_num_steps = 7"),
        ("train.max_grad_norm", 1.0, "gradient_clipping = 0"),
        ("train.batch_size", 16, "train_micro_batch_size_per_gpu = 2"),
        ("model.dtype", "fp32", "bf16.enabled = True"),
        ("train.hooks.deepspeed.stage", 2, "zero_optimization.stage = 3"),
    ],
)
def test_a_key_that_contradicts_the_users_config_is_named_and_loses(capsys, node, value, key):
    found = configured(OWN, **{node: value})
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"warning: ds.json: {key} is not used, because {node} = {value!r}")
    assert (found.train.warmup_steps is None) == (node == "train.warmup_ratio")
    for part in node.split("."):
        found = found[part]
    assert found == value


def test_older_spellings_are_read():
    cfg = configured({"bfloat16": {"enabled": True}, "zero_optimization": {"stage": 2, "cpu_offload": True}})
    assert (cfg.model.dtype, cfg.train.hooks.deepspeed.offload_optimizer) == ("bf16", True)


@pytest.mark.slow
def test_a_batch_that_is_counted_for_each_rank_stays_when_the_ranks_change(llama, chats, capsys):
    train(llama, chats, {"train.batch_size": 4})
    each = {
        "train.hooks.deepspeed": {"stage": 0, "config": {"train_micro_batch_size_per_gpu": 2}},
        "train.max_epochs": 2,
    }
    assert train(llama, chats, each, resume=True).steps == 6
    assert "train_micro_batch_size_per_gpu = 2 is not used, because train.batch_size = 4" in capsys.readouterr().err


def test_auto_is_filled_from_the_models_width():
    zero = ZeroConfig(OWN).complete(3, {"offload_param": True}, hidden=100)["zero_optimization"]
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    assert [zero[key] for key in sizes] == [10_000, 9_000, 1_000]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"optimizer": {"type": "Lamb"}}, r"'Lamb' \(from ds.json, as optimizer.type\) is not an optimizer"),
        ({"zero_optimization": {"stage": 4}}, r"from ds.json, as zero_optimization.stage"),
        ({"zero_optimization": True}, "zero_optimization must be an object"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "'nvme' can't be used"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel can't be used"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights can't be used"),
        ({"optimizer": {"type": "AdamW", "params": {"amsgrad": True}}}, "amsgrad = True can't be honoured"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction = False can't be"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-6}}}, "warmup_min_lr = 1e-06 can't be"),
        ({"progressive_layer_drop": {"enabled": True}}, "progressive_layer_drop can't be used"),
        ({"gradient_accumulation_steps": 4}, "alone doesn't say how many examples an update has"),
        ([], "ds.json"),
    ],
)
def test_a_file_that_cannot_be_obeyed_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        configured(content)


def test_modelscopes_flags_find_the_file_beside_the_model(cli, llama):
    shutil.copy(CONFIGS / "deepspeed-zero2-offload.json", shutil.copytree(llama, "model") + "/ds.json")
    status, out, err = cli("config", "--json", "--model", "model", "--deepspeed", "ds.json", "--zero_stage", 1)
    hook = json.loads(out)["train"]["hooks"]["deepspeed"]
    assert (status, hook["stage"], hook["offload_optimizer"]) == (0, 1, True) and "zero_optimization.stage = 2" in err


def test_left_unset_the_batch_has_an_example_for_each_rank(cli, llama):
    def batch(*flags):
        return json.loads(cli("config", "--json", "--model", llama, *flags)[1])["train"]["batch_size"]

    assert [batch("--nproc-per-node", 8, "--nnodes", nodes) for nodes in (2, 8)] == [16, 64]
    assert batch("--nproc-per-node", 64, "--cfg", "train.batch_size=4") == 4


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "2"}, [], "mpirun started 2 copies of this command, and each would train alone"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, [], "srun started 4 copies"),
        ({"TORCHELASTIC_MAX_RESTARTS": "1"}, [], "--max-restarts needs the run's folder"),
        ({"TORCHELASTIC_RUN_ID": "a"}, ["--nproc-per-node", "2"], "one has already started this process"),
        ({}, ["--nproc-per-node", "many"], "--nproc-per-node or --nnodes is not valid"),
        ({}, ["--nnodes", "2", "--node-rank", "2"], "--node-rank"),
        ({}, ["--cfg", "train.hooks.deepspeed.offload_param=true"], "offload_param needs stage 3, but the stage is 2"),
    ],
)
def test_a_launch_that_would_go_wrong_is_refused(cli, llama, chats, monkeypatch, variables, flags, message):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    status, _, err = cli("train", "--model", llama, "--data", write_rows("a.jsonl", chats), *flags)
    assert (status, message in err) == (2, True), err


def test_a_library_of_another_version_is_named_with_its_rank(monkeypatch):
    monkeypatch.setattr(ranks, "gather", lambda own: [own, own, own | {"torch": "2.14.0"}])
    with pytest.raises(UserError, match=r"rank 2 differs from rank 0: torch is '2\.14\.0' there and '2\.13\.0'"):
        agreement.check_same({"peft": "0.22", "torch": "2.13.0"}, "")


@pytest.mark.slow
def test_zero_3_runs_in_one_plain_process_with_no_compiler_and_no_chatter(llama, chats):
    nodes = PLAIN_SGD | {"tuner": "full", "train.hooks.deepspeed.stage": 3, "train.lr_scheduler.type": "constant"}
    Path("job.yaml").write_text(yaml_text.dump(nodes))
    arguments = ["train", "job.yaml", "--model", llama, "--data", write_rows("a.jsonl", chats), "--work-dir", "run"]
    status, out, err = completed([sys.executable, *TUNERHUB, *arguments], PATH="")
    assert status == 0, err
    assert (status, len(out.splitlines()), len(err.splitlines()), summary()["engine"]) == (0, 7, 6, "ZeRO-3"), out + err
    expected, history = textbook(llama, chats)
    assert weight_gap(load("run/model"), expected) < 1e-5
    assert [row["grad_norm"] for row in metrics()] == pytest.approx([norm for _, norm in history], rel=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("python")
def test_the_slurm_example_runs_with_stand_ins_for_slurms_commands(llama, chats):
    nodes = {"model.name": str(llama), "dataset.train": write_rows("a.jsonl", chats)}
    Path("job.yaml").write_text(yaml_text.dump(nodes | SHORT_REPORT))
    scripts = {
        "scontrol": "echo 127.0.0.1",
        "srun": 'SLURM_STEP_NUM_TASKS=2 "$@" & other=$!; SLURM_STEP_NUM_TASKS=2 "$@" && wait $other',
    }
    for name, text in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    slurm = {
        "SLURM_NNODES": 2,
        "SLURM_GPUS_ON_NODE": 1,
        "SLURM_JOB_ID": 1,
        "SLURM_JOB_NODELIST": "a",
        "PORT": free_port(),
    }
    path = os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]])
    status, out, err = completed(["bash", CONFIGS / "slurm.sbatch", "job.yaml", "run"], PATH=path, **slurm)
    assert (status, out.count("finished"), summary()["engine"], summary()["world_size"]) == (0, 1, "ZeRO-3", 2), err
