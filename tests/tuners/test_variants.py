"""LoRA's variants and freeze, against stock peft and torch in a textbook loop."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import LINEAR, PLAIN_SGD, chat, load, metrics, textbook, train, weight_gap

import tunerhub
from tunerhub.testing import check_tuner, tiny_model

WHOLE = ["model.norm", "lm_head", "model.layers.0.mlp"]
VARIANTS = {
    "dora": ({"dora": True}, {"use_dora": True}),
    "rslora": ({"rslora": True}, {"use_rslora": True}),
    "plus": ({"lora_plus": 4}, {}),
    "whole": ({"modules_to_save": ["norm", "lm_head", "layers.0.mlp"]}, {"modules_to_save": WHOLE}),
}
GENTLE = PLAIN_SGD | {"train.optimizer.lr": 0.02}


def assert_textbook(llama, chats, model, groups=None):
    expected, history = textbook(
        llama, chats, model=model, optimizer=lambda all: torch.optim.SGD(groups or all, lr=0.02)
    )
    assert weight_gap(load("run/model"), expected) < 1e-5
    assert [row["grad_norm"] for row in metrics()] == pytest.approx([norm for _, norm in history], rel=1e-4)
    assert {row["lr"] for row in metrics()} == {0.02}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_trains_as_stock_peft_does(llama, chats, name):
    ours, theirs = VARIANTS[name]
    train(llama, chats, GENTLE, {"tuner": ours, "train.micro_batch_tokens": 64})
    base, _ = load(llama), torch.manual_seed(42)
    model = get_peft_model(
        base, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=LINEAR, **theirs)
    )
    down, up = ([one for key, one in model.named_parameters() if part in key] for part in ("lora_A", "lora_B"))
    assert_textbook(llama, chats, model, [{"params": down}, {"params": up, "lr": 0.08}] if name == "plus" else None)


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["lora", "qlora"])
def test_all_variants_together_keep_the_contract_and_continue_from_a_run_or_a_checkpoint(llama, chats, tuner):
    options = {"dora": True, "rslora": True, "lora_plus": 2, "modules_to_save": ["norm", "lm_head"]}
    check_tuner(tuner, options, model=llama, cfg={"train.optimizer": {"type": "adamw", "lr": 1e-3, "eps": 1e-3}})
    train(llama, chats, GENTLE, {"tuner": {"type": tuner, **options}})
    trained = load_file("run/model/adapter_model.safetensors")
    for number, start in enumerate(["run", "run/checkpoints/step-000003"]):
        train(start, chats, PLAIN_SGD, {"train.optimizer.lr": 1e-30}, work_dir=f"again{number}")
        torch.testing.assert_close(load_file(f"again{number}/model/adapter_model.safetensors"), trained)
    with pytest.raises(tunerhub.UserError, match=r"tuner\.dora = False, but the adapter"):
        train("run", chats, {"tuner.dora": False}, work_dir="other")


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"last_layers": 1}, ["layers.2."]),
        ({}, ["layers.1.", "layers.2."]),
        ({"train": ["norm", "layers.*.mlp"], "frozen": ["0"]}, ["model.norm.", "1.mlp.", "2.mlp."]),
        ({"frozen": ["embed_tokens", "layers"]}, ["model.norm.", "lm_head."]),
    ],
)
def test_freeze_trains_just_what_it_is_told_to(chats, options, trained):
    base = tiny_model("base", num_hidden_layers=3)
    train(base, chats, GENTLE, {"tuner": {"type": "freeze", **options}, "train.gradient_checkpointing": True})
    model = load(base)
    for name, weight in model.named_parameters():
        weight.requires_grad = any(part in name for part in trained)
    assert_textbook(base, chats, model)


def test_freeze_widens_only_what_trains_and_stock_transformers_does_not_round_that(llama):
    nodes = {"tuner": {"type": "freeze", "last_layers": 1}, "model.dtype": "bf16", "train.hooks.report": None}
    trainer = tunerhub.build_trainer(nodes | {"train.work_dir": "run"}, model=llama, train_dataset=[chat("a", "b")])
    trainer.train()
    assert {(one.requires_grad, one.dtype) for one in trainer.model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    assert (
        weight_gap(load("run/model"), trainer.model)
        == weight_gap(load("run/checkpoints/step-000001"), trainer.model)
        == 0
    )


def test_freeze_trains_the_embeddings_of_added_tokens(llama, capsys):
    nodes = {"tuner.type": "freeze", "preprocessor.plugins.special_tokens.add": ["<new>"]}
    model = tunerhub.build_trainer(nodes, model=llama, train_dataset=[chat("a", "<new>")]).model
    assert model.lm_head.weight.requires_grad and "the embeddings train too" in capsys.readouterr().err


@pytest.mark.parametrize("named", ["embed_tokens", "lm_head"])
def test_a_tied_matrix_that_trains_whole_stays_tied(chats, named):
    base = tiny_model("base", tie_word_embeddings=True)
    train(base, chats, GENTLE, {"tuner.modules_to_save": [named]})
    model = load("run/model")
    assert torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    assert not torch.equal(model.get_input_embeddings().weight, load(base).lm_head.weight)
    assert json.loads(Path("run/model/adapter_config.json").read_text())["ensure_weight_tying"]


@pytest.mark.parametrize(
    ("tuner", "message"),
    [
        ({"modules_to_save": ["lm_haed"]}, "Did you mean 'lm_head'"),
        ({"modules_to_save": ["layers"]}, "is a list"),
        ({"modules_to_save": ["q_proj"], "target_modules": ["q_proj"]}, "no adapter is left"),
        ({"type": "qlora", "modules_to_save": ["mlp"]}, "is quantised"),
        ({"type": "freeze", "last_layers": 9}, "the model has 2 layers"),
        ({"type": "freeze", "train": ["mpl"]}, "Did you mean 'mlp'"),
        ({"type": "freeze", "frozen": ["*"]}, "left no weight to train"),
    ],
)
def test_mistakes_are_named(llama, chats, tuner, message):
    with pytest.raises(tunerhub.UserError, match=message):
        train(llama, chats, {"tuner": tuner})
