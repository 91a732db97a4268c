import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tunerhub.forward import recomputing
from tunerhub.forward.scorer import ForwardPath, Scorer


@pytest.mark.parametrize("function", ["MatMul8bitFp", "MatMul8bitLt"])
def test_int8_layers_keep_no_inputs_under_checkpointing_and_give_the_same_gradients(llama, monkeypatch, function):
    functions = pytest.importorskip("bitsandbytes.autograd._functions")
    # On a CPU, training takes the first. CUDA takes the second.
    monkeypatch.setattr(functions, "MatMul8bitFp", getattr(functions, function))
    eight_bits = BitsAndBytesConfig(load_in_8bit=True)
    model = AutoModelForCausalLM.from_pretrained(llama, quantization_config=eight_bits, device_map="cpu")
    recomputing.turn_on(model)
    inputs = []
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(
            lambda module, given: inputs.append(StorageWeakRef(given[0].untyped_storage()))
        )

    def kept_and_gradient():
        inputs.clear()
        loss = model(torch.arange(5, 25)[None], use_cache=False).logits.square().mean()
        return sum(not one.expired() for one in inputs), *torch.autograd.grad(loss, model.model.embed_tokens.weight)

    with Scorer(model, ForwardPath()).mode(training=True):
        kept, gradient = kept_and_gradient()
    model.train()
    stock_kept, expected = kept_and_gradient()
    assert (kept, stock_kept) == (0, 2)
    assert expected.any() and torch.equal(gradient, expected)
