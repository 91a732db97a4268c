"""Adapters as other tools save them, made here with stock peft."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from support import chat, load, train
from transformers import AutoTokenizer

import tunerhub
from tunerhub.commands.export import Request, export
from tunerhub.testing import tiny_model

ROWS = [chat("say <mine>", "<mine> it is"), chat("and?", "no")]


def logits(model, ids):
    with torch.no_grad():
        return model.eval()(torch.tensor([ids])).logits[0]


def assert_opens_merges_and_continues(expected, ids):
    width = expected.shape[1]
    opened, _ = tunerhub.load_model("adapter")
    torch.testing.assert_close(logits(opened, ids)[:, :width], expected, atol=1e-5, rtol=1e-4)
    export(Request("adapter", Path("merged"), merge=True))
    torch.testing.assert_close(logits(load("merged"), ids)[:, :width], expected, atol=1e-4, rtol=1e-4)
    continued = train("adapter", ROWS, {"train.optimizer.lr": 1e-12}).model_dir
    export(Request(str(continued), Path("continued"), merge=True))
    torch.testing.assert_close(logits(load(continued), ids)[:, :width], expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits(load("continued"), ids)[:, :width], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("tied", "whole", "spare", "multiple"),
    [
        (False, ["embed_tokens", "lm_head"], 0, None),
        (True, ["embed_tokens", "lm_head"], 0, None),
        (True, ["embed_tokens"], 0, None),
        (False, ["embed_tokens"], 0, 64),
        (False, ["embed_tokens", "lm_head"], 0, 128),
        (False, ["embed_tokens", "lm_head"], 9, None),
        (False, None, 0, 64),
        (True, None, 0, 128),
    ],
    ids=str,
)
def test_added_tokens_with_whole_or_padded_embeddings(tied, whole, spare, multiple):
    base = tiny_model("base", tie_word_embeddings=tied)
    model, tokenizer = load(base), AutoTokenizer.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer) + spare)
    model.save_pretrained(base)
    tokenizer.add_tokens(["<mine>"])
    model.resize_token_embeddings(len(tokenizer), multiple)
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=whole))
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    ids = tokenizer.encode("say <mine> now")
    assert_opens_merges_and_continues(logits(tuned, ids)[:, : len(tokenizer)], ids)


@pytest.mark.parametrize(
    ("kind", "block", "names"),
    [("mixtral", "block_sparse_moe", ("w1", "w3", "w2")), ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj"))],
)
def test_experts_under_their_names_in_transformers_4(kind, block, names):
    base = tiny_model("base", kind, num_local_experts=12)  # Over ten, so that their names sort in another order.
    model, tensors, (rank, alpha) = load(base), {}, (2, 6)
    for number, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        for expert, fused in enumerate(experts.gate_up_proj.data):
            for name, weight in zip(names, (*fused.chunk(2), experts.down_proj.data[expert]), strict=True):
                down, up = 0.1 * torch.randn(rank, weight.shape[1]), 0.1 * torch.randn(weight.shape[0], rank)
                key = f"base_model.model.model.layers.{number}.{block}.experts.{expert}.{name}"
                tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
                weight += alpha / rank * up @ down
    Path("adapter").mkdir()
    save_file(tensors, "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": alpha, "target_modules": names}
    config["lora_dropout"] = 0.05 if kind == "mixtral" else 0.0  # Which peft can't give to fused experts.
    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    assert_opens_merges_and_continues(logits(model, [5, 6, 7, 8]), [5, 6, 7, 8])
    torch.testing.assert_close(*(logits(one, [5, 6, 7, 8]) for one in (tunerhub.load_model("run")[0], model)))
    Path("adapter/adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(tunerhub.UserError, match="has DoRA on its experts"):
        tunerhub.load_model("adapter", cfg={"model.base": str(base)})
