"""Which kernel attention comes to. A CPU stands in for devices whose kernels refuse more."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import PLAIN_SGD, chat, load, textbook, train, weight_gap
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface

import tunerhub
from tunerhub.build.saved_model import SavedModel
from tunerhub.config.layers import from_python
from tunerhub.forward import sdpa
from tunerhub.generation.samples import Decoding, Prompt, Sample


@pytest.fixture
def steered(monkeypatch):
    monkeypatch.setattr(sdpa, "_is_steered", lambda query: True)


class Kernels(TorchDispatchMode):
    """Notes the heads of the queries and keys that the fused kernel gets."""

    def __init__(self):
        super().__init__()
        self.heads = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.heads.add((arguments[0].shape[1], arguments[1].shape[1]))
        return function(*arguments, **options or {})


def states(tokens=37, value_width=8):
    torch.manual_seed(0)
    return [
        torch.randn(2, heads, tokens, width, requires_grad=True) for heads, width in ((4, 8), (2, 8), (2, value_width))
    ]


def test_the_dispatcher_says_which_calls_it_would_fuse():
    assert sdpa._is_fused(*states(), None, 0.0, True)
    assert not sdpa._is_fused(*states(value_width=4), None, 0.0, True)


def test_heads_stay_grouped_where_a_kernel_takes_them(steered):
    q, k, v = states()
    # As under autocast, where rotary embeddings leave queries and keys in fp32.
    with Kernels() as kernels, torch.autocast("cpu", torch.bfloat16):
        sdpa.attend(q, k, v.bfloat16(), is_causal=True, enable_gqa=True)
    assert kernels.heads == {(4, 2)}


@pytest.mark.parametrize("packing", ["on", "off"])
@pytest.mark.parametrize("takes_equal_heads", [True, False], ids=["before Ampere", "no fused kernel"])
def test_a_device_that_refuses_grouped_heads_gets_none(llama, chats, steered, monkeypatch, packing, takes_equal_heads):
    monkeypatch.setattr(sdpa, "_is_fused", lambda q, k, v, **_: takes_equal_heads and q.shape[1] == k.shape[1])
    monkeypatch.setattr(sdpa, "BLOCK_SCORES", 8000)
    cfg = {"train.packing": packing, "train.gradient_checkpointing": True, "train.batch_size": 1}
    with Kernels() as kernels:  # A row a pass has no padding, and so no mask, which is when transformers groups heads.
        result = train(llama, chats[:2], PLAIN_SGD, cfg)
    assert kernels.heads == {(4, 4)}
    assert weight_gap(load(result.model_dir), textbook(llama, chats[:2], batch_size=1, lora=True)[0]) < 1e-5


@pytest.mark.parametrize("mask", ["causal", "none", "boolean", "of keys", "learned"])
def test_blocks_give_the_same_output_and_gradients_and_keep_no_scores(steered, monkeypatch, mask):
    monkeypatch.setattr(sdpa, "BLOCK_SCORES", 2 * 4 * 37 * 10)
    inputs, kept = states(value_width=4), []
    masks = {
        "boolean": torch.rand(2, 1, 37, 37) < 0.7,
        "of keys": torch.rand(2, 1, 1, 37) < 0.7,
        "learned": torch.randn(37, 37, requires_grad=True),
    }
    options = {"attn_mask": masks.get(mask), "is_causal": mask == "causal", "scale": 0.2, "enable_gqa": True}
    leaves = inputs + [masks["learned"]] * (mask == "learned")
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        ours = sdpa.attend(*inputs, **options)
    assert kept and not [one.shape for one in kept if one.shape[:2] == (2, 4) and one.shape[-1] > 8]
    theirs = functional.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(*([one, *torch.autograd.grad(one.square().sum(), leaves)] for one in (ours, theirs)))


def test_blocks_drop_the_same_scores_when_they_run_again(steered, monkeypatch):
    monkeypatch.setattr(sdpa, "BLOCK_SCORES", 2 * 4 * 37 * 10)
    q, k, v = states()
    output = sdpa.attend(q, k, v, dropout_p=0.5, is_causal=True, enable_gqa=True)
    # The output is linear in the values, with the weights that were kept.
    [gradient] = torch.autograd.grad(output.sum(), v)
    assert (gradient * v).sum().item() == pytest.approx(output.sum().item(), rel=1e-4)


@pytest.mark.parametrize("packing", ["on", "off"])
def test_cudnn_is_off_in_every_pass_and_on_again_afterwards(llama, chats, packing):
    model, stock, seen = load(llama), AttentionInterface()["sdpa"], []

    def note(module, arguments):
        with ThreadPoolExecutor(1) as other:  # A GPU's backward pass has a thread of its own.
            seen.append((module.training, other.submit(torch.backends.cuda.cudnn_sdp_enabled).result()))

    model.model.layers[0].mlp.register_forward_pre_hook(note)
    cfg = PLAIN_SGD | {"train.packing": packing, "train.gradient_checkpointing": True}
    tunerhub.train(model=model, tokenizer=llama, data=chats[:2], val_data=[chat("one", "two")], cfg=cfg)
    sampler = SavedModel(llama, [from_python("cfg", {"train.packing": packing})]).sampler(model)
    list(sampler.as_completed([Sample(Prompt([5]), Decoding(2))]))
    assert set(seen) == {(True, False), (False, False)}
    assert torch.backends.cuda.cudnn_sdp_enabled() and AttentionInterface()["sdpa"] is stock


def test_the_users_own_setting_outlasts_a_failure():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        with pytest.raises(KeyError), sdpa.steered():
            raise KeyError
        assert not torch.backends.cuda.cudnn_sdp_enabled()
