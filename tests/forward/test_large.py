"""7B to 70B models, traced on fake tensors."""

import numpy as np
import pytest
import torch
import tracing
from transformers import AutoConfig

from tunerhub.data import packing
from tunerhub.data.examples import Example

pytestmark = pytest.mark.slow

SEVEN = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000}
SIZES = {"7B": SEVEN, "70B": tracing.SIZES["70B"]}
# Four examples behind one system prompt. The row's length is no dimension of either model.
BATCH = packing.tree([Example(np.r_[np.arange(300), np.full(1400 + at, 500 + at)]) for at in range(4)])


def trace(size, layers=2, **options):
    return tracing.trace(AutoConfig.for_model("llama", **SIZES[size] | {"num_hidden_layers": layers}), BATCH, **options)


@pytest.mark.parametrize("size", SIZES)
def test_no_tensor_is_tokens_by_vocabulary_or_the_row_squared_or_an_fp32_copy_of_a_weight(size):
    made, config = trace(size, chunk_logits=7 * 2**20).made, SIZES[size]
    width, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    assert any(BATCH.size in shape for shape, _ in made) and any(vocabulary in shape for shape, _ in made)
    for shape, dtype in made:
        assert vocabulary not in shape or np.prod(shape) < vocabulary * BATCH.size / 10, shape
        assert sum(side > 1704 for side in shape if side not in (width, inner, vocabulary)) <= 1, shape
        assert not (dtype == torch.float32 and sum(side in (width, inner, vocabulary) for side in shape) > 1), shape


@pytest.mark.parametrize("size", SIZES)
def test_a_layer_keeps_less_on_the_path_that_saves_memory(size):
    def by_a_layer(saves_memory):
        two, three = trace(size, 2, saves_memory=saves_memory), trace(size, 3, saves_memory=saves_memory)
        return (three.peak - three.held) - (two.peak - two.held)

    assert by_a_layer(True) < 0.75 * by_a_layer(False)


CASES = [
    *(("8B", kind, recompute, {}) for kind in tracing.KINDS for recompute in (False, True)),
    *(("70B", kind, True, {}) for kind in ("QLoRA", "DoRA")),
    ("8B", "LoRA", False, {"model_type": "qwen3", "head_dim": 128}),
    ("8B", "LoRA", False, {"model_type": "gemma2", "head_dim": 128}),
]


@pytest.mark.parametrize(("size", "kind", "recompute", "changes"), CASES)
def test_the_plan_is_near_the_trace(tmp_path, size, kind, recompute, changes):
    """With few layers, whose weights hide little. `benchmarks/plan_memory.py` has the whole models."""
    config = tracing.SIZES[size] | {"num_hidden_layers": 4} | changes
    planned, traced = tracing.planned_and_traced(tmp_path, kind, 8192, recompute, **config)
    assert planned.held.total == pytest.approx(traced.held, rel=0.001)
    assert planned.total == pytest.approx(traced.peak, rel=0.15)


def test_attention_sinks_count_for_the_scores_that_they_keep(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 4, "num_hidden_layers": 4}
    planned, traced = tracing.planned_and_traced(tmp_path, "LoRA", 8192, False, "gpt_oss", **shape)
    assert planned.activations == pytest.approx(traced.peak - traced.held, rel=0.15)
