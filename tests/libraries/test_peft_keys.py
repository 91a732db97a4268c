"""Adapters on layers whose names peft takes for those of old checkpoints, and renames."""

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from support import PLAIN_SGD, load
from transformers import conversion_mapping
from transformers.core_model_loading import WeightRenaming

import tunerhub
from tunerhub.cli import main
from tunerhub.testing import tiny_model

MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
IDS = torch.arange(5, 25)[None]
WEIGHTS = "adapter_model.safetensors"


def trained(base, rows):
    trainer = tunerhub.build_trainer(PLAIN_SGD, model=base, train_dataset=rows)
    folder = trainer.train().model_dir
    return trainer.model, folder


def assert_same_logits(first, second):
    torch.testing.assert_close(first(IDS).logits, second(IDS).logits, atol=1e-5, rtol=0)


@pytest.fixture
def laguna(chats):
    """Its rule for `shared_expert.` also matches `shared_experts`."""
    return trained(tiny_model("base", "laguna", **MIXTURE, shared_expert_intermediate_size=16), chats[:2])


def test_the_result_opens_whole_in_stock_peft_and_in_tunerhub_and_exports(laguna):
    model, folder = laguna
    assert any(weight.any() for name, weight in model.named_parameters() if "shared_experts.up_proj.lora_B" in name)
    assert_same_logits(load(folder), model)
    assert_same_logits(tunerhub.load_model(folder)[0], model)
    for to, flags in (("adapter", []), ("merged", ["--merge"])):
        assert main(["export", str(folder), "--to", to, *flags]) == 0
        assert_same_logits(load(to), model)


def test_an_adapter_under_the_layers_own_names_opens_whole(laguna):
    model, folder = laguna
    save_file(get_peft_model_state_dict(model), folder / WEIGHTS)
    assert_same_logits(tunerhub.load_model(folder)[0], model)


def test_where_no_key_would_reach_a_layer_that_is_said_and_tunerhub_still_opens_it(chats, capsys, monkeypatch):
    base = tiny_model("base")
    conversion_mapping.get_checkpoint_conversion_mapping("llama")  # That builds the table.
    as_inkling2 = [WeightRenaming(r"v_proj(?!\.weight)", "v_proj.weight")]
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "llama", as_inkling2)
    model, folder = trained(base, chats[:2])
    assert "without the adapters of model.layers.0.self_attn.v_proj" in " ".join(capsys.readouterr().err.split())
    assert load_file(folder / WEIGHTS).keys() == get_peft_model_state_dict(model).keys()
    assert_same_logits(tunerhub.load_model(folder)[0], model)
