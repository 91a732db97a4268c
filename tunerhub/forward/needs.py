"""An estimate of the memory that a forward and backward pass takes, beside the weights and the optimizer's state.

It counts the tensors that a gated transformer keeps. `benchmarks/plan_memory.py` holds it to traced models.
"""

import re
from dataclasses import dataclass
from typing import Any, Self

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.other import TrainableTokensWrapper
from torch import nn

from tunerhub.data import rectangles
from tunerhub.distributed.sharded import used_itemsize, whole_shape
from tunerhub.forward import head, mixer_needs, mixers, tower_needs
from tunerhub.forward.mixer_needs import MixerNeeds
from tunerhub.forward.scorer import ForwardPath
from tunerhub.models import embeddings, parts, quantised

_FP32 = 4


@dataclass(frozen=True)
class Cost:
    """In bytes."""

    fixed: float = 0
    per_token: float = 0
    per_pair: float = 0
    """For each query and each key that it reads, where attention's scores are kept."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.fixed + other.fixed, self.per_token + other.per_token, self.per_pair + other.per_pair)

    def __mul__(self, times: float) -> "Cost":
        return Cost(self.fixed * times, self.per_token * times, self.per_pair * times)

    def of(self, tokens: int, keys: float) -> float:
        return self.fixed + tokens * (self.per_token + keys * self.per_pair)


@dataclass(frozen=True)
class Needs:
    kept: Cost
    """What all the layers keep for the backward pass."""
    kept_recomputing: Cost
    working: Cost = Cost()
    """What one layer's backward pass takes on top of that."""
    working_recomputing: Cost = Cost()
    in_one_call: Cost = Cost()
    """More of the same, for one example's attention at a time."""
    scoring: Cost = Cost()
    """What the head takes on top of it, before the layers' backward pass, apart from the logits."""
    logits: Cost = Cost()
    chunk: float = float("inf")
    """The most tokens whose logits exist at once."""
    longest: int = 0
    seeing: Cost = Cost()
    """What a tower takes while it runs, before the layers do."""
    mixing: MixerNeeds = MixerNeeds()  # noqa: RUF009
    mixer_chunk: int = 0
    """On a hybrid's packed path, as in `Mixing`."""

    def held(self, tokens: int) -> int:
        """As `Batch.held`, at most, for one example of so many tokens. One longer than any sequence is a pair."""
        if not self.mixer_chunk:
            return tokens
        sequences = [tokens] if tokens <= self.longest else [self.longest] * 2
        return int(rectangles.in_chunks(sequences, self.mixer_chunk).sum())

    def of(self, tokens: int, recompute: bool, keys: float | None = None, mixed: int | None = None) -> int:
        """The peak of a pass. `keys` is how many a query reads on average; without it, the most that it can.

        `mixed` is how many tokens a hybrid's mixers read, if that is more.
        """
        mixed = mixed or tokens
        keys = min(tokens, self.longest) if keys is None else keys
        kept, working = (self.kept_recomputing, self.working_recomputing) if recompute else (self.kept, self.working)
        scoring = self.scoring.of(tokens, keys) + self.logits.per_token * min(tokens, self.chunk)
        backward = working.of(tokens, keys) + self.in_one_call.of(min(tokens, self.longest), keys)
        # A layer's MLP is done with by the time the backward pass reaches its mixer.
        in_mixer = mixed * (self.mixing.alone if recompute else self.mixing.working)
        held = kept.of(tokens, keys) + (0 if recompute else mixed * self.mixing.kept)
        return int(max(held + max(backward, scoring, in_mixer), self.seeing.of(tokens, 0)))

    def without_gradients(self, tokens: int) -> int:
        """The peak of a pass that keeps nothing, up to the head. It is no more than one layer's when recomputing."""
        keys = min(tokens, self.longest)
        in_layer = self.working_recomputing.of(tokens, keys) + self.in_one_call.of(keys, keys)
        return int(max(in_layer, tokens * self.mixing.alone))


@dataclass(frozen=True)
class _Widths:
    """How many values a token has at each place in a layer."""

    layers: int
    heads: int
    hidden: int
    queries: int
    keys: int
    inner: int
    experts: int
    """How many a token is sent to; 0 in a dense model."""

    @classmethod
    def of(cls, whole: Any) -> Self:
        config = whole.get_text_config()
        if getattr(config, "is_heterogeneous", False):  # As Gemma 4's, which won't name a width that differs by layer.
            config = config.per_layer_config[0]

        def first(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int)), 0)

        hidden, heads = first("hidden_size"), first("num_attention_heads")
        width = first("head_dim", "d_kv") or hidden // max(heads, 1)
        experts = first("num_experts_per_tok")
        inner = first("moe_intermediate_size") * experts or first("intermediate_size", "d_ff") * (experts or 1)
        inner += first("shared_expert_intermediate_size") + first("n_shared_experts") * first("moe_intermediate_size")
        layers = max(first("num_hidden_layers"), 1) * (2 if whole.is_encoder_decoder else 1)
        keys = (first("num_key_value_heads") or heads) * width
        return cls(layers, heads, hidden, heads * width, keys, inner or 4 * hidden, experts)


def estimate(
    model: Any, path: ForwardPath, dtype: torch.dtype, device: torch.device, longest: int, pixel_values: float = 0
) -> Needs:
    """`pixel_values` is the most that the images of an example have for each of its tokens."""
    model = parts.without_adapter(model)
    outputs = model.config.num_labels if parts.classifies(model.config) else embeddings.size(model)
    widths = _Widths.of(model.config)
    size = dtype.itemsize
    text = parts.language_model(model)
    modules = {name: module for name, module in model.named_modules() if module in text}
    adapters = [module for module in modules.values() if isinstance(module, LoraLayer) and module.lora_A]
    stream = used_itemsize(next(model.get_input_embeddings().parameters()))

    unshared = sum((_adapter(layer, path, size, device) for layer in adapters), Cost()) + _rounded_copies(modules, size)
    found = mixers.find(model)
    in_mixers = {part for mixer in found for part in mixer.modules()}
    norms = _norms({name: module for name, module in modules.items() if module not in in_mixers}, widths, stream)
    attention = _attention(model, widths, path, size)
    inputs, remade = _linear_inputs(widths, size, stream, shared=not unshared.per_token)
    mlp = inputs + Cost(per_token=(3 * widths.inner + 2 * widths.experts * widths.hidden) * size)
    if any(isinstance(adapter, ParamWrapper) for adapter in adapters):  # They keep each expert's copy of its tokens.
        mlp += Cost(per_token=widths.experts * widths.hidden * size)
    rest = (unshared + norms + _projection_inputs(found, size, not unshared.per_token)) * (1 / widths.layers)
    if widths.experts or not path.saves_memory:
        remade = Cost()
    with_attention, with_mlp = mixers.layer_shares(model, found) if found else (1, 1)
    layer = attention * with_attention + (mlp + remade * -1) * with_mlp + rest
    scores = Cost(per_pair=attention.per_pair)
    backward = _backward(modules, adapters, widths, path, size)
    if not path.packed:
        backward += scores
    layers = widths.layers - _frozen_layers(model)
    mixing = mixer_needs.estimate(found, widths.hidden, dtype, device)
    tower = tower_needs.estimate(model, size, pixel_values)
    return Needs(
        kept=layer * layers + Cost(per_token=tower.kept),
        kept_recomputing=Cost(per_token=layers * widths.hidden * stream + tower.kept_recomputing),
        working=backward + remade * 0.5,
        working_recomputing=backward + attention + mlp + rest,
        in_one_call=scores if path.packed else Cost(),
        scoring=_scoring(model, widths, size),
        # The head's output, its copy in fp32, and the log-probabilities; or all that and their gradients.
        logits=Cost(per_token=outputs * (size % _FP32 + (2 if path.head else 4) * _FP32)),
        chunk=head.chunk_logits(device) / outputs if path.head else float("inf"),
        longest=longest,
        seeing=Cost(per_token=tower.working + tower.kept_recomputing),
        mixing=MixerNeeds(mixing.kept * layers / widths.layers, mixing.working, mixing.alone + rest.per_token),
        mixer_chunk=path.mixing.chunk if path.mixing else 0,
    )


def cached_bytes(model: Any, dtype: torch.dtype) -> int:
    """A token's keys and values in all the layers, when sampling."""
    widths = _Widths.of(model.config)
    return 2 * widths.layers * widths.keys * dtype.itemsize


def _attention(model: Any, widths: _Widths, path: ForwardPath, size: int) -> Cost:
    """Queries, keys, values and the output, and the scores where no fused kernel can make them."""
    config = model.config.get_text_config()
    capped = bool(getattr(config, "attn_logit_softcapping", None))
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    if capped or has_sinks or (not path.packed and config._attn_implementation == "eager"):
        scores = _FP32 + size % _FP32 + (size if capped else 0)
        return Cost(per_token=4 * widths.queries * size, per_pair=widths.heads * scores)
    if not path.packed:  # With a mask, transformers gives each query's head a copy of its keys and values.
        return Cost(per_token=4 * widths.queries * size, per_pair=size)
    return Cost(per_token=2 * (widths.queries + widths.keys) * size)


def _norms(modules: dict[str, nn.Module], widths: _Widths, stream: int) -> Cost:
    """Each keeps its input in fp32, whatever the precision, and one that trains its normalised input too."""
    total = 0
    for name, module in modules.items():
        if type(module).__name__.endswith("Norm"):
            width = {"q_norm": widths.queries, "k_norm": widths.keys}.get(name.rpartition(".")[2], widths.hidden)
            trains = any(weight.requires_grad for weight in module.parameters())
            total += width * (_FP32 + stream if trains else _FP32)
    return Cost(per_token=total)


def _linear_inputs(widths: _Widths, size: int, stream: int, shared: bool) -> tuple[Cost, Cost]:
    """What linear layers keep of their inputs, and how much of a layer a path that saves memory makes again."""
    if not shared:  # Each adapter has a copy of its own, so only the MLP's activation is left to make again.
        return Cost(), Cost(per_token=widths.inner * size)
    # Under autocast each of the five layers that read a norm's fp32 output rounds it for itself.
    normed = (5 if stream > size else 2) * widths.hidden
    remade = 2 * widths.inner + (normed if size == _FP32 else 0)
    return Cost(per_token=(normed + widths.inner) * size), Cost(per_token=remade * size)


def _projection_inputs(found: list[nn.Module], size: int, shared: bool) -> Cost:
    """Those of a mixer's projections that are of one width read one tensor."""
    widths = (width for mixer in found for width in {layer.in_features for layer in mixers.projections(mixer)})
    return Cost(per_token=sum(widths) * size if shared else 0)


def _adapter(layer: Any, path: ForwardPath, size: int, device: torch.device) -> Cost:
    """What an adapter keeps that no other layer shares."""
    drops = any(isinstance(dropout, nn.Dropout) for dropout in layer.lora_dropout.values())
    is_dora = any(layer.use_dora.values())
    by_peft = is_dora or not path.saves_memory  # peft copies the input to fp32, and autocast copies that back.
    kept = size if drops or (by_peft and size < _FP32) else 0
    if drops and device.type != "cpu":  # A GPU keeps the mask as booleans, and a CPU as numbers.
        kept += 1
    elif drops:
        kept += _FP32 if by_peft else size
    weights = layer.in_features * layer.out_features
    # With dropout, DoRA multiplies by the base's weights again, through a copy.
    copied = weights * size if is_dora and drops and (size < _FP32 or quantised.bits_of(layer.base_layer)) else 0
    outputs = 2 * layer.out_features * size if is_dora else 0
    return Cost(copied, layer.in_features * kept + outputs)


def _rounded_copies(modules: dict[str, nn.Module], size: int) -> Cost:
    """Autocast rounds each fp32 matrix that it multiplies by, and the backward pass needs that copy."""
    in_layers = (module for name, module in modules.items() if _layer_number(name) is not None)
    weights = (weight for module in in_layers for weight in module.parameters(recurse=False))
    return Cost(sum(whole_shape(weight).numel() * size for weight in weights if used_itemsize(weight) > size))


def _backward(
    modules: dict[str, nn.Module], adapters: list[Any], widths: _Widths, path: ForwardPath, size: int
) -> Cost:
    """The gradients inside an MLP, which is the widest part, and the largest matrix that is made on the way."""
    matrices = [quantised.weights_in(module) * size for module in modules.values() if quantised.bits_of(module)]
    doras = [layer for layer in adapters if any(layer.use_dora.values())]
    # For DoRA's norms, peft multiplies an identity matrix through the adapter, and adds that to the base in fp32.
    matrices += [layer.in_features * (layer.in_features * (_FP32 + size % _FP32)) for layer in doras]
    matrices += [layer.in_features * layer.out_features * (4 * _FP32 + size % _FP32) for layer in doras]
    in_fp32 = 1 if adapters and not path.saves_memory else 0
    if doras:
        in_fp32 = 3
    return Cost(max(matrices, default=0), widths.inner * (2.5 * size + in_fp32 * _FP32))


def _scoring(model: Any, widths: _Widths, size: int) -> Cost:
    """The last norm, the states at the targets and their gradients, and whole matrices for embeddings that train."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    matrix = embeddings.size(model) * widths.hidden
    if any(isinstance(layer, TrainableTokensWrapper) for layer in layers):
        whole = 2 * matrix * size  # To look tokens up, peft copies the matrix, and takes the copy's gradient.
    else:
        weights = [weight for layer in layers if layer is not None for weight in layer.parameters()]
        trained = [weight for weight in weights if weight.requires_grad]
        whole = max((whole_shape(weight).numel() * (used_itemsize(weight) + size) for weight in trained), default=0)
    return Cost(whole, widths.hidden * (_FP32 + 3 * size))


def _frozen_layers(model: Any) -> int:
    """Those below the first that trains, which keep nothing."""
    trains_embedding = any(weight.requires_grad for weight in model.get_input_embeddings().parameters())
    if model.config.is_encoder_decoder or trains_embedding or parts.any_trains(parts.vision_modules(model)):
        return 0
    numbers = (_layer_number(name) for name, weight in model.named_parameters() if weight.requires_grad)
    return min((number for number in numbers if number is not None), default=0)


def _layer_number(name: str) -> int | None:
    match = re.search(r"\.(\d+)(\.|$)", name)
    return int(match[1]) if match else None
