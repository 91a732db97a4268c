"""On CUDA a grouped product is one kernel, with its own rules for alignment and for an expert that gets no token."""

import copy

import pytest
import torch
from expert_support import ON_EXPERTS, logits, mixture, stock_adapters
from support import load, train

import tunerhub
from tunerhub.doctor import hardware
from tunerhub.tuners import experts

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
DEVICE = torch.device("cuda")
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 8}


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 37])
def test_outputs_and_gradients_are_pefts_on_the_cpu_and_an_idle_experts_are_zero(kind, dtype, tokens):
    if dtype == torch.bfloat16 and not hardware.has_bf16(DEVICE):
        pytest.skip("the GPU has no bf16")
    model = stock_adapters(load(mixture("base", kind, **SHAPE)), ["q_proj"], init_lora_weights=False)
    stock = model.get_decoder().layers[0].mlp.experts
    ours = copy.deepcopy(stock).to(DEVICE)
    ours.get_base_layer().to(dtype)
    experts.keep_factors_apart(ours)
    chosen = torch.stack([torch.randperm(6)[:2] + 1 for _ in range(tokens)])  # Never the first or the last.
    hidden, shares = torch.randn(tokens, 64), torch.rand(tokens, 2)

    def run(layer, device, dtype):
        inputs = hidden.to(device, dtype), chosen.to(device), shares.to(device, dtype)
        output = layer(*inputs).float()
        gradients = torch.autograd.grad(output.square().sum(), [one for one in layer.parameters() if one.requires_grad])
        with torch.no_grad():  # Few tokens then take another implementation.
            return [one.float().cpu() for one in (output, layer(*inputs), *gradients)]

    expected = run(stock, "cpu", torch.float32)
    torch.full((2**22,), torch.nan, device=DEVICE)  # What a kernel leaves unwritten is then unlikely to be zero.
    for found, exact in zip(run(ours, DEVICE, dtype), expected, strict=True):
        assert (found - exact).norm() < 0.05 * exact.norm()
        assert not found[exact == 0].any()


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_run_trains_the_experts_and_opens_in_stock_peft(chats, recomputes):
    base = mixture("base", **SHAPE | {"num_experts_per_tok": 8})  # So that rounding sends no token elsewhere.
    folder = train(base, chats, ON_EXPERTS, {"train.gradient_checkpointing": recomputes}).model_dir
    stock, ours = load(folder), tunerhub.load_model(folder)[0]
    assert all(weight.any() for name, weight in stock.named_parameters() if "lora_B" in name)
    assert (logits(ours) - logits(stock)).norm() < 0.05 * logits(stock).norm()
