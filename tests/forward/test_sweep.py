"""Each architecture in docs/models.md takes the path that it says there, and makes the textbook's update."""

import copy
import inspect
import re
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from support import PLAIN_SGD, behind_one_prefix, load, textbook, weight_gap
from torch.optim import SGD
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

import tunerhub
from tunerhub.build import sketch
from tunerhub.config.schema import ModelOptions
from tunerhub.libraries.peft import keeping_layers, misread_layers
from tunerhub.models.placement import Placement
from tunerhub.testing import tiny_model, tiny_tokenizer

TABLE = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
PATHS = {
    name: path.strip()
    for path, names in re.findall(r"^\| (p\w+ path[^|]*) \|[^|]*\|([^|]*)\|$", TABLE, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}
# Whichever of these a config has. The windows are shorter than the examples, so that they count.
SMALL = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("ffn_dim", "ffn_hidden_size", "n_inner", "intermediate_size_mlp", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "window_size"), 20),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "kv_lora_rank", "q_lora_rank", "v_head_dim"), 8),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "state_size", "mamba_d_state"), 4),
    "num_experts_per_tok": 2,
}
MIXED = {"layer_types": ["linear_attention", "full_attention"]}
CONVOLVING = {"layer_types": ["conv", "full_attention"]}
LATENT = {"num_key_value_heads": 4, "head_dim": 4}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_chunk_size": 16}
KIMI = MIXED | {"num_key_value_heads": 4, "linear_head_dim": 8, "linear_num_heads": 2, "num_experts_per_token": 2}
ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "num_key_value_heads": 4,
}
OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    **dict.fromkeys(("lfm2", "lfm3"), CONVOLVING),
    "lfm2_moe": CONVOLVING | {"num_dense_layers": 1},
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid", "lara_mini"), MIXED),
    "minimax": MIXED | {"block_size": 16},
    "granitemoehybrid": MIXED | MAMBA,
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        **{"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2, "chunk_size": 16},
        "moe_shared_expert_intermediate_size": 16,
    },
    "kimi_linear": KIMI | {"mlp_layer_types": ["dense", "sparse"]},
    "bailing_hybrid": KIMI | {"num_expert_group": 1, "head_dim": 4, "mlp_layer_types": ["dense", "sparse"]},
    "zamba": ZAMBA,
    "zamba2": ZAMBA | {"chunk_size": 16},
    "inkling_text": {"logits_mup_width_multiplier": 1.0},
    "zaya": {"num_experts_per_tok": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 16},
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "minicpm3"), LATENT),
}


def settings(name):
    usual = vars(AutoConfig.for_model(name))
    no_dropout = {
        key: 0.0 for key, value in usual.items() if re.search("drop|jitter", key) and isinstance(value, float)
    }
    return {key: value for key, value in SMALL.items() if usual.get(key) is not None} | no_dropout | OWN.get(name, {})


def check(name, rows, tuner):
    """Returns the path that was taken."""
    folder = tiny_model(name, name, **settings(name))
    tokenizer, cfg = tiny_tokenizer(), PLAIN_SGD | {"tuner": tuner, "train.optimizer.lr": 0.02}
    trainer = tunerhub.build_trainer(cfg, model=load(folder), tokenizer=tokenizer, train_dataset=rows)
    stock = load(folder)
    if tuner == "lora":
        torch.manual_seed(42)
        config = copy.deepcopy(trainer.model.peft_config["default"])
        with keeping_layers(misread_layers(stock, config)):
            stock = get_peft_model(stock, config)
    result, before = trainer.train(), copy.deepcopy(stock)
    textbook(folder, rows, model=stock, tokenizer=tokenizer, optimizer=lambda weights: SGD(weights, 0.02))
    assert weight_gap(trainer.model, stock) < 1e-5 and weight_gap(before, stock) > 1e-4
    return result.summary["path"]


def expected_path(name):
    """Older releases of transformers give these two an attention of their own."""
    if name in ("falcon", "gptj"):
        module = inspect.getmodule(MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.for_model(name))])
        if not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
            return "plain path, chunked head"
    return PATHS[name]


def test_the_table_has_at_least_forty():
    assert len(PATHS) >= 40


@pytest.mark.slow
@pytest.mark.parametrize("name", PATHS)
def test_the_update_is_the_textbooks_on_the_listed_path(chats, name, request):
    if name not in CONFIG_MAPPING:
        pytest.skip("this release of transformers doesn't have it")
    path = expected_path(name)
    assert check(name, chats[:6], "full") == path
    divided = request.getfixturevalue("divided")
    assert check(name, behind_one_prefix(chats[:6]), "lora") == path
    assert all(work.prefix for work in divided) == (path == "packed path")


@pytest.mark.parametrize("name", PATHS)
def test_a_plan_foresees_the_listed_path_without_weights(name):
    if name not in CONFIG_MAPPING:
        pytest.skip("this release of transformers doesn't have it")
    config = AutoConfig.from_pretrained(tiny_model(name, name, **settings(name)))
    model = sketch.model_of(config, ModelOptions(name=name), Placement(torch.device("cpu"), torch.float32))
    assert str(sketch.likely_path(model, "auto", longest=100, budget=1000)) == expected_path(name)
