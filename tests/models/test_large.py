"""7B and 70B models, traced on fake tensors, which have shapes and dtypes but no memory."""

import dataclasses

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.models import memory
from tunerhub.models.head import Head
from tunerhub.models.scorer import Route, Scorer
from tunerhub.trainers.base import Objective
from tunerhub.trainers.sft import Sft

pytestmark = pytest.mark.slow

SEVEN = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
SEVENTY = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
SIZES = {"7B": SEVEN | {"vocab_size": 32000}, "70B": SEVENTY | {"num_key_value_heads": 8, "vocab_size": 128256}}
CPU = torch.device("cpu")
# Four examples behind one system prompt. The row's length is no dimension of either model.
EXAMPLES = [Example(np.r_[np.arange(300), np.full(1400 + at, 500 + at)]) for at in range(4)]


class Watch(TorchDispatchMode):
    """Notes every tensor that is made, and how many bytes of them are alive."""

    def __init__(self):
        super().__init__()
        self.made, self.storages = set(), torch.utils.weak.WeakIdKeyDictionary()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        given = [one.untyped_storage() for one in tree_leaves(arguments) if isinstance(one, torch.Tensor)]
        for tensor in (one for one in tree_leaves(result) if isinstance(one, torch.Tensor)):
            if not any(tensor.untyped_storage() is storage for storage in given):
                self.made.add((tuple(tensor.shape), tensor.dtype))
                self.storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return result


@dataclasses.dataclass
class Trace:
    made: set
    kept: int
    needs: memory.Needs
    tokens: int


def trace(size, lean=True, layers=2):
    """A forward and backward pass. Reading a value on the host, which makes it wait for a GPU, would raise."""
    config = AutoConfig.for_model("llama", **SIZES[size] | {"num_hidden_layers": layers})
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, one in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(one.shape, dtype=one.dtype)
                setattr(module, name, torch.nn.Parameter(fake, one.requires_grad) if name == "weight" else fake)
        route = Route(packed=True, head=Head(base.lm_head, config.vocab_size), lean=lean)
        objective, batch = Objective(Scorer(model, route), Sft()), packing.tree(EXAMPLES)
        with objective.scorer.mode(training=True), Watch() as watch:
            with torch.autocast("cpu", torch.bfloat16):
                loss = objective(batch).loss
            kept = sum(watch.storages.values())
            loss.backward()
        assert all(one.grad is not None for one in model.parameters() if one.requires_grad)
    return Trace(watch.made, kept, memory.estimate(model, route, torch.bfloat16, CPU, 1704), batch.size)


@pytest.mark.parametrize("size", SIZES)
def test_no_tensor_is_tokens_by_vocabulary_or_the_row_squared_or_an_fp32_copy_of_a_weight(size):
    traced, config = trace(size), SIZES[size]
    width, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    assert any(traced.tokens in shape for shape, _ in traced.made) and any(
        vocabulary in shape for shape, _ in traced.made
    )
    for shape, dtype in traced.made:
        assert vocabulary not in shape or np.prod(shape) < vocabulary * traced.tokens / 10, shape
        assert sum(side > 1704 for side in shape if side not in (width, inner, vocabulary)) <= 1, shape
        assert not (dtype == torch.float32 and sum(side in (width, inner, vocabulary) for side in shape) > 1), shape


@pytest.mark.parametrize("size", SIZES)
def test_the_estimate_is_near_what_a_layer_keeps_and_the_lean_route_keeps_less(size):
    found = {}
    for lean in (True, False):
        two, three = trace(size, lean), trace(size, lean, layers=3)
        found[lean] = (three.kept - two.kept) / two.tokens
        assert 0.66 < found[lean] / (three.needs.per_token - two.needs.per_token) < 1.3
    assert found[True] < 0.75 * found[False]
