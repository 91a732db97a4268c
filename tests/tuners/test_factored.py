"""A factored weight against the sum that it stands for, and the experts' own code on such weights."""

import copy
from unittest import mock

import pytest
import torch
from expert_support import IDS, logits, mixture, stock_adapters
from peft import LoraConfig
from support import load
from torch.nn import functional
from tracing import Watch

from tunerhub.cpu import threads
from tunerhub.tuners import experts
from tunerhub.tuners.factored import Factored

ROWS = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
ENDS = torch.tensor([2, 2, 6], dtype=torch.int32)  # The second expert gets no row.
PICKED = torch.tensor([2, 0, 0, 1, 2, 2])
PRODUCTS = {
    "linear": lambda stack: functional.linear(ROWS, stack[1], ROWS[0]),
    "linear, by a tensor's index": lambda stack: functional.linear(ROWS, stack[torch.tensor(2)], bias=ROWS[0]),
    "operator": lambda stack: ROWS @ stack[0],
    "stacks": lambda stack: torch.bmm(ROWS.view(3, 2, 8), stack),
    "picked": lambda stack: torch.bmm(stack[PICKED], ROWS[..., None]),
    "grouped": lambda stack: functional.grouped_mm(ROWS, stack, offs=ENDS),
    "grouped, transposed": lambda stack: functional.grouped_mm(ROWS, stack.transpose(-2, -1), offs=ENDS),
    "grouped, on old GPUs": lambda stack: torch.ops.transformers.grouped_mm_fallback(ROWS, stack, offs=ENDS),
}
OTHERS = {
    "a method": lambda stack: stack.sum(1),
    "a row": lambda stack: stack[0][3],
    "slices": lambda stack: stack[:, 2:4],
    "across experts": lambda stack: stack.transpose(0, 1),
    "in a list": lambda stack: torch.cat([stack, stack]),
    "einsum": lambda stack: torch.einsum("ti,eio->eto", ROWS, stack),
}


@pytest.mark.parametrize("name", PRODUCTS | OTHERS)
def test_an_operation_has_the_value_and_gradients_of_the_sum_and_only_products_avoid_it(name):
    torch.manual_seed(0)
    base, factors = torch.randn(3, 8, 8), [torch.randn(3, *shape, requires_grad=True) for shape in ((8, 3), (3, 8))]
    operation = (PRODUCTS | OTHERS)[name]
    with mock.patch.object(Factored, "whole", autospec=True, side_effect=Factored.whole) as whole:
        found = operation(Factored(base, *factors, 0.5))
    expected = operation(base + 0.5 * factors[0] @ factors[1])
    assert whole.called == (name in OTHERS)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one.square().mean(), factors) for one in (found, expected)))


def stock_and_ours(kind="mixtral", size=0.1, dtype=torch.float32, **config):
    stock = stock_adapters(load(mixture("base", kind, **config)).to(dtype), ["q_proj"])
    for name, weight in stock.named_parameters():
        if "experts" in name and "lora_B" in name:
            weight.data.normal_(std=size)
    ours = copy.deepcopy(stock)
    experts.keep_factors_apart(ours)
    return stock, ours


def gradients(model):
    loss = model(IDS, labels=IDS).loss
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_each_implementation_has_pefts_gradients_and_makes_nothing_of_a_stacks_size(kind, implementation):
    models = stock_and_ours(kind, intermediate_size=24)
    stacks = {tuple(weight.shape) for weight in models[0].parameters() if weight.ndim == 3}
    found, makes_stacks = [], []
    for model in models:
        model.set_experts_implementation(implementation)
        with Watch() as watch:
            found.append(gradients(model))
        makes_stacks.append(any(shape in stacks for shape, _ in watch.made))
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-4)
    assert makes_stacks == [True, False]


def test_in_bf16_an_update_too_small_to_change_the_weights_still_reaches_the_output():
    stock, ours = (
        model.get_decoder().layers[0].mlp.experts
        for model in stock_and_ours(dtype=torch.bfloat16, intermediate_size=32)
    )
    for layer in (stock, ours):
        # Each row of weights sums to zero, so only the update is left of the product with equal inputs.
        layer.get_base_layer().gate_up_proj.data.fill_(1 / 32)
        layer.get_base_layer().down_proj.data = torch.tensor([1.0, -1.0]).bfloat16().repeat(4, 32, 16)
        layer.base_layer.lora_B["default"].weight.data.zero_()
        layer.lora_A["default"].weight.data.fill_(2**-7)
        layer.lora_B["default"].weight.data.fill_(2**-7)
    inputs = torch.ones(1, 32).bfloat16(), torch.tensor([[0]]), torch.ones(1, 1)
    expected = 2 * 3 * 2**-14 * 32 * functional.silu(torch.tensor(1.0))
    assert not stock(*inputs).any()
    torch.testing.assert_close(ours(*inputs).float(), expected.expand(1, 32), rtol=0.01, atol=0)


def test_pefts_switches_still_work():
    stock, ours = stock_and_ours()
    on = logits(ours)
    with ours.disable_adapter():
        torch.testing.assert_close(logits(ours), logits(load("base")))
        assert (on - logits(ours)).abs().max() > 1e-3
    for model in (stock, ours):
        torch.manual_seed(0)
        stacks = model.peft_config["default"].target_parameters
        model.add_adapter("other", LoraConfig(target_modules=[], target_parameters=stacks, init_lora_weights=False))
    for active in (["other"], ["default", "other"], ["default"]):
        for model in (stock, ours):
            model.base_model.set_adapter(active)
        torch.testing.assert_close(logits(ours), logits(stock))
    ours.merge_adapter()
    torch.testing.assert_close(logits(ours), on)
    torch.testing.assert_close(logits(ours.merge_and_unload()), on)


def test_the_hooks_of_a_device_map_leave_the_adapters_on():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    stock, ours = stock_and_ours()
    for layer in ours.get_decoder().layers:
        add_hook_to_module(layer.mlp.experts.get_base_layer(), AlignDevicesHook("cpu"))
    torch.testing.assert_close(gradients(ours), gradients(stock), atol=1e-6, rtol=1e-4)
    with ours.disable_adapter():
        torch.testing.assert_close(logits(ours), logits(load("base")))
    assert not threads.are_safe(ours, ours)


def test_experts_that_run_a_kernel_keep_pefts_own_pass_which_threads_must_not_share():
    stock, ours = stock_and_ours()
    stock.config._experts_implementation = "sonicmoe"
    experts.keep_factors_apart(stock)
    assert not any(isinstance(module, experts.ParamWrapper) for module in stock.modules())
    assert [threads.are_safe(model, model) for model in (stock, ours)] == [False, True]
