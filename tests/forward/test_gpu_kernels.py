"""Which attention kernels a CUDA device really runs, and that they are right. Elsewhere stand-ins answer for them."""

import numpy as np
import pytest
import torch
from support import load
from torch.nn import functional

from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.forward import sdpa, varlen
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.libraries.transformers import enable_checkpointing
from tunerhub.models import placement
from tunerhub.testing import tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]

DEVICE = torch.device("cuda")


def gap(found, expected):
    return float((found.detach().float() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize("slides", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("heads", "groups", "width"), [(8, 8, 64), (32, 8, 128), (4, 1, 256)])
def test_flash_attention_passes_its_check(heads, groups, width, dtype, slides):
    query, key = (torch.zeros(1, 4, count, width, device=DEVICE, dtype=dtype) for count in (heads, groups))
    if not varlen.is_offered(query, key):
        pytest.skip("flash attention needs an Ampere GPU or a later one")
    assert varlen.is_sound(query, key, key, slides)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("window", [None, 20])
def test_a_pass_takes_fused_kernels_but_not_cudnns_and_has_the_stock_gradients(packed, window):
    folder = tiny_model("model", "mistral", sliding_window=window, head_dim=64)
    model, stock = load(folder).to(DEVICE), load(folder).to(DEVICE)
    enable_checkpointing(model, {"use_reentrant": False})
    rows = [np.r_[np.arange(5, 65), np.arange(100 + at, 190 + at)] for at in range(2)]
    batch = (packing.tree if packed else packing.rectangle)([Example(row) for row in rows])
    scorer = Scorer(model, ForwardPath(packed=packed))
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        scorer.mode(training=True),
    ):
        with placement.autocast(DEVICE, torch.float16):
            loss = -scorer(batch).log_probs.sum()
        loss.backward()
    ran = {event.name for event in profile.events() if "attention" in event.name}
    assert ran and not [name for name in ran if "cudnn" in name or "math" in name]
    if packed and torch.cuda.get_device_capability() >= (8, 0) and not torch.version.hip:
        assert "aten::_flash_attention_backward" in ran and not [name for name in ran if "efficient" in name]

    ids = torch.tensor(np.stack(rows), device=DEVICE)
    logits = stock(ids).logits[:, :-1].flatten(0, 1)
    functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum").backward()
    assert (
        max(gap(ours.grad, theirs.grad) for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True))
        < 0.03
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "value_width"), [(64, 64), (512, 512), (192, 128), (20, 10)])
def test_no_shape_of_heads_keeps_its_scores(width, value_width, dtype):
    sizes, kept = ((8, width), (2, width), (2, value_width)), []
    exact = [
        torch.randn(1, heads, 600, size, device=DEVICE).to(dtype).float().requires_grad_() for heads, size in sizes
    ]
    with sdpa.steered(), torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        ours = sdpa.attend(*(one.to(dtype) for one in exact), is_causal=True, enable_gqa=True)
    assert not [one.shape for one in kept if one.shape[-2:] == (600, 600)]
    theirs = functional.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
    found, expected = ([one, *torch.autograd.grad(one.float().square().sum(), exact)] for one in (ours, theirs))
    assert max(map(gap, found, expected)) < 0.03


def test_a_tensor_takes_its_size_from_the_free_memory_only_while_it_lives():
    before, total = placement.device_memory(DEVICE)
    tensor = torch.empty(1 << 29, dtype=torch.uint8, device=DEVICE)
    assert before - placement.device_memory(DEVICE)[0] == pytest.approx(1 << 29, rel=0.2)
    del tensor
    assert placement.device_memory(DEVICE) == (pytest.approx(before, abs=1 << 27), total)
