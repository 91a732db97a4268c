"""Hybrids on a CUDA device, with whichever fused kernels are installed."""

import pytest
import torch
from architectures import CASES, LINEAR_ATTENTION
from support import PLAIN_SGD, metrics, train

from tunerhub.doctor import hardware
from tunerhub.testing import tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
WIDE = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}
HEADS = {"head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
STATE_SPACE = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 32}
CONFIGS = {
    "qwen3_5_text": LINEAR_ATTENTION | HEADS,
    "lfm2": CASES["convolutions"][1],
    "granitemoehybrid": STATE_SPACE | {"layer_types": LINEAR_ATTENTION["layer_types"], "num_local_experts": 0},
}


@pytest.mark.parametrize("model_type", CONFIGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 5e-3), ("bf16", 0.05)])
def test_the_packed_path_has_the_padded_ones_losses_and_gradients(chats, model_type, dtype, tolerance):
    """Convolutions may be in TF32. A checkpointed layer's second run is in autograd's own thread."""
    if dtype == "bf16" and not hardware.has_bf16(torch.device("cuda")):
        pytest.skip("the GPU has no bf16")
    model = tiny_model("model", model_type, **WIDE, **CONFIGS[model_type])
    cfg = PLAIN_SGD | {"tuner": "full", "train.optimizer.lr": 0.01, "model.dtype": dtype}
    train(model, chats, cfg, {"train.packing": "on", "train.gradient_checkpointing": True})
    train(model, chats, cfg, {"train.packing": "off"}, work_dir="plain")
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in metrics()] == pytest.approx([row[key] for row in metrics("plain")], rel=tolerance)
