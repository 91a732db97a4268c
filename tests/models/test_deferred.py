"""A deferred tensor behaves as the ordinary one, and reads its values only for an operation that needs them."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from support import load
from torch import nn
from transformers import PreTrainedModel

from tunerhub.models import deferred, streaming
from tunerhub.testing import tiny_model

VALUES = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
PUT_OFF = {
    "views": lambda one: one.T[1:, ::2].unsqueeze(0),
    "reshape": lambda one: one.T.reshape(2, 12),
    "chunk": lambda one: one.chunk(2, 1)[1].contiguous(),
    "rounded and widened": lambda one: one.bfloat16().float(),
    "through fp16": lambda one: one.half().bfloat16().double(),
    "cat": lambda one: torch.cat([one, VALUES[:, :1], one[:, :0], one[:, 2:]], -1),
    "stack": lambda one: torch.stack([one, VALUES + 1], -2)[3],
    "rows": lambda one: one.bfloat16().index_copy(0, torch.tensor([4]), VALUES[:1].bfloat16()).float(),
}


def counted():
    reads = []
    return deferred.computed(VALUES.shape, VALUES.dtype, VALUES.device, lambda: reads.append(1) or VALUES), reads


@pytest.mark.parametrize("name", PUT_OFF)
def test_rearranging_reads_nothing_and_gives_the_same_values(name):
    tensor, reads = counted()
    result, expected = PUT_OFF[name](tensor), PUT_OFF[name](VALUES)
    assert not reads and result.dtype == expected.dtype
    assert torch.equal(deferred.read(result), expected) and torch.equal(result * 2, expected * 2)


def test_a_change_in_place_reaches_views_and_no_copies():
    def changed(tensor):
        weight = nn.Parameter(tensor, requires_grad=False)
        view, before, twin = weight.T, weight.clone(), copy.deepcopy(weight)
        weight.data[1] += 1
        between = torch.cat([weight, weight])
        view[2].zero_()
        twin.copy_(before[[1, 0, 2, 3, 4, 5]])
        before.data = before[:2] * 3
        return [deferred.read(one) for one in (weight, view, before, between, twin)]

    torch.testing.assert_close(changed(counted()[0]), changed(VALUES.clone()), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_file_is_read_in_blocks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(streaming, "_BLOCK_BYTES", 70)
    tensors = {"matrix": VALUES.bfloat16(), "vector": torch.arange(3)}
    (torch.save if name.endswith(".bin") else save_file)(tensors, tmp_path / name)
    found = streaming.deferred_tensors(tmp_path / name)
    assert torch.equal(deferred.read(found["matrix"].float()), VALUES.bfloat16().float())
    assert torch.equal(found["vector"], torch.arange(3))


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
@torch.no_grad()
def test_a_streamed_model_holds_no_matrix_and_has_the_stock_logits(experts):
    folder, ids = tiny_model("model", "mixtral", num_local_experts=4), torch.tensor([[5, 6, 7, 8, 9]])
    stock = PreTrainedModel._load_pretrained_model
    with streaming.streamed():
        model = load(folder)
        model.set_experts_implementation(experts)
        found = model(ids).logits
    assert all(one.source.held is None for one in model.parameters() if one.ndim > 1)
    assert PreTrainedModel._load_pretrained_model is stock
    torch.testing.assert_close(found, load(folder)(ids).logits)
