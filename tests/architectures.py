"""The architecture sweep: for each case a model type, changes to its tiny config, and the path that it takes."""

PACKED, PLAIN, ALONE = "packed path", "plain path, chunked head", "plain path, an example a pass, chunked head"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
LLAMA4 = {"attention_chunk_size": 16, "intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [1, 0]}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
HYBRIDS = ("linear attention", "convolutions", "recurrent")
CASES = {
    "tied head": ("llama", {"tie_word_embeddings": True}, PACKED),
    "learned positions": ("gpt2", NO_DROPOUT, PACKED),
    "sliding window": ("mistral", {"sliding_window": 20}, PACKED),
    "window not passed on": (
        "qwen2_moe",
        {"use_sliding_window": True, "sliding_window": 20, "shared_expert_intermediate_size": 16, **EXPERTS},
        PACKED,
    ),
    "soft caps": (
        "gemma2",
        {"sliding_window": 20, "attn_logit_softcapping": 0.1, "final_logit_softcapping": 3.0},
        PACKED,
    ),
    "scaled head": ("granite", {"logits_scaling": 3.0}, PACKED),
    "biased head": ("phi", {}, PACKED),
    "experts": ("mixtral", {"num_local_experts": 4}, PACKED),
    "sinks": ("gpt_oss", {"sliding_window": 20, "num_local_experts": 4}, PACKED),
    "chunked attention": ("llama4_text", LLAMA4, PACKED),
    "attention by place in the row": ("llama4_text", LLAMA4 | {"floor_scale": 40}, PLAIN),
    "alibi": ("bloom", {}, PLAIN),
    "recurrent": ("mamba", {"state_size": 4}, PACKED),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}, PACKED),
    "linear attention": ("qwen3_5_text", LINEAR_ATTENTION, PACKED),
    "no mixer of a known shape": ("rwkv", {}, PLAIN),
    "long rope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 60}, ALONE),
    "bidirectional": ("llama", {"is_causal": False}, PLAIN),
}
