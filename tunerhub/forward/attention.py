"""Attention over a packed row, through transformers' attention interface.

Each example's new tokens are one segment, which attends to its own tokens and to the prefix it shares. The cost
follows the examples' own lengths, and no mask of the row's length squared exists.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import sliding_window_causal_mask_function

from tunerhub.data.packing import Segment
from tunerhub.forward import activations, sdpa, varlen
from tunerhub.forward.calls import Call, Calls
from tunerhub.models.placement import sent

NAME = "tunerhub_packed"
MOST_COPIES = 3.5

_layout: ContextVar[Sequence[Segment]] = ContextVar("layout")
_read: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("read", default=lambda states: states)


class Unsupported(Exception):
    """The model does something that the fast path doesn't reproduce."""


class Reach:
    """What the model passes to its layers in place of a mask: the layout, and the rule it would have built one by.

    The rule knows of a sliding window or of chunks even where the model doesn't tell the attention function.
    Being an argument of the layer, this also survives until gradient checkpointing runs the layer again.
    """

    def __init__(self, segments: Sequence[Segment], rule: Callable[..., Tensor], window: int | None) -> None:
        self.rule, self.window = rule, window
        self.slides = window is not None and _is_same(rule, sliding_window_causal_mask_function(window))
        """Whether the rule is a sliding window and no more. The size of a chunk comes as `window` too."""
        self.longest = max(len(segment.path) for segment in segments)
        self.calls = cache(partial(Calls, segments))
        self._biases: dict[tuple[Any, ...], Tensor] = {}

    def is_causal(self, length: int) -> bool:
        return self.window is None or length <= self.window

    def bias(self, call: Call, like: Tensor) -> Tensor:
        """The additive mask of a call. All layers share it."""
        if (key := (call, like.dtype, like.device)) not in self._biases:
            keys, kin = (sent(one, like.device) for one in call.ancestry())
            queries, zero = keys[-call.own :, None], keys.new_zeros(())
            allowed = keys <= queries if self.is_causal(call.longest) else self.rule(zero, zero, queries, keys[None])
            self._biases[key] = like.new_zeros(kin.shape).masked_fill_(~(allowed & kin), -torch.inf)
        return self._biases[key]


def _is_same(first: object, second: object) -> bool:
    """Whether two rules are the same code around the same numbers. To try them out would wait for the device."""
    if isinstance(first, FunctionType) and isinstance(second, FunctionType):
        held = (tuple(cell.cell_contents for cell in one.__closure__ or ()) for one in (first, second))
        return first.__code__ is second.__code__ and _is_same(*held)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return isinstance(first, int) and first == second


class Switch:
    """Puts packed attention in a model's place of its own, and takes it out again."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._configs: list[PreTrainedConfig] | None = None
        """Those that transformers' setter changed. It walks all the modules, which is too slow for every step."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """The block must include the backward pass. transformers has no public getter, or setter for one config."""
        before = [(config, config._attn_implementation) for config in self._configs or _configs_in(self._model)]
        try:
            if self._configs is None:
                self._model.set_attn_implementation(NAME)
                if self._model.config.get_text_config()._attn_implementation != NAME:
                    raise Unsupported("it does not use transformers' attention interface")
                self._configs = [config for config, _ in before if config._attn_implementation == NAME]
            for config in self._configs:
                config._attn_implementation_internal = NAME
            yield
        finally:
            for config, own in before:
                config._attn_implementation_internal = own


def _configs_in(model: Any) -> list[PreTrainedConfig]:
    found = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    for config in found:
        found += [inner for key in config.sub_configs if (inner := getattr(config, key, None)) is not None]
    return found


@contextmanager
def laid_out(segments: Sequence[Segment]) -> Iterator[None]:
    token = _layout.set(segments)
    try:
        yield
    finally:
        _layout.reset(token)


@contextmanager
def reading(read: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Layer after layer, the keys and then the values go through `read`, and attention uses what it returns."""
    token = _read.set(read)
    try:
        yield
    finally:
        _read.reset(token)


def _reach(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Reach:
    if use_vmap:
        raise Unsupported("it lays a mask of its own over the causal one")
    return Reach(_layout.get(), mask_function, local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    reach = attention_mask
    if not isinstance(reach, Reach):
        raise Unsupported("it builds its own attention mask")
    if extra := [name for name, item in others.items() if torch.is_tensor(item) and name != "position_ids"]:
        raise Unsupported(f"its attention takes {extra[0]}")
    query, key, value = query.transpose(1, 2), *(_read.get()(one.transpose(1, 2)) for one in (key, value))
    ordinary = softcap is None and s_aux is None
    suits = ordinary and not dropout and (reach.slides or reach.is_causal(reach.longest))
    at_once = suits and varlen.is_offered(query, value) and varlen.is_sound(query, key, value, reach.slides)
    calls = reach.calls(merged=not at_once)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values, outputs = activations.cheap(calls.contexts, key), activations.cheap(calls.contexts, value), []
        if at_once:
            starts, longest = calls.offsets(query.device), (max(calls.owns), reach.longest)
            window = reach.window if reach.slides else None
            return varlen.attend(query[0], keys[0], values[0], starts, longest, scaling, window)[None]
        parts = query.split(calls.owns, 1), keys.split(calls.totals, 1), values.split(calls.totals, 1)
        for call, *own in zip(calls.each, *parts, strict=True):
            q, k, v = (part.transpose(1, 2) for part in own)
            if ordinary:
                output = _fused(q, k, v, reach, call, dropout, scaling)
            else:
                output = _spelt_out(q, k, v, reach.bias(call, q), dropout, scaling, softcap, s_aux)
            outputs.append(output.transpose(1, 2))
        return activations.cheap(lambda *parts: torch.cat(parts, 1), *outputs) if len(outputs) > 1 else outputs[0]

    # Each call has its own copy of the prefix's keys and values. Many copies are better made twice than kept.
    kept = torch.is_grad_enabled() and not (ordinary and query.is_cpu and activations.are_remade())
    if kept and sum(calls.totals) > MOST_COPIES * sum(calls.owns) and sdpa.can_recompute(query, dropout):
        return checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=bool(dropout)), None
    return attend(query, key, value), None


def _fused(q: Tensor, k: Tensor, v: Tensor, reach: Reach, call: Call, dropout: float, scale: float | None) -> Tensor:
    shared = len(call.keys) - call.own
    # Behind a short prefix, a few dummy queries make one segment square, and the causal kernel needs no mask.
    square = len(call.segments) == 1 and reach.is_causal(call.longest) and shared <= call.own
    bias = None if square else reach.bias(call, v)
    if square and shared:
        q = functional.pad(q, (0, 0, shared, 0))
    output = sdpa.attend(q, k, v, bias, dropout, square, scale, enable_gqa=q.shape[1] != k.shape[1])
    return output[:, :, shared:] if square and shared else output


def _spelt_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Soft-capped scores and attention sinks, which PyTorch's fused kernels can't express."""
    own, total = q.shape[2], k.shape[2]
    scores = q @ sdpa.ungrouped(k, q).transpose(2, 3) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + bias.to(scores.dtype)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(1, -1, 1, 1).expand(-1, -1, own, -1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., :total].to(v.dtype)
    return functional.dropout(weights, dropout) @ sdpa.ungrouped(v, q)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _reach)
