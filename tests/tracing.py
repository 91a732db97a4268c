"""Large models on fake tensors, which have shapes and dtypes but no memory, and counting what a step holds."""

import dataclasses
import json
import weakref
from pathlib import Path
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from tunerhub.build.peek import peek
from tunerhub.commands.plan import Hardware, forecast
from tunerhub.config.layers import from_python
from tunerhub.cpu import products
from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.forward import head
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.testing import tiny_tokenizer
from tunerhub.trainers.sft import Sft
from tunerhub.tuners import experts

_LLAMA_3 = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
EIGHT = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
SEVENTY = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
SIZES = {"8B": EIGHT | _LLAMA_3, "70B": SEVENTY | _LLAMA_3}
# By name: tunerhub's nodes, and the same for `trace`.
KINDS = {
    "LoRA": ({}, {}),
    "QLoRA": ({"tuner.type": "qlora"}, {"tuner": "qlora"}),
    "dropout": ({"tuner.dropout": 0.1}, {"lora_dropout": 0.1}),
    "DoRA": ({"tuner.dora": True}, {"use_dora": True}),
    "DoRA, dropout": ({"tuner.dora": True, "tuner.dropout": 0.1}, {"use_dora": True, "lora_dropout": 0.1}),
    "full": ({"tuner.type": "full"}, {"tuner": "full"}),
}
_ON_EXPERTS = {"target_modules": ["q_proj", "v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
_EXPERT_NODES = {"tuner": {"experts": True, "target_modules": _ON_EXPERTS["target_modules"]}}
EXPERT_KINDS = {
    "experts": (_EXPERT_NODES, _ON_EXPERTS),
    "peft's experts": (_EXPERT_NODES, _ON_EXPERTS | {"saves_memory": False}),
}
_QWEN3_MOE = {"num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128}
MIXTURES = {"Qwen3-30B-A3B": ("qwen3_moe", _QWEN3_MOE), "Mixtral 8x7B": ("mixtral", {})}


class Watch(TorchDispatchMode):
    """Notes every tensor that is made, and how many bytes are alive in all the tensors that it has seen."""

    def __init__(self):
        super().__init__()
        self.made, self.alive, self.peak, self._sizes = set(), 0, 0, {}

    def see(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor)):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage))
        self.peak = max(self.peak, self.alive)

    def _forget(self, key):
        self.alive -= self._sizes.pop(key)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.see(tree_leaves(arguments))
        result = function(*arguments, **options or {})
        tensors = [tensor for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)]
        self.made |= {
            (tuple(tensor.shape), tensor.dtype) for tensor in tensors if id(tensor.untyped_storage()) not in self._sizes
        }
        self.see(tensors)
        return result


@dataclasses.dataclass
class Trace:
    made: set
    """The shape and dtype of each tensor that the passes made."""
    held: int
    """The bytes of the weights, their gradients and AdamW's two averages."""
    peak: int


def trace(
    config, batch, tuner="lora", saves_memory=True, recompute=False, chunk_logits=head.ACCELERATOR_CHUNK_LOGITS, **lora
):
    """A pass in bf16 within a run, with a GPU's chunks, dropout and attention. A read on the host would raise."""
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if tuner == "full" else torch.bfloat16)
        adapters = LoraConfig(r=16, **{"target_modules": "all-linear"} | lora)
        model = base if tuner == "full" else get_peft_model(base, adapters)
    if saves_memory:
        experts.keep_factors_apart(model)
    if tuner == "qlora":
        _warm_bitsandbytes()
    chunks = mock.patch.dict(head.CHUNK_LOGITS, cpu=chunk_logits)
    masks = mock.patch("torch.nn.functional.dropout", _dropout_as_on_cuda)
    kernels = mock.patch.object(products, "are_slow", lambda: False)
    with FakeTensorMode(allow_non_fake_inputs=True), chunks, masks, kernels:
        _make_fake(model)
        scales = _quantise(model) if tuner == "qlora" else []
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in trained:
            weight.grad = torch.zeros_like(weight)
        averages = [torch.zeros_like(weight) for weight in trained for _ in range(2)]
        watch = Watch()
        watch.see([*model.parameters(), *scales, *(weight.grad for weight in trained), *averages])
        held = watch.alive
        path = ForwardPath(packed=True, head=head.Head(base.lm_head, config.vocab_size), saves_memory=saves_memory)
        scorer = Scorer(model, path)
        with scorer.mode(training=True), watch:
            scorer.set_recomputing(recompute)
            with torch.autocast("cpu", torch.bfloat16):
                loss = Sft().loss(scorer(batch))
            loss.backward()
    return Trace(watch.made, held, watch.peak)


def without_weights(folder, model_type="llama", **config):
    """A model's folder as it is before any weights are downloaded."""
    tokenizer = tiny_tokenizer()
    ids = {key: getattr(tokenizer, key) for key in ("eos_token_id", "pad_token_id", "bos_token_id")}
    AutoConfig.for_model(model_type, **ids | config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def planned_and_traced(folder, kind, tokens, recompute, model_type="llama", **config):
    """The forecast for one pass of four rows behind a short prefix, and the trace of that pass."""
    model, (nodes, options) = without_weights(folder, model_type, **config), (KINDS | EXPERT_KINDS)[kind]
    rows = [[*range(3, 35), *[50 + row_number] * (tokens // 4 - 8)] for row_number in range(4)]
    (model / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    nodes = nodes | {
        "model.name": str(model),
        "dataset": {"train": str(model / "rows.jsonl"), "cache_dir": str(model / "cache")},
        "train": {"batch_size": 4, "micro_batch_tokens": tokens, "gradient_checkpointing": recompute},
    }
    planned = forecast(peek([from_python("cfg", nodes)]), Hardware(torch.device("cuda"), 10**13))
    batch = packing.tree([Example(row) for row in rows])
    return planned, trace(AutoConfig.from_pretrained(model), batch, recompute=recompute, **options)


def _dropout_as_on_cuda(values, share=0.5, training=True, inplace=False):
    return torch.native_dropout(values, share, True)[0] if training and share else values


def _make_fake(model):
    fakes = {}
    for module in model.modules():
        for name, tensor in list(module.named_parameters(recurse=False)):
            dtype = torch.float32 if tensor.requires_grad else tensor.dtype
            fake = torch.nn.Parameter(torch.empty(tensor.shape, dtype=dtype), tensor.requires_grad)
            setattr(module, name, fakes.setdefault(tensor, fake))
        for name, tensor in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(tensor.shape, dtype=tensor.dtype))


class Linear4bit(torch.nn.Module):
    """bitsandbytes' own storage and product. Its layer's class of parameter can't wrap a fake tensor."""

    def __init__(self, weight):
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        packed, self.state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
        self.weight, self.bias = torch.nn.Parameter(packed, False), None

    def forward(self, hidden):
        from bitsandbytes.autograd._functions import MatMul4Bit

        return MatMul4Bit.apply(hidden, self.weight, None, None, self.state)


def _quantise(model):
    """Returns the tensors of scales."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.base_layer = Linear4bit(layer.base_layer.weight)
    states = [layer.base_layer.state for layer in layers]
    return [scale for state in states for scale in (state.absmax, state.state2.absmax)]


def _warm_bitsandbytes():
    """It makes its tables of levels once, from values."""
    Linear4bit(torch.randn(64, 64))
