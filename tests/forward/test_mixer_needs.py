"""What a hybrid's pass takes of memory, by the plan and on fake tensors."""

import json
import sys
from functools import partial

import pytest
import torch
import tracing
from transformers import AutoConfig, AutoModelForCausalLM

from tunerhub.build.peek import peek
from tunerhub.commands.plan import Hardware, forecast
from tunerhub.config.layers import from_python
from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.forward import mixer_needs, mixers

LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 11008}
# With these, each has the width of a real model.
CONFIGS = {
    "qwen3_5_text": LINEAR,
    "granitemoehybrid": LINEAR | NO_EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {},
}


def planned(model_type, rows, nodes, memory=10**13):
    model = tracing.without_weights("model", model_type, num_hidden_layers=2, vocab_size=2048, **CONFIGS[model_type])
    (model / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    nodes = {"model.name": str(model), "dataset.train": str(model / "rows.jsonl"), **nodes}
    return forecast(peek([from_python("cfg", nodes)]), Hardware(torch.device("cuda"), memory))


def plan_and_trace(monkeypatch, model_type, rows, kind="LoRA", recompute=False):
    nodes, options = tracing.KINDS[kind]
    plan = planned(model_type, rows, nodes | {"train.gradient_checkpointing": recompute})
    config = AutoConfig.from_pretrained("model")
    with torch.device("meta"):
        mixing = mixers.mixing_of(AutoModelForCausalLM.from_config(config))
    monkeypatch.setattr(tracing, "ForwardPath", partial(tracing.ForwardPath, mixing=mixing))
    trace = tracing.trace(config, packing.tree(list(map(Example, rows))), recompute=recompute, **options)
    return plan.activations, trace.peak - trace.held


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "kind", "recompute"),
    [
        ("qwen3_5_text", "LoRA", True),
        ("granitemoehybrid", "LoRA", False),
        ("lfm2", "LoRA", False),
        ("mamba2", "full", False),
    ],
)
def test_the_plan_is_near_the_trace(monkeypatch, model_type, kind, recompute):
    """The plan counts in fp32 some of what autocast keeps in 16 bits."""
    rows = [[50 + number] * 256 for number in range(16)]
    plan, trace = plan_and_trace(monkeypatch, model_type, rows, kind, recompute)
    assert 0.85 < plan / trace < 1.2


@pytest.mark.slow
def test_the_plan_counts_a_shared_prefix_for_each_sequence_in_a_mixer(monkeypatch):
    rows = [[7] * 230 + [50 + number] * 26 for number in range(16)]
    plan, trace = plan_and_trace(monkeypatch, "granitemoehybrid", rows)
    assert 0.85 < plan / trace < 1.2


def test_short_rows_are_planned_as_the_whole_chunks_that_they_take():
    """Sixteen rows of ten tokens take 16 chunks of 256."""
    short, long = ([[50 + number] * length for number in range(16)] for length in (10, 256))
    roomy = planned("mamba2", long, {})
    memory = roomy.held.total + roomy.activations // 2
    assert planned("mamba2", short, {}, memory).passes == planned("mamba2", long, {}, memory).passes


def _mixers():
    with torch.device("meta"):
        config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=2, **LINEAR)
        return mixers.find(AutoModelForCausalLM.from_config(config))


def test_fused_kernels_count_for_less_but_only_on_a_gpu(monkeypatch):
    estimate = partial(mixer_needs.estimate, _mixers(), 4096, torch.bfloat16)
    without = estimate(torch.device("cuda"))
    monkeypatch.setitem(sys.modules, "fla", sys)
    assert estimate(torch.device("cuda")).kept < without.kept / 2
    assert estimate(torch.device("cpu")) == without


def test_no_kernel_gets_the_address_of_a_tensor_without_values(monkeypatch):
    found, addresses = _mixers(), []
    traced = mixer_needs.estimate(found, 4096, torch.bfloat16, torch.device("cuda"))

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, states):
            addresses.append(states.data_ptr())
            return states.clone()

    monkeypatch.setattr(type(found[0]), "forward", lambda mixer, states: Kernel.apply(states))
    guessed = mixer_needs.estimate(found, 4096, torch.bfloat16, torch.device("cuda"))
    assert not addresses and guessed.kept > traced.kept / 2
