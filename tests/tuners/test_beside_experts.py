"""Dense and shared layers have the names that experts once had, and some releases of peft take them for those."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import PLAIN_SGD, load

import tunerhub
from tunerhub.testing import tiny_model

SMALL = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
BLOCKS = ("model.layers.0.mlp", "model.layers.1.mlp.shared_experts")
IDS = torch.arange(5, 25)[None]


def stock_peft_adapts(model, layers):
    try:
        return set(get_peft_model(model, LoraConfig(target_modules=layers)).targeted_module_names) == set(layers)
    except ValueError:
        return False


@pytest.mark.parametrize("names", [["gate_proj", "up_proj", "down_proj"], ["up_proj"]], ids=" ".join)
def test_the_named_layers_train_and_reopen_and_stock_pefts_misreading_is_said(chats, capsys, names):
    base, layers = tiny_model("base", "glm4_moe", **SMALL), [f"{block}.{name}" for block in BLOCKS for name in names]
    cfg = PLAIN_SGD | {"tuner.target_modules": names}
    trainer = tunerhub.build_trainer(cfg, model=base, train_dataset=chats[:2])
    folder = trainer.train().model_dir
    saved = load_file(folder / "adapter_model.safetensors")
    assert saved.keys() == {f"base_model.model.{layer}.lora_{side}.weight" for layer in layers for side in "AB"}
    assert ("peft 0.22" not in " ".join(capsys.readouterr().err.split())) == stock_peft_adapts(load(base), layers)
    assert torch.equal(tunerhub.load_model(folder)[0](IDS).logits, trainer.model(IDS).logits)


def test_all_linear_leaves_out_a_layer_that_is_a_row_of_blocks(chats):
    base = tiny_model("base", "deepseek_v4", **SMALL, q_lora_rank=8)
    trainer = tunerhub.build_trainer(PLAIN_SGD, model=base, train_dataset=chats[:2])
    folder = trainer.train().model_dir
    adapted = {key.split(".")[-3] for key in load_file(folder / "adapter_model.safetensors")}
    assert "o_b_proj" in adapted and "o_a_proj" not in adapted
    torch.testing.assert_close(load(folder)(IDS).logits, trainer.model(IDS).logits, atol=1e-5, rtol=0)
