"""Flash attention for variable lengths, with a stand-in for the kernel that masks as its source does."""

import inspect

import numpy as np
import pytest
import torch
from support import PLAIN_SGD, behind_one_prefix, load, textbook, train, weight_gap
from torch.nn.attention.varlen import varlen_attn
from transformers import masking_utils

from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.forward import attention, varlen
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.testing import tiny_model

LLAMA4 = {"attention_chunk_size": 16, "intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [1, 0]}
GEMMA = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 3}


@pytest.fixture
def kernel(monkeypatch):
    """Notes each call's window. Setting its `fault` breaks it."""

    def attend(q, k, v, starts_q, starts_k, most_q, most_k, scale, window_size, **grouped):
        inspect.signature(varlen_attn).bind(q, k, v, starts_q, starts_k, most_q, most_k, **grouped)
        assert (most_q, most_k) == (starts_q.diff().max(), starts_k.diff().max()) and starts_q.dtype == torch.int32
        attend.windows.append(window_size)
        (left, right), outputs = window_size, []
        left = {"no window": -1, "wide window": left + (left >= 0)}.get(attend.fault, left)
        if attend.fault == "arguments":
            raise TypeError("got an unexpected keyword argument")
        if attend.fault == "gradient":
            k = k.detach() + 0.5 * (k - k.detach())
        pairs = (q, starts_q), (k, starts_k), (v, starts_k)
        for q, k, v in zip(*(one.tensor_split(starts[1:-1].tolist()) for one, starts in pairs), strict=True):
            shift = 0 if attend.fault == "corner" else len(k) - len(q)
            mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(shift + right)
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    *(one.transpose(0, 1) for one in (q, k, v)),
                    mask.triu(shift - left) if left >= 0 else mask,
                    scale=None if attend.fault == "scale" else scale,
                    enable_gqa=True,
                )
            )
        return torch.cat(outputs, 1).transpose(0, 1)

    attend.windows, attend.fault = [], None
    monkeypatch.setattr(varlen, "is_offered", lambda query, value: True)
    monkeypatch.setattr(varlen, "varlen_attn", attend)
    monkeypatch.setattr(varlen, "_verdicts", {})
    return attend


def heads(dtype=torch.float32):
    query, key = torch.zeros(1, 1, 4, 16, dtype=dtype), torch.zeros(1, 1, 2, 16, dtype=dtype)
    return query, key, key


@pytest.mark.parametrize("window", [None, 4])
def test_pytorchs_own_function_takes_our_call_with_grouped_heads(window):
    q, k = (torch.empty(size, device="meta", requires_grad=True) for size in ((8, 4, 16), (14, 2, 16)))
    starts = varlen.offsets([5, 3], q.device), varlen.offsets([5, 9], q.device)
    output = varlen.attend(q, k, k, starts, (5, 9), 0.3, window)
    assert [one.shape for one in (output, *torch.autograd.grad(output.sum(), (q, k)))] == [q.shape, q.shape, k.shape]


@pytest.mark.parametrize(
    ("model_type", "config", "windows"),
    [
        ("llama", {}, {(-1, 0)}),
        ("mistral", {"sliding_window": 20}, {(19, 0)}),
        ("gemma3_text", GEMMA, {(19, 0), (-1, 0)}),
        ("llama4_text", LLAMA4, {(-1, 0)}),
    ],
)
def test_the_kernel_gives_the_textbooks_update(chats, kernel, capsys, model_type, config, windows):
    model, rows = tiny_model("model", model_type, **config), [*chats[:2], *behind_one_prefix(chats[2:4])]
    result = train(model, rows, PLAIN_SGD, {"tuner": "full", "train.gradient_checkpointing": True})
    assert set(kernel.windows[-2:]) == windows and "note:" not in capsys.readouterr().err
    assert weight_gap(load(result.model_dir), textbook(model, rows)[0]) < 1e-5


def test_a_window_reaches_into_the_shared_prefix(chats, kernel, divided):
    torch.set_num_threads(1)  # No threads, which a GPU doesn't have.
    model, rows = tiny_model("model", "mistral", sliding_window=20), behind_one_prefix(chats[:4])
    result = train(model, rows, PLAIN_SGD)
    assert divided[0].prefix.size > 20 and kernel.windows[-1] == (19, 0)
    assert weight_gap(load(result.model_dir), textbook(model, rows, lora=True)[0]) < 1e-5


def test_a_multimodal_model_keeps_the_kernel_for_its_window(kernel):
    model = load(tiny_model("model", "gemma3", text_config=GEMMA))
    with (scorer := Scorer(model, ForwardPath(packed=True))).mode(training=False):
        scorer(packing.tree([Example(np.arange(5, 50))]))
    assert (19, 0) in kernel.windows


def test_only_a_plain_sliding_window_counts_as_one():
    segments, sliding = (
        packing.tree([Example(np.arange(9))]).segments,
        masking_utils.sliding_window_causal_mask_function,
    )
    others = [
        sliding(5),
        masking_utils.chunked_causal_mask_function(4, torch.zeros(1, dtype=torch.int64)),
        masking_utils.sliding_window_bidirectional_mask_function(4),
        masking_utils.or_masks(sliding(4), lambda batch, head, query, key: key == 0),
    ]
    assert [attention.MaskRule(segments, rule, 4).slides for rule in (sliding(4), *others)] == [True] + [False] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_right_kernel_passes_its_check_in_any_precision(kernel, dtype):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert varlen.is_sound(*heads(dtype)) and varlen.is_sound(*heads(dtype), slides=True)


@pytest.mark.parametrize("fault", ["corner", "scale", "gradient", "arguments", "no window", "wide window"])
def test_a_wrong_kernel_fails_its_check(kernel, capsys, fault):
    kernel.fault = fault
    assert (varlen.is_sound(*heads()), varlen.is_sound(*heads(), slides=True)) == ("window" in fault, False)
    assert "with a window failed its check" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["corner", "wide window"])
def test_a_kernel_that_failed_is_not_used(chats, kernel, capsys, fault):
    model, kernel.fault = tiny_model("model", "mistral", sliding_window=20), fault
    result = train(model, chats[:4], PLAIN_SGD, {"train.packing": "on", "train.gradient_checkpointing": True})
    said = capsys.readouterr().err
    assert len(kernel.windows) == 1 and said.index("failed its check") < said.index("plan:")
    assert weight_gap(load(result.model_dir), textbook(model, chats[:4], lora=True)[0]) < 1e-5


def test_a_shortage_of_memory_is_no_verdict(kernel, monkeypatch):
    def short(*arguments, **options):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="CUBLAS"):
        patch.setattr(varlen, "varlen_attn", short)
        varlen.is_sound(*heads())
    assert varlen.is_sound(*heads())
