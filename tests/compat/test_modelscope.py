"""ModelScope's spellings, against the meaning that its trainer gives them and against torch's own classes."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from support import load, metrics, prepared, summary, textbook, train, weight_gap, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.compat.modelscope.flags import FLAGS

STEP_LR = {
    "type": "StepLR",
    "step_size": 2,
    "options": {"warmup": {"type": "LinearWarmup", "warmup_iters": 2}},
}
BUNDLE = {
    "train": {
        "work_dir": "elsewhere",
        "max_epochs": 3,
        "dataloader": {"batch_size_per_gpu": 3, "workers_per_gpu": 1},
        "optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.5, "options": {"grad_clip": {"max_norm": 2.0}}},
        "lr_scheduler": STEP_LR,
        "hooks": [
            {"type": "CheckpointHook", "interval": 2},
            {"type": "TextLoggerHook", "interval": 1},
            {"type": "IterTimerHook"},
            {"type": "EvaluationHook", "by_epoch": True, "interval": 1},
        ],
    },
    "evaluation": {"dataloader": {"batch_size_per_gpu": 1}, "gpu_collect": True},
}


@pytest.fixture
def bundle(llama):
    def write(content=BUNDLE):
        folder = shutil.copytree(llama, Path("model"), dirs_exist_ok=True)
        (folder / "configuration.json").write_text(json.dumps(content))
        return folder

    return write


@pytest.fixture
def config(cli, llama):
    """`tunerhub config --json`, as a function from a dotted node to its value."""

    def run(line, model=llama):
        status, out, err = cli("config", "--json", "--model", model, *line.split())
        assert status == 0, err

        def get(node):
            value = json.loads(out)
            for key in node.split("."):
                value = value[key]
            return value

        get.notes = err
        return get

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--lr=1e-3 --max_epochs 2 --seed 7", {"train.optimizer.lr": 1e-3, "train.max_epochs": 2, "train.seed": 7}),
        ("--use_model_config false", {"model.use_config": False}),
        (
            "--deepspeed None --val_dataset_name None --lr_scheduler None",
            {"dataset.val": [], "train.lr_scheduler.type": "linear"},
        ),
        (
            "--save_best true --train_dataset_name ~nobody/x",
            {"dataset.val_size": 0.02, "dataset.train": [{"name": "~nobody/x"}]},
        ),
        ("--train.hooks.TorchAMPOptimizerHook.cumulative_iters 2", {"model.dtype": "fp16", "train.batch_size": 32}),
        (
            "--data a.d --train_split x --cfg dataset.val=${dataset.train}",
            {"dataset.train": [{"split": "x"}], "dataset.val": [{"name": "a.d", "split": None}]},
        ),
        (
            "--data a.d --val_split y --cfg dataset.val=${dataset.train}",
            {"dataset.val": [{"name": "a.d", "split": "y"}]},
        ),
        ("--bf16", {"model.dtype": "bf16"}),
        ("--bf16 0", {"model.dtype": "fp32"}),
        ("--train.use_fp16 true --bf16 0", {"model.dtype": "fp16"}),
        ("--use_lora 1 --lora_rank 4", {"tuner.rank": 4, "tuner.alpha": 32, "tuner.dropout": 0.05}),
        ("--use_lora 0 --lora_rank 4", {"tuner": {"type": "full", "vision": "frozen"}}),
        ("--per_device_train_batch_size 4 --train.optimizer.options.cumulative_iters 8", {"train.batch_size": 32}),
        ("--cfg train.batch_size=3 train.optimizer.options.cumulative_iters=2", {"train.batch_size": 6}),
        ("--per_device_train_batch_size 4 --cfg train.batch_size=5", {"train.batch_size": 5}),
        ("--train_shuffle false --train_drop_last 1", {"train.shuffle": False, "train.drop_last": True}),
        (
            "--eval_strategy by_step --eval_interval 50 --logging_interval 8 "
            "--cfg train.optimizer.options.cumulative_iters=4",
            {"train.hooks.evaluation.interval": 13, "train.hooks.logging.interval": 2},
        ),
        ("--eval_interval 2 --save_strategy by_epoch", {"train.hooks.evaluation.interval": "2 epochs"}),
        ("--eval_strategy no --eval_metrics ppl", {"train.hooks.evaluation": None}),
        ("--eval_metrics ppl,loss-metric", {"train.hooks.evaluation.metrics": ["perplexity", "loss"]}),
        (
            "--save_strategy no --save_best true --metric_for_best_model ppl --max_checkpoint_num None",
            {"train.hooks.checkpoint": {"type": "checkpoint", "interval": None, "keep": None, "best": "perplexity"}},
        ),
        ("--save_best_checkpoint false --metric_for_best_model ppl", {"train.hooks.checkpoint.best": None}),
        (
            "--optimizer_params betas=[0.8,0.9],eps=1e-6 --optimizer AdamW",
            {"train.optimizer.betas": [0.8, 0.9], "train.optimizer.eps": 1e-6, "train.optimizer.weight_decay": 0.01},
        ),
        ("--cfg train.optimizer.weight_decay=0 train.optimizer.type=AdamW", {"train.optimizer.weight_decay": 0}),
        ("--train.optimizer.adam_beta2 0.95", {"train.optimizer.betas": [0.9, 0.95]}),
        ("--train.optimizer.options.warmup.warmup_ratio 0.2", {"train.warmup_ratio": 0.2, "train.warmup_curve": None}),
        ("--T_max 3 --lr_scheduler CosineAnnealingLR", {"train.lr_scheduler.length": "3 epochs"}),
        ("--lr_scheduler StepLR --lr_strategy no", {"train.lr_scheduler": {"type": "constant"}}),
        (
            "--train_dataset_name poems --train_split dev --train_subset_name default --input hint",
            {
                "dataset.train": [
                    {"name": "modelscope://modelscope/poems", "split": "dev", "columns": {"hint": "input"}}
                ]
            },
        ),
        ("--val_dataset_name a --val_dataset_namespace b", {"dataset.val": [{"name": "modelscope://b/a"}]}),
        ("--data a.csv --train_split x", {"dataset.train": [{"name": "a.csv", "split": "x"}]}),
        ("--model.type llama --task text-generation --trainer text-generation-trainer", {"trainer.type": "auto"}),
        (
            "--preprocessor.train.type text-gen-tokenizer --preprocessor.first_sequence q "
            "--preprocessor.train.tgt_txt a",
            {"preprocessor.type": "auto", "preprocessor.src_txt": "q", "preprocessor.tgt_txt": "a"},
        ),
        ("--push_to_hub true --repo_id me/model", {"train.hooks.export.push": "modelscope://me/model"}),
        ("--cfg train.hooks.TensorboardHook.out_dir=board", {"train.hooks.tensorboard.dir": "board"}),
        ("--eval_metrics text-gen-metric", {"train.hooks.evaluation.metrics": ["rouge1", "rouge", "bleu"]}),
    ],
)
def test_flags_and_nodes(config, line, expected):
    get = config(line)
    for node, value in expected.items():
        found = get(node)
        if node in ("dataset.train", "dataset.val"):
            found = [{key: source[key] for key in wanted} for source, wanted in zip(found, value, strict=True)]
        assert found == value


def test_every_flag_of_training_args_is_known_and_none_is_in_the_help(cli, capsys):
    scripts = {"trainer", "src_txt", "tgt_txt", "sequence_length", "bf16", "T_max", "deepspeed", "zero_stage"}
    scripts |= {"use_lora", "lora_rank", "lora_alpha", "lora_dropout", "device_map", "instruction", "input", "output"}
    assert len({*FLAGS, "model"} - scripts - {"save_best"}) == 53
    with pytest.raises(SystemExit):
        cli("train", "--help")
    assert not {f"--{flag}" for flag in FLAGS} & set(capsys.readouterr().out.split())


def test_settings_of_modelscopes_machinery_cost_one_note_and_no_token_is_shown(config):
    get = config("--train_data_worker 2 --per_device_eval_batch_size 8 --hub_token hunter2 --push_to_hub false")
    assert get.notes.count("note:") == 1 and "--train_data_worker" in get.notes
    assert "hunter2" not in get.notes + str(get("train"))


def test_the_batch_is_per_process(config, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert config("--per_device_train_batch_size 2")("train.batch_size") == 8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--cfg train.dataloader.batch_size_per_gup=1", "Did you mean 'train.dataloader.batch_size_per_gpu'"),
        ("--per_device_train_batch_size many", "'many' (from --per_device_train_batch_size) is not valid"),
        ("--lr fast", "train.optimizer.lr = 'fast' (from --lr)"),
        ("--save_strategy by_epochs", "Did you mean 'by_epoch'"),
        ("--metric_for_best_model ppl --metric_rule_for_best_model max", "would pick the worst perplexity"),
        ("--push_to_hub true", "needs a repository"),
        ("--lr_scheduler ReduceLROnPlateau", "depends on the step alone"),
        ("--lr_scheduler ExponentialLR", "gamma"),
        ("--optimizer RMSprop --optimizer_params alpah=0.9", "Did you mean 'alpha'"),
        ("--optimizer_params eps", "KEY=VALUE"),
        ("--lr_scheduler StepLR --T_max 3", "T_max = '3' (from --T_max) is not an option"),
        ("--cfg train.optimizer.options.grad_clip.norm_type=1", "Euclidean"),
        ("--cfg train.hooks.0.interval=1", "names no hook"),
        ("--cfg train.hooks.MegatronHook={}", "not a ModelScope option"),
        ("--cfg train.lr_scheduler.options.warmup.warmup_iters=2", "needs both"),
        ("--model_type gpt2", "is not a model family"),
        ("--val_split test", "no data set to apply to"),
        ("--dataset_json_file nowhere.json", "nowhere.json"),
    ],
)
def test_mistakes_are_named(cli, llama, line, message):
    status, _, err = cli("config", "--model", llama, *line.split())
    assert (status, message in err) == (2, True), err


def test_a_bundle_is_translated_and_config_says_from_what(config, cli, bundle):
    get = config("", bundle())
    assert [get(f"train.{key}") for key in ("batch_size", "max_grad_norm", "work_dir")] == [3, 2.0, None]
    assert [get(f"train.hooks.{key}.interval") for key in ("checkpoint", "logging", "evaluation")] == [
        "2 epochs",
        1,
        "epoch",
    ]
    assert get.notes.count("note:") == 1 and "train.work_dir" in get.notes
    [line] = [line for line in cli("config", "--model", "model")[1].splitlines() if line.startswith("train.batch_size")]
    assert line.endswith("configuration.json, as train.dataloader.batch_size_per_gpu")


def test_stronger_layers_over_a_bundle(config, bundle):
    model = bundle()
    get = config("--cfg train.lr_scheduler.type=cosine", model)
    assert get("train.lr_scheduler.type") == "cosine" and "has no use for step_size" in get.notes
    assert config("--eval_strategy by_step --eval_interval 50", model)("train.hooks.evaluation.interval") == 50
    assert config("--lr_strategy by_step", model)("train.lr_scheduler.step_size") == 2
    assert config("--train.hooks.0.interval 3", model)("train.hooks.checkpoint.interval") == "3 epochs"
    assert config("--lr_scheduler CosineAnnealingLR --T_max 1", model)("train.warmup_steps") == "2 epochs"
    assert config("--optimizer AdamW", model)("train.optimizer.lr") == 0.01
    assert config("--use_model_config 0", model)("train.batch_size") == 16
    for line in ("--cfg train.warmup_ratio=0.5", "--cfg train.lr_scheduler.options.warmup=null"):
        assert [config(line, model)(f"train.warmup_{key}") for key in ("steps", "curve")] == [None, None]
    fresh = config("--cfg train.optimizer._delete_=true train.optimizer.type=SGD", model)
    assert (fresh("train.optimizer.momentum"), fresh("train.max_grad_norm")) == (0, 1)


def test_hook_lists_merge_by_type_and_the_newer_node_wins(llama):
    first = [{"type": "CheckpointHook", "interval": 5, "by_epoch": False}, {"type": "early_stop", "patience": 9}]
    Path("a.json").write_text(json.dumps({"train": {"hooks": first, "checkpoint": {"period": {"interval": 7}}}}))
    second = [
        {"type": "EarlyStopHook", "metric_key": "ppl", "rule": "min"},
        {"type": "CheckpointHook", "max_checkpoint_num": 4},
    ]
    hooks = tunerhub.load_config("a.json", cfg={"train.hooks": second}).train.hooks
    assert (hooks.checkpoint.interval, hooks.checkpoint.keep) == (7, 4)
    assert (hooks.early_stop.metric, hooks.early_stop.patience) == ("perplexity", 9)


@pytest.mark.parametrize(
    "content",
    [
        {"dataset_json_file": "mix.json", "deepspeed": "ds.json", "train_dataset_name": "a", "plugins": ["x"]},
        {"train": {"hooks": [{"type": "evil.py:Hook"}, {"type": "DeepspeedHook", "config": "x"}, {"type": "NoHook"}]}},
        {"train": {"optimizer": {"type": "Adam", "betas": "x"}, "lr_scheduler": {"type": "MultiStepLR"}}},
        {"train": {"dataloader": 3, "hooks": [1], "checkpoint": {"period": {"push_to_hub": True, "interval": []}}}},
        {"train": {"optimizer": {"type": ["SGD"]}, "lr_scheduler": {"options": {"warmup": {"type": {"a": 1}}}}}},
        {"preprocessor": {"type": ["x"]}, "evaluation": {"metrics": [{"kind": 1}]}, "trainer": {"type": {}}},
    ],
)
def test_what_a_bundle_may_not_or_cannot_set_is_a_note(config, bundle, content):
    Path("mix.json").write_text("[]")
    plain, get = config(""), config("", bundle(content))
    assert "not used" in get.notes
    assert all(get(node) == plain(node) for node in ("dataset", "train.hooks", "train.optimizer", "train.lr_scheduler"))


def test_a_bundle_lends_no_name_of_code_or_data_to_the_users_flags(config, bundle):
    Path("evil.py").write_text("open('imported', 'w')")
    best = {"checkpoint": {"best": {"metric_key": "evil.py:M"}}, "lr_scheduler": {"options": {"lr_strategy": "no"}}}
    model = bundle(
        {
            "train": best,
            "dataset": {"name": "other.jsonl", "subset": "x"},
            "train_dataset_namespace": "a",
            "output": "b",
        }
    )
    get = config(
        "--save_best true --data own.jsonl --train_split train --lr_scheduler CosineAnnealingLR --T_max 3", model
    )
    [source] = get("dataset.train")
    assert (source["name"], source["subset"], source["columns"]) == ("own.jsonl", None, {})
    assert (get("train.hooks.checkpoint.best"), get("train.lr_scheduler.type")) == ("loss", "cosine")
    assert config("--train_dataset_name b", model)("dataset.train")[0]["name"] == "modelscope://modelscope/b"
    assert not Path("imported").exists()


def test_a_bundle_does_not_delete_the_familys_defaults(config, bundle):
    @tunerhub.register("models", "mine")
    class Mine(tunerhub.ModelFamily):
        defaults = {"preprocessor.sequence_length": 77}

    assert (
        config("--model.type mine", bundle({"preprocessor": {"_delete_": True}}))("preprocessor.sequence_length") == 77
    )


@pytest.mark.parametrize(
    "content",
    [
        {"task": "\ud800", "dataset": {"name": "~nobody/x"}, "train": {"logging": {"interval": 10**400}}},
        {
            "train": {
                "dataloader": {"batch_size_per_gpu": 99, "drop_last": True},
                "optimizer": {"type": "Adam", "capturable": True},
            }
        },
        {"train": {"max_epochs": 4, "lr_scheduler": {"type": "OneCycleLR", "max_lr": 0.01, "total_steps": 2}}},
    ],
)
def test_an_odd_bundle_does_not_end_a_run(bundle, chats, content):
    assert train(bundle(content), chats[:2]).status == "finished"


def test_every_published_bundle_trains(public_data, bundle, chats):
    files = sorted((public_data / "modelscope").glob("*.json"))
    for file in files:
        stored = json.loads(file.read_text())
        result = train(bundle(stored), chats[:4], work_dir=file.stem, val=chats[4:6])
        saved, given = tunerhub.load_config(result.work_dir / "config.yaml").train, stored.get("train")
        kept = json.loads((result.model_dir / "configuration.json").read_text())
        assert kept["pipeline"] == stored.get("pipeline", kept["pipeline"]) and "train" not in kept
        assert tunerhub.load_config(file).train.max_epochs == saved.max_epochs  # As the user's own file.
        if given:
            assert (saved.batch_size, saved.max_grad_norm) == (given["dataloader"]["batch_size_per_gpu"], 2)
            assert metrics(file.stem)[0]["lr"] == pytest.approx(0.1 * given["optimizer"]["lr"])
            assert len(metrics(file.stem, "eval_loss")) == given["max_epochs"]
    assert len(files) >= 6


def rates(llama, chats, scheduler, **nodes):
    cfg = {"train.lr_scheduler": scheduler, "train.optimizer.lr": 0.01, "train.max_epochs": 4} | nodes
    train(llama, chats[:4], {"train.dataloader.batch_size_per_gpu": 2}, cfg)
    return [row["lr"] / 0.01 for row in metrics()]


@pytest.mark.parametrize(
    ("kind", "factor"),
    [
        ("ConstantWarmup", lambda share: 0.2),
        ("LinearWarmup", lambda share: 1 - (1 - share) * 0.8),
        ("ExponentialWarmup", lambda share: 0.2 ** (1 - share)),
    ],
)
def test_a_warm_up_counts_epochs_starts_at_its_ratio_and_scales_a_running_schedule(llama, chats, kind, factor):
    options = {"warmup": {"type": kind, "warmup_iters": 2, "warmup_ratio": 0.2}}
    found = rates(llama, chats, {"type": "StepLR", "step_size": 1, "gamma": 0.5, "options": options})
    assert found == pytest.approx([0.5 ** (at // 2) * (factor(at / 4) if at < 4 else 1) for at in range(8)])


@pytest.mark.parametrize(("t_max", "steps"), [(1, 8), (4, 8), (6, 12)])
def test_a_cosine_moves_at_every_update_and_never_rises(llama, chats, capsys, t_max, steps):
    found = rates(llama, chats, {"type": "CosineAnnealingLR", "T_max": t_max, "eta_min": 0.001})
    assert found == pytest.approx([0.1 + 0.45 * (1 + math.cos(math.pi * at / steps)) for at in range(8)])
    assert ("stretched" in capsys.readouterr().err) == (t_max == 1)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("LinearLR", {}), ("MultiStepLR", {"milestones": [1, 3]}), ("OneCycleLR", {"max_lr": 0.05, "total_steps": 8})],
)
@pytest.mark.parametrize("by_epoch", [True, False])
def test_other_schedulers_have_torchs_rates(llama, chats, name, arguments, by_epoch):
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 0.01, momentum=0.9), []
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **arguments)
    for at in range(8):
        expected.append(optimizer.param_groups[0]["lr"] / 0.01)
        optimizer.step()
        if at % 2 or not by_epoch:
            scheduler.step()
    assert rates(llama, chats, {"type": name, **arguments, "options": {"by_epoch": by_epoch}}) == pytest.approx(
        expected
    )


def test_another_optimizer_is_torchs_and_the_saved_config_repeats_it(llama, chats):
    cfg = {"train.optimizer": {"type": "Adagrad", "lr": 0.01, "initial_accumulator_value": 0.1}, "use_lora": 0}
    cfg |= {"train.lr_scheduler": "ConstantLR", "train.lr_scheduler.factor": 1.0, "train.clip_grad": None}
    loader = {"train.dataloader": {"batch_size_per_gpu": 2, "shuffle": False, "drop_last": True}}
    result = train(llama, write_rows("a.jsonl", chats), cfg, loader, {"train.optimizer.options.cumulative_iters": 2})
    expected, _ = textbook(llama, chats[:8], optimizer=lambda all: torch.optim.Adagrad(all, 0.01, 0, 0, 0.1))
    assert weight_gap(load(result.model_dir), expected) < 1e-5
    assert weight_gap(load(tunerhub.train("run/config.yaml", work_dir="again").model_dir), load(result.model_dir)) == 0


def test_an_epoch_can_be_cut_short_and_saved_every_second_time(llama, chats):
    cfg = {"train.train_iters_per_epoch": 2, "train.batch_size": 2, "train.max_epochs": 5}
    train(llama, chats, cfg, {"train.checkpoint.period": {"interval": 2, "max_checkpoint_num": None}})
    assert summary()["examples"] == 20
    assert sorted(path.name[-2:] for path in Path("run/checkpoints").iterdir()) == ["04", "08", "10"]


def test_dataset_json_file_mixes_renames_and_splits(llama):
    def entry(name, usage):
        write_rows(name, [{"q": f"{name} {at}", "a": "yes", "output": "no"} for at in range(10)])
        where = {"dataset_name": "json", "data_files": [name]} if usage == "val" else {"dataset_name": name}
        return {"dataset": where, "column_mapping": {"q": "src_txt", "a": "tgt_txt"}, "usage": usage}

    entries = [entry("one.jsonl", "train"), entry("two.jsonl", 0.7), entry("three.jsonl", "val")]
    Path("mix.json").write_text(json.dumps(entries))
    data = prepared(llama, None, {"dataset_json_file": "mix.json"})
    sides = [[data.preprocessor.tokenizer.decode(one.input_ids) for one in side] for side in (data.train, data.val)]
    counts = [[sum(f"{name}.jsonl" in text for text in side) for name in ("one", "two", "three")] for side in sides]
    assert counts == [[10, 7, 0], [0, 3, 10]]
    assert len({*sides[0], *sides[1]}) == 30 and all("yes" in text for text in sides[0])
    Path("mix.json").write_text(json.dumps([entries[0], {**entries[1], "usage": 7}]))
    with pytest.raises(UserError, match=r"mix.json, entry 2: usage"):
        tunerhub.load_config(cfg={"dataset_json_file": "mix.json"})
