"""Two ranks against one process, which other tests hold to the textbook. All the cases share one launch."""

import json
import os
import re
from itertools import cycle
from pathlib import Path

import pytest
import torch
from head_support import encoder, labelled, with_head
from image_support import picture_rows, tiny_seeing_model
from launching import ON_RANKS, launch_folder, run_cases
from pair_support import feedback_rows, preference_rows
from safetensors.torch import load_file, save_file
from sampled_support import grpo, prompts, talkative_model
from support import (
    NO_REPORT,
    PLAIN_SGD,
    SHORT_REPORT,
    chat,
    conversations,
    load,
    metrics,
    summary,
    weight_gap,
    write_rows,
)

import tunerhub
from tunerhub.testing import tiny_model, tiny_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("one launch")]

ROWS = [*conversations(8), chat("a <new> one", "<new> two")]  # The last update has one row, so a rank has none.
BASE = PLAIN_SGD | {
    "train.micro_batch_tokens": 64,
    "preprocessor.plugins.special_tokens.add": ["<new>"],
    "train.hooks.evaluation": {"interval": 2, "metrics": ["perplexity"]},
}
FULL, LORA, QLORA = ({"tuner.type": name} for name in ("full", "lora", "qlora"))
# Under ZeRO-3 each adapter costs several collectives a pass. This is for the cases that are about something else.
FEW = {"tuner.target_modules": ["q_proj", "down_proj"]}
ADAMW = {"train.optimizer": {"type": "adamw", "lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1}, "train.max_steps": 4}
AS_TRAINER = {"train.decay_norms_and_biases": False, "train.warmup_as_transformers": True, "train.warmup_steps": 1}
STILL = {"train.optimizer.lr": 1e-12, "train.max_steps": 1}
CLIPPED = {"train.max_grad_norm": 0.1}
ANSWERS = {"train.hooks.answers.type": f"{ON_RANKS}:Answering"}
FINISH = {
    **SHORT_REPORT,
    "train.hooks.export.merge": True,
    "train.hooks.evaluation.metrics": ["perplexity", "token_accuracy", "rouge1"],
    "train.hooks.evaluation.max_new_tokens": 4,
}
VARIANTS = {
    "tuner": {"dora": True, "rslora": True, "lora_plus": 2, "modules_to_save": ["norm", "layers.0.mlp"]},
    "train.optimizer.lr": 0.01,
}
GENTLE = {"train.optimizer.lr": 0.01, "train.max_steps": 1, "train.micro_batch_tokens": 400}
ROOT = Path(__file__).parents[2]
FAMILIES = sorted(ROOT.glob("plugins/*/tests/data/*"))
PUBLISHED = sorted(Path(os.environ.get("TUNERHUB_TEST_DATA", "none")).glob("deepspeed/*.json"))


def zero(stage, **options):
    """Tiny tensors are partitioned and released like large ones."""
    config = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
    return {"train.hooks.deepspeed": {"stage": stage, "config": config, **options}} if stage else {}


def mishap(**options):
    return {"train.hooks.mishap": {"type": f"{ON_RANKS}:Mishap", **options}}


def sampled(trainer):
    """The teacher has no added token, and prompts alone have no perplexity."""
    evaluation = {"train.hooks.evaluation": {"interval": 2}, "train.max_steps": 3}
    return trainer | evaluation | {"preprocessor.plugins.special_tokens.add": []}


REUSED = sampled(grpo(beta=0.2, updates_per_batch=2, epsilon=0.05, max_new_tokens=4))
TAUGHT = sampled({"trainer": {"type": "distill", "teacher": "tied", "on_policy": 0.5, "max_new_tokens": 4}})
HEADS = {"train.hooks.evaluation": {"interval": 2}, "train.optimizer.lr": 0.02}
CLASSIFY = HEADS | {"trainer.type": "classify", "trainer.class_weights": "balanced"}
REWARD = HEADS | {"trainer.type": "reward"}
KTO = {"trainer.type": "kto", "trainer.undesirable_weight": 2, "train.optimizer.lr": 0.02}
JUDGED = sampled(grpo(rewards={"model": {"name": "judge"}}, max_new_tokens=4))
SEEING = ("smolvlm", "llava", "gemma3", "qwen2_5_vl", "qwen3_5")
ALL = {"tuner.vision": "all"}
RECOMPUTED = {"train.gradient_checkpointing": True}
# By name: the model, what both runs share, and what only the ranks get.
SAME = {
    **{f"stage{stage}-{one['tuner.type']}": ("llama", one, zero(stage)) for stage in range(4) for one in (LORA, FULL)},
    "one-rank-answers": ("llama", FEW | ANSWERS, {}),
    "tied-lora": ("tied", FEW | ANSWERS | {"train.gradient_checkpointing": True}, zero(3)),
    "tied-full": ("tied", FULL | CLIPPED | ANSWERS | {"train.gradient_checkpointing": True}, zero(3)),
    "finish-ddp": ("llama", LORA | FINISH, {}),
    "finish-3": ("llama", FEW | FINISH, zero(3)),
    **{
        f"{name}-{stage}": ("llama", tuner | {"trainer.type": name, "train.optimizer.lr": 0.02}, zero(stage))
        for name, stage, tuner in (("dpo", 0, LORA), ("dpo", 3, FULL), ("orpo", 0, FULL), ("simpo", 3, FEW))
    },
    **{
        f"{name}-{stage}-{'full' if tuner is FULL else 'lora'}": ("talkative", nodes | tuner, zero(stage))
        for name, nodes, engines in (
            ("grpo", REUSED, ((0, LORA), (1, FEW), (2, FULL), (3, FEW), (3, FULL))),
            ("distill", TAUGHT, ((0, LORA), (2, FEW), (3, FULL))),
        )
        for stage, tuner in engines
    },
    **{
        f"{name}-{model}-{stage}": (model, nodes | tuner, zero(stage))
        for name, nodes, model, engines in (
            ("classify", CLASSIFY, "llama", ((0, LORA), (2, FULL), (3, FEW))),
            ("classify", CLASSIFY | SHORT_REPORT, "bert", ((0, FULL), (1, LORA), (3, FULL))),
            ("classify", CLASSIFY, "modernbert", ((3, LORA),)),
            ("reward", REWARD, "llama", ((0, FULL), (1, FEW), (2, FEW), (3, FULL))),
            ("kto", KTO, "llama", ((0, LORA), (1, FULL), (2, FEW), (3, FULL))),
        )
        for stage, tuner in engines
    },
    "grpo-judged-3": ("talkative", JUDGED | FEW, zero(3)),
    "grpo-persistent": ("talkative", REUSED | FEW, {"train.hooks.deepspeed": {"stage": 3}}),
    "grpo-offload": ("talkative", REUSED | FEW, zero(3, offload_optimizer=True, offload_param=True)),
    **{f"variants-{stage}": ("llama", VARIANTS, zero(stage)) for stage in (0, 2, 3)},
    "as-trainer-1": ("llama", VARIANTS | FEW | ADAMW | AS_TRAINER, zero(1)),
    "packs": ("llama", FEW | {"train.pack_length": 300, "train.batch_size": 2}, {}),
    "whole-tied": ("tied", FEW | {"tuner.modules_to_save": ["lm_head"]}, zero(3)),
    **{f"freeze-{stage}": ("llama", {"tuner": {"type": "freeze", "last_layers": 1}}, zero(stage)) for stage in (0, 3)},
    "loading": ("llama", FEW | {"tuner.type": f"{ON_RANKS}:Counting"}, zero(3)),
    "padded": ("llama", FULL | {"train.packing": "off"}, zero(3)),
    "head-adapted": (
        "llama",
        {"tuner.target_modules": ["lm_head", "q_proj"], "preprocessor.plugins": {"special_tokens": None}},
        zero(3),
    ),
    "offload-1": ("llama", LORA | CLIPPED, zero(1, offload_optimizer=True)),
    "offload-2": ("llama", FULL | CLIPPED | ADAMW, zero(2, offload_optimizer=True)),
    "offload-3": ("llama", FULL | CLIPPED, zero(3, offload_optimizer=True, offload_param=True)),
    "qlora-ddp": ("llama", QLORA, {}),
    "qlora-2": ("llama", QLORA, zero(2)),
    "qlora-3": ("llama", QLORA | FEW | ANSWERS, zero(3)),
    "fused-experts": ("mixtral", FULL, zero(3)),
    "fused-experts-lora": ("mixtral", LORA, zero(3)),
    "listed-experts-2": ("switch_transformers", FULL, zero(2)),
    "listed-experts-3": ("switch_transformers", {"tuner.target_modules": ["q", "wi"]}, zero(3)),
    "unrouted-experts-2": ("switch_transformers", FULL | ADAMW, zero(2)),
    **{f"idle-{stage}": ("llama", ADAMW | {"tuner.type": f"{ON_RANKS}:Spare"}, zero(stage)) for stage in range(4)},
    "short-of-memory": ("llama", FULL, {"train.hooks.short.type": f"{ON_RANKS}:ShortOfMemory"}),
    **{
        f"some-recomputed-{stage}": ("llama", FULL, zero(stage) | {"train.hooks.a.type": f"{ON_RANKS}:RecomputingSome"})
        for stage in (0, 3)
    },
    "new-end-token": ("other-end", FEW, zero(3)),
    "encoder-decoder": ("t5", FULL | ANSWERS, zero(3)),
    **{
        f"images-{name}-{stage}": (f"sees-{family}", nodes | {"train.optimizer.lr": 0.02} | others, zero(stage))
        for name, family, stage, nodes, others in (
            ("ddp", "smolvlm", 0, LORA | ALL, {}),
            ("projector", "llava", 1, FULL, {"tuner.vision": "projector"}),
            ("tower", "qwen2_5_vl", 2, FULL | ALL, ADAMW),
            ("frozen", "smolvlm", 3, FEW, FINISH),
            ("tower", "llava", 3, FULL | ALL, RECOMPUTED | ADAMW),
            ("padded", "gemma3", 3, FEW, {"tuner.vision": "projector"} | RECOMPUTED),
            ("hybrid", "qwen3_5", 3, FULL | ALL, {}),
            ("dpo", "qwen2_5_vl", 3, FEW | ALL, {"trainer.type": "dpo"}),
        )
    },
    "hybrid-lora-3": ("hybrid", FEW | ANSWERS | RECOMPUTED, zero(3)),
    "hybrid-full-3": ("hybrid", FULL | {"train.micro_batch_tokens": 200}, zero(3)),
    "frozen-tower": ("gemma3", FULL, zero(3)),
    "best": (
        "llama",
        FULL | {"train.optimizer.lr": 1.0, "train.hooks.checkpoint.best": "loss", "train.hooks.evaluation.interval": 1},
        zero(3),
    ),
    **{
        f"{folder.name}-{one['tuner.type']}": (str(folder), one | GENTLE, zero(3))
        for folder, one in zip(FAMILIES, cycle((LORA, FULL)))
    },
    **{file.stem: ("llama", FULL, {"train.hooks.deepspeed.config": str(file)}) for file in PUBLISHED},
}
SPEAKING = ("short-of-memory", "some-recomputed-0", "some-recomputed-3")
ROUNDED = {
    **{f"bf16-{stage}-full": ("llama", FULL | {"model.dtype": "bf16"}, zero(stage)) for stage in range(4)},
    "bf16-3-lora": ("llama", FEW | {"model.dtype": "bf16"}, zero(3)),
    "fp16-ddp": ("llama", LORA | {"model.dtype": "fp16"}, {}),
    "fp16-2": ("llama", FULL | {"model.dtype": "fp16"}, zero(2, offload_optimizer=True)),
    "fp16-3": ("llama", FEW | {"model.dtype": "fp16"}, zero(3)),
    "int8-3": ("llama", QLORA | FEW | {"tuner.bits": 8}, zero(3)),
}
# AdamW magnifies a gradient's rounding by up to lr / eps, which at the classifier's rate is too much on some CPUs.
DAMPED = {"train.optimizer.eps": 1e-3}
# The engine before a stop at step 2, and after it; None is one process. 33 wide, so that two ranks don't divide it.
RESUMED = {
    "3-to-one": (FULL, 3, None),
    "one-to-3": (FULL, None, 3),
    "2-to-3": (FEW, 2, 3),
    "ddp-to-1": (FULL, 0, 1),
    "3-to-2": (FEW, 3, 2),
    "as-trainer-2-to-3": (FULL | AS_TRAINER, 2, 3),
    "as-trainer-3-to-one": (VARIANTS | FEW | AS_TRAINER, 3, None),
    "grpo-3-to-ddp": (FEW | sampled(grpo(beta=0.2, updates_per_batch=3, max_new_tokens=4)), 3, 0),
    "classify-3-to-ddp": (FEW | CLASSIFY | DAMPED, 3, 0),
    "kto-2-to-3": (FEW | KTO, 2, 3),
    "dpo-3-to-2": (VARIANTS | FEW | {"trainer.type": "dpo"}, 3, 2),
}
DROPOUT = FEW | ADAMW | {"tuner.dropout": 0.2} | zero(3)
MANY_PASSES = FULL | {"model.dtype": "bf16", "train.micro_batch_tokens": 1, "train.batch_size": 400}
SUMMED = {
    "1": zero(1),
    "2": zero(2),
    "2-offload": zero(2, offload_optimizer=True),
    "3": zero(3, offload_optimizer=True),
}
BF16 = {"model.dtype": "bf16"}
WEIGHED = {
    **{f"weighed-{stage}": FULL | zero(stage) for stage in range(4)},
    **{f"weighed-{stage}-bf16": FULL | BF16 | zero(stage) for stage in (1, 2, 3)},
    "weighed-rounding": FULL | BF16 | {"train.optimizer.type": "adamw_bf16"},
    "weighed-qlora-3": QLORA | {"tuner.rank": 1, "tuner.target_modules": ["q_proj"]} | zero(3),
}
BY_HAND = {"train.hooks.a.type": f"{ON_RANKS}:SavingByHand"}
REFUSED = {
    "adafactor": ({"cfg": zero(2) | {"train.optimizer.type": "adafactor"}}, "'adafactor' looks at whole tensors"),
    "8-bit": ({"cfg": zero(1) | {"train.optimizer.type": "adamw_8bit"}}, "its updates would differ"),
    "device-map": ({"cfg": {"model.device_map": "auto"}}, "model.device_map is for one process"),
    "config": ({"on_rank_1": {"cfg": {"train.seed": 1}}}, "rank 1 differs from rank 0: train.seed is 1 there and 42"),
    "data": ({"on_rank_1": {"data": "val.jsonl"}}, "rank 1 differs from rank 0: the fingerprint of dataset.train"),
    "disk": ({"on_rank_1": {"cwd": "llama", "model": ".", "data": "../rows.jsonl"}}, "rank 1 can't see what rank 0"),
    "objects": ({"as_object": 1, "on_rank_1": {"as_object": 2}}, "the digest of lm_head.weight is"),
    "hollow": (
        {"cfg": zero(3) | NO_REPORT | FEW | BY_HAND},
        "holds only a part of the model",
    ),
    "missing": ({"model": "lacking", "cfg": zero(3)}, "no weights of the right shape for model.norm.weight"),
    "infinite": ({"cfg": BASE | FULL | zero(2) | {"train.optimizer.lr": 1e30}}, "is not finite"),
}


def case(name, model, *settings, **others):
    cfg = {node: value for one in (BASE, *settings) for node, value in one.items()}
    data, val = ("pairs.jsonl", "val-pairs.jsonl") if "trainer.type" in cfg else ("rows.jsonl", "val.jsonl")
    if "rewards" in cfg.get("trainer", {}):
        data, val = "prompts.jsonl", "val-prompts.jsonl"
    if cfg.get("trainer.type") in ("classify", "kto"):
        data, val = (f"{side}{cfg['trainer.type']}.jsonl" for side in ("", "val-"))
    if model.startswith("sees-"):
        data = val = "picture-pairs.jsonl" if "trainer.type" in cfg else "pictures.jsonl"
    return {"model": model, "data": data, "val_data": val, "work_dir": name, "cfg": cfg} | others


def make_models():
    tiny_model("llama")
    talkative_model("talkative")
    with_head("judge", "llama", "number")
    for kind in ("bert", "modernbert"):
        encoder(kind, kind)
    tiny_model("other-end", tokenizer=tiny_tokenizer(["<|im_start|>", "<|im_end|>"], "</s>"))
    tiny_model("odd", hidden_size=33, num_attention_heads=3, num_key_value_heads=3)
    tiny_model("wide", hidden_size=128, intermediate_size=2048)
    tiny_model("tied", tie_word_embeddings=True)
    tiny_model("mixtral", "mixtral", num_local_experts=4)
    state_space = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
    tiny_model("hybrid", "bamba", attn_layer_indices=[1], **state_space)
    tiny_model("t5", "t5", dropout_rate=0.0)
    tiny_model("gemma3", "gemma3", vision_config={"image_size": 32}, mm_tokens_per_image=4)
    for family in SEEING:
        tiny_seeing_model(f"sees-{family}", family)
    sparse = {"num_experts": 8, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "d_kv": 8}
    tiny_model("switch_transformers", "switch_transformers", dropout_rate=0.0, router_jitter_noise=0.0, **sparse)
    load(tiny_model("small", num_hidden_layers=0)).bfloat16().save_pretrained("small")
    weights = load_file(file := tiny_model("lacking") / "model.safetensors")
    save_file({name: one for name, one in weights.items() if name != "model.norm.weight"}, file, {"format": "pt"})


def make_data():
    write_rows("rows.jsonl", ROWS)
    write_rows("val.jsonl", conversations(3, seed=1))
    write_rows("pairs.jsonl", preference_rows(9))
    write_rows("val-pairs.jsonl", preference_rows(3, seed=1))
    for name, rows in (("classify", labelled), ("kto", feedback_rows)):
        write_rows(f"{name}.jsonl", rows(9))
        write_rows(f"val-{name}.jsonl", rows(3, seed=1))
    write_rows("prompts.jsonl", prompts(5))  # The second batch has one prompt, whose group the ranks share.
    write_rows("val-prompts.jsonl", prompts(3, seed=1))
    pictures = [*picture_rows(), *conversations(4), picture_rows()[0]]  # One update has no image, and one has one.
    write_rows("pictures.jsonl", pictures)
    write_rows("picture-pairs.jsonl", [row | {"rejected_response": "a dog"} for row in pictures])
    write_rows("same.jsonl", [{"input_ids": [5, 6, 7]}] * 400)


def all_cases():
    cases = {name: case(name, *parts) for name, parts in (SAME | ROUNDED).items()}
    for name, (tuner, before, after) in RESUMED.items():
        first = case(name, "odd", tuner, ADAMW, zero(before), mishap(rank=int(before is not None)))
        if before is None:
            with pytest.raises(SystemExit):
                tunerhub.train(**first)
        else:
            cases[f"{name}-stop"] = first
        if after is not None:
            cases[name] = case(name, "odd", tuner, ADAMW, zero(after), resume=True)
    cases["unbroken"], cases["broken-stop"] = (
        case("unbroken", "llama", DROPOUT),
        case("broken", "llama", DROPOUT, mishap()),
    )
    cases["broken"] = case("broken", "llama", DROPOUT, resume=True)
    cases["asked"] = case("asked", "llama", mishap(rank=1, what="stop"), {"train.hooks.checkpoint.interval": "0.001s"})
    recipe = {"model.dtype": "fp32", "deepspeed": str(ROOT / "configs" / "deepspeed-zero2-offload.json")} | SHORT_REPORT
    poems = {
        "model": str(FAMILIES[0]),
        "data": write_rows("poems.jsonl", [{"text1": f"a {at}", "text2": "b"} for at in range(9)]),
    }
    cases["recipe"] = {
        "files": [str(ROOT / "configs" / "baichuan-lora-deepspeed.yaml")],
        "work_dir": "recipe",
        "cfg": recipe,
        **poems,
    }
    for name, engine in SUMMED.items():
        cases[f"sum-{name}"] = case(f"sum-{name}", "small", MANY_PASSES, engine, data="same.jsonl", val_data=None)
    for name, nodes in WEIGHED.items():
        small = {"train.max_steps": 2, "train.micro_batch_tokens": 1, "train.optimizer": {"type": "adamw"}}
        hook = {"train.hooks.a.type": f"{ON_RANKS}:Weighing", "preprocessor.plugins.special_tokens.add": []}
        cases[name] = case(name, "wide", small, hook, nodes, data="same.jsonl", val_data=None)
    for name, (given, _) in REFUSED.items():
        cases[name] = {"model": "llama", "data": "rows.jsonl", "work_dir": name} | given
    return cases


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    with launch_folder(tmp_path_factory) as folder:
        make_models()
        make_data()
        run_cases(all_cases(), 2, 1200)
    return folder


@pytest.fixture(autouse=True)
def inside(isolated, launched, monkeypatch):
    monkeypatch.chdir(launched)


def outcomes(name):
    return [json.loads(Path(f"{name}.{rank}.json").read_text())["outcome"] for rank in (0, 1)]


def said(name, rank=0):
    return json.loads(Path(f"{name}.{rank}.json").read_text())["said"]


def saved(work_dir):
    return {
        name: tensor
        for file in Path(work_dir, "model").glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def gap(first, second):
    first, second = saved(first), saved(second)
    assert {name: (one.shape, one.dtype) for name, one in first.items()} == {
        name: (one.shape, one.dtype) for name, one in second.items()
    }
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def share_of_the_update(first, second, start):
    """How far two runs are apart, against how far the second has come."""
    first, second, start = (
        torch.cat([one.flatten() for _, one in sorted(saved(run).items())]) for run in (first, second, start)
    )
    return float((first - second).norm() / (second - start).norm())


def column(work_dir, key):
    return [row[key] for row in metrics(work_dir, key)]


def rounding(name):
    """GRPO's loss is what is left of terms near 1 that all but cancel. Other numbers get pytest's default."""
    return 1e-7 if name.startswith("grpo") else 1e-12


def alone(name, model, *settings, **others):
    return tunerhub.train(**case(f"{name}-alone", model, *settings, **others)).work_dir


@pytest.mark.parametrize("name", SAME)
def test_the_weights_and_the_numbers_are_those_of_one_process(name):
    assert outcomes(name) == ["finished"] * 2
    one = alone(name, *SAME[name][:2])
    assert gap(name, one) < 1e-5
    for key in ("step", "lr", "loss", "grad_norm", "eval_loss", "eval_perplexity"):
        expected = pytest.approx(column(one, key), rel=1e-4 if "perp" in key else 2e-5, abs=rounding(name))
        assert column(name, key) == expected, key
    for key in ("reward_margin", "eval_reward_margin", "eval_reward_accuracy", "reward", "kl", "clipped", "eval_f1"):
        assert column(name, key) == pytest.approx(column(one, key), abs=2e-5), key
    for key in ("examples", "tokens", "target_tokens", "path", "model_step"):
        assert summary(name)[key] == summary(one)[key]
    assert summary(name)["world_size"] == 2 and (said(name, rank=1) == "" or name in SPEAKING)
    if "train.hooks.answers.type" in SAME[name][1]:
        assert Path(name, "answers").read_text() == (one / "answers").read_text()


@pytest.mark.parametrize("name", ["finish-ddp", "finish-3"])
def test_ranks_answer_report_and_export_as_one_process_does(name):
    one = alone(f"{name}-again", *SAME[name][:2])
    assert Path(name, "answers.json").read_text() == (one / "answers.json").read_text()
    for key in ("eval_token_accuracy", "eval_rouge1"):
        assert column(name, key) == column(one, key)
    assert weight_gap(load(f"{name}/export"), load(one / "export")) < 1e-5 and Path(name, "report.html").exists()


def test_ranks_answer_about_images_as_one_process_does():
    one = alone("images-again", *SAME["images-frozen-3"][:2])
    assert Path("images-frozen-3", "answers.json").read_text() == (one / "answers.json").read_text()
    assert column("images-frozen-3", "eval_rouge1") == column(one, "eval_rouge1")


def test_a_rank_holds_only_its_half_of_the_layers_from_the_start():
    assert f"holds {sum(one.numel() for one in load('llama').model.layers.parameters()) // 2} values" in said("loading")


def test_each_case_ran_on_the_engine_that_it_names():
    assert [summary(f"stage{stage}-lora")["engine"] for stage in range(4)] == ["DDP", "ZeRO-1", "ZeRO-2", "ZeRO-3"]
    assert summary("stage3-lora")["path"] == "packed path" and summary("best")["model_step"] < 3
    assert all(summary(file.stem)["engine"] == f"ZeRO-{file.stem[4]}" for file in PUBLISHED)
    assert load("stage3-lora/model").get_input_embeddings().weight.shape[0] == 350
    assert {path.name for path in Path("stage3-full").iterdir()} <= {
        ".lock",
        "checkpoints",
        "config.yaml",
        "metrics.jsonl",
        "model",
        "summary.json",
        "trained_examples.bin",
    }


@pytest.mark.parametrize("name", ROUNDED)
def test_in_lower_precision_the_numbers_agree_to_its_rounding(name):
    assert outcomes(name) == ["finished"] * 2
    one = alone(name, *ROUNDED[name][:2])
    for key in ("loss", "grad_norm", "eval_loss"):
        assert column(name, key) == pytest.approx(column(one, key), rel=0.03 if key == "grad_norm" else 0.005), key
    assert share_of_the_update(name, one, alone(f"{name}-start", *ROUNDED[name][:2], STILL)) < 0.1


@pytest.mark.parametrize("name", SUMMED)
def test_bf16_gradients_are_summed_in_fp32(name):
    """Summed in bf16, these 200 passes a rank give an update that is off by a tenth."""
    once, data = MANY_PASSES | {"train.micro_batch_tokens": 64}, {"data": "same.jsonl", "val_data": None}
    one, start = alone(f"sum-{name}", "small", once, **data), alone(f"start-{name}", "small", once, STILL, **data)
    assert summary(f"sum-{name}")["computed_tokens"] == 400 * 2
    assert share_of_the_update(f"sum-{name}", one, start) < 0.02


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_resumes_on_any_engine_with_its_optimizer_state(name):
    tuner, before, after = RESUMED[name]
    if before is not None:
        assert outcomes(f"{name}-stop") == ["Stopped: 138"] * 2
    if after is None:
        assert (summary(name)["status"], summary(name)["steps"]) == ("stopped", 2)
        tunerhub.train(**case(name, "odd", tuner, ADAMW, {"train.hooks.deepspeed": None}, resume=True))
        assert summary(name)["engine"] == "one process"
    else:
        assert "resuming from" in said(name)
    one = alone(name, "odd", tuner, ADAMW)
    assert gap(name, one) < 1e-5 and column(name, "loss") == pytest.approx(
        column(one, "loss"), rel=1e-5, abs=rounding(name)
    )


def test_the_baichuan_recipe_runs_with_its_deepspeed_json():
    assert outcomes("recipe") == ["finished"] * 2 and summary("recipe")["engine"] == "ZeRO-2"
    assert (summary("recipe")["audit"]["val_examples"], summary("recipe")["steps"]) == (1, 2)


def test_on_the_same_layout_a_resume_is_exact_even_with_dropout():
    assert "resuming from" in said("broken") and gap("broken", "unbroken") == 0


def test_what_a_hook_asks_on_one_rank_holds_on_all():
    assert outcomes("asked") == ["finished"] * 2 and summary("asked")["steps"] == 2


@pytest.mark.parametrize("name", REFUSED)
def test_all_ranks_end_with_the_reason(name):
    assert all(REFUSED[name][1] in outcome for outcome in outcomes(name)), outcomes(name)
    assert not Path(name, "model").exists()


def test_a_rank_that_runs_out_of_memory_tries_again_alone():
    assert "out of memory on rank 1; making the same update again" in said("short-of-memory", 1)
    assert "out of memory" not in said("short-of-memory", 0)


def test_only_under_zero_do_ranks_recompute_the_same_passes():
    ddp, zero_3 = (
        [re.findall(r"recomputes: (\w+)", said(f"some-recomputed-{stage}", rank)) for rank in (0, 1)]
        for stage in (0, 3)
    )
    assert ddp[0] != ddp[1] and zero_3[0] == zero_3[1] and set(zero_3[0]) == {"True", "False"}


def weighed(name, rank=0):
    return json.loads(Path(name, f"weighed.{rank}").read_text())


@pytest.mark.parametrize("name", WEIGHED)
def test_a_rank_holds_what_was_planned(name):
    planned, (start, *later) = weighed(name)["planned"], weighed(name)["bytes"]
    total = planned["weights"] + planned["gradients"] + planned["optimizer"]
    assert start == pytest.approx(total - planned["to_come"], rel=0.1)
    # The plan also has what exists only within a pass or the optimizer's step.
    assert 0.65 * total < max(later) < 1.05 * total


def test_ranks_round_their_updates_alike():
    assert weighed("weighed-rounding", 0)["sum"] == weighed("weighed-rounding", 1)["sum"]
