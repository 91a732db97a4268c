"""What is known of adapters on fused experts before any weights load."""

import pytest
import tracing
from expert_support import MIXTURES, ON_EXPERTS
from support import train

from tunerhub import UserError
from tunerhub.testing import tiny_model


@pytest.mark.parametrize(
    ("kind", "config", "cfg", "message"),
    [
        ("llama", {}, {}, "this llama model has no fused experts"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8"}}, {}, "experts are stored quantised"),
        ("mixtral", {}, {"model.use_kernels": True}, "model.use_kernels would pass over those adapters"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(chats, kind, config, cfg, message):
    base = tiny_model("base", kind, **MIXTURES.get(kind, {}) | config)
    (base / "model.safetensors").write_bytes(b"These can't load.")
    with pytest.raises(UserError, match=message):
        train(base, chats[:2], ON_EXPERTS, cfg)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_plan_is_near_the_trace_and_a_pass_makes_no_stack(tmp_path, recompute):
    kind, shape = tracing.MIXTURES["Qwen3-30B-A3B"]
    planned, traced = tracing.planned_and_traced(
        tmp_path, "experts", 8192, recompute, kind, **shape | {"num_hidden_layers": 4}
    )
    assert planned.held.total == pytest.approx(traced.held, rel=0.001)
    # The plan counts a copy of each expert's tokens that transformers 5.17 doesn't yet keep.
    assert 0.85 < planned.activations / (traced.peak - traced.held) < 1.25
    assert not [shape for shape, _ in traced.made if len(shape) == 3 and shape[0] == 128 and min(shape) > 16]


def test_a_model_whose_widths_differ_by_layer_is_planned_and_trains(chats):
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    per_layer = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
    assert train(tiny_model("base", "gemma4_text", **experts, **per_layer), chats[:2], ON_EXPERTS).status == "finished"
