"""Tiny mixtures of experts, and stock peft's adapters on them."""

import torch
from peft import LoraConfig, get_peft_model
from support import PLAIN_SGD, load

from tunerhub.libraries.peft import keeping_layers, misread_layers
from tunerhub.testing import tiny_model

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN = _ROUTED | {"num_experts": 4}
_SHARED = _QWEN | {"shared_expert_intermediate_size": 16}
_HYBRID = _SHARED | {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_DEEPSEEK = _ROUTED | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
MIXTURES = {
    **{kind: {"num_local_experts": 4} for kind in ("mixtral", "granitemoe")},
    **dict.fromkeys(("qwen3_moe", "olmoe"), _QWEN),
    "qwen2_moe": _SHARED,
    "qwen3_next": _HYBRID,
    "qwen3_5_moe": {"text_config": _HYBRID},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 20},
    "glm4_moe": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK | _LATENT | {"num_key_value_heads": 4, "head_dim": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 32},
    "jetmoe": {"num_local_experts": 4, "kv_channels": 8},
}
RANK, ALPHA = 3, 6  # Too narrow for a grouped product, unless it is padded.
ON_EXPERTS = PLAIN_SGD | {"tuner.experts": True, "tuner.rank": RANK, "tuner.alpha": ALPHA, "train.optimizer.lr": 0.05}
IDS = torch.arange(5, 25)[None]


def mixture(folder, kind="mixtral", **config):
    """Its experts' biases, which transformers starts at zero, are random too."""
    path = tiny_model(folder, kind, **MIXTURES[kind] | config)
    if kind == "gpt_oss":
        model = load(path)
        for name, weight in model.named_parameters():
            if name.endswith("_proj_bias"):
                weight.data.normal_(std=0.02, generator=torch.Generator().manual_seed(0))
        model.save_pretrained(path)
    return path


def stock_adapters(model, layers, **options):
    """On the layers with these names and on every stack of experts, begun as with the default seed."""
    stacks = [name for name, weight in model.named_parameters() if weight.ndim == 3 and "conv" not in name]
    config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=layers, target_parameters=stacks, **options)
    torch.manual_seed(42)
    with keeping_layers(misread_layers(model, config)):
        return get_peft_model(model, config)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS.to(model.device), use_cache=False).logits.float().cpu()
