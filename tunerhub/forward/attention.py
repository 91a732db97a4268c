"""Attention over a packed row, through transformers' attention interface.

Each example's new tokens are one segment, which attends to its own tokens and to the prefix it shares. The cost
follows the examples' own lengths, and no mask of the row's length squared exists.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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
from tunerhub.forward.calls import Call, CallPlan
from tunerhub.models import parts
from tunerhub.models.placement import sent

NAME = "tunerhub_packed"
MOST_COPIES = 3.5

_layout: ContextVar[Sequence[Segment]] = ContextVar("layout")
_read: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("read", default=lambda states: states)
_rules: ContextVar["list[MaskRule] | None"] = ContextVar("rules", default=None)


class Unsupported(Exception):
    """The model does something that the fast path doesn't reproduce."""


class MaskRule:
    """What the model passes to its layers in place of a mask: the layout, and the rule it would have built one by.

    The rule knows of a sliding window or of chunks even where the model doesn't tell the attention function.
    Being an argument of the layer, this also survives until gradient checkpointing runs the layer again.
    """

    def __init__(self, segments: Sequence[Segment], rule: Callable[..., Tensor], window: int | None) -> None:
        self.rule, self.window = rule, window
        self.slides = window is not None and _is_same(rule, sliding_window_causal_mask_function(window))
        """Whether the rule is a sliding window and no more. The size of a chunk comes as `window` too."""
        self.longest = max(len(segment.path) for segment in segments)
        self.plan = cache(partial(CallPlan, segments))
        self._biases: dict[tuple[Any, ...], Tensor] = {}

    def is_causal(self, length: int) -> bool:
        return self.window is None or length <= self.window

    def bias(self, call: Call, like: Tensor) -> Tensor:
        """The additive mask of a call. All layers share it."""
        key = (call, like.dtype, like.device)
        if key not in self._biases:
            keys, same_example = (sent(array, like.device) for array in call.positions_and_mask())
            queries = keys[-call.query_count :, None]
            zero = keys.new_zeros(())  # For the rule's batch and head.
            allowed = keys <= queries if self.is_causal(call.longest) else self.rule(zero, zero, queries, keys[None])
            self._biases[key] = like.new_zeros(same_example.shape).masked_fill_(~(allowed & same_example), -torch.inf)
        return self._biases[key]


def _is_same(first: object, second: object) -> bool:
    """Whether two rules are the same code around the same numbers. To try them out would wait for the device."""
    if isinstance(first, FunctionType) and isinstance(second, FunctionType):
        closures = [tuple(cell.cell_contents for cell in rule.__closure__ or ()) for rule in (first, second)]
        return first.__code__ is second.__code__ and _is_same(*closures)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return isinstance(first, int) and first == second


class Switch:
    """Puts packed attention in a model's place of its own, and takes it out again."""

    def __init__(self, model: Any, name: str = NAME) -> None:
        self._model, self._name = model, name
        self._configs: list[PreTrainedConfig] | None = None
        """Those that transformers' setter changed. It walks all the modules, which is too slow for every step."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """The block must include the backward pass. transformers has no public getter, or setter for one config."""
        before = [(config, config._attn_implementation) for config in self._configs or _configs_in(self._model)]
        try:
            if self._configs is None:
                self._model.set_attn_implementation(self._name)
                if self._model.config.get_text_config()._attn_implementation != self._name:
                    raise Unsupported("it does not use transformers' attention interface")
                in_towers = set(map(id, _tower_configs(self._model.config)))
                changed = [config for config, _ in before if config._attn_implementation == self._name]
                self._configs = [config for config in changed if id(config) not in in_towers]
                for config, implementation in before:
                    config._attn_implementation_internal = implementation
            for config in self._configs:
                config._attn_implementation_internal = self._name
            yield
        finally:
            for config, implementation in before:
                config._attn_implementation_internal = implementation


def _configs_in(model: Any) -> list[PreTrainedConfig]:
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    for config in configs:
        configs += [inner for key in config.sub_configs if (inner := getattr(config, key, None)) is not None]
    return configs


def _tower_configs(whole: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """A tower reads no packed row, and keeps its own attention."""
    for key in whole.sub_configs if parts.sees(whole) else ():
        inner = getattr(whole, key, None)
        if inner is not None and inner is not whole.get_text_config():
            yield inner
            yield from filter(None, (getattr(inner, name, None) for name in inner.sub_configs))


@contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def laid_out(segments: Sequence[Segment]) -> AbstractContextManager[None]:
    return holding(_layout, segments)


def reading(read: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """Layer after layer, keys, values and a mixer's inputs go through `read`, and the layer uses what it returns."""
    return holding(_read, read)


def read(states: Tensor) -> Tensor:
    return _read.get()(states)


def noting_rules(rules: list[MaskRule]) -> AbstractContextManager[None]:
    """Each rule that the model asks for a mask by is added to the list."""
    return holding(_rules, rules)


def _reach(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> MaskRule:
    if use_vmap:
        raise Unsupported("it lays a mask of its own over the causal one")
    rule, noted = MaskRule(_layout.get(), mask_function, local_size), _rules.get()
    if noted is not None:
        noted.append(rule)
    return rule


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
    mask_rule = attention_mask
    if not isinstance(mask_rule, MaskRule):
        raise Unsupported("it builds its own attention mask")
    for name, argument in others.items():
        if torch.is_tensor(argument) and name != "position_ids":
            raise Unsupported(f"its attention takes {name}")
    query = query.transpose(1, 2)
    key = read(key.transpose(1, 2))
    value = read(value.transpose(1, 2))
    is_fusable = softcap is None and s_aux is None
    suits_varlen = is_fusable and not dropout and (mask_rule.slides or mask_rule.is_causal(mask_rule.longest))
    uses_varlen = (
        suits_varlen and varlen.is_offered(query, value) and varlen.is_sound(query, key, value, mask_rule.slides)
    )
    plan = mask_rule.plan(merged=not uses_varlen)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = activations.cheap(plan.gather, key), activations.cheap(plan.gather, value)
        if uses_varlen:
            starts = plan.query_offsets(query.device), plan.key_offsets(query.device)
            longest = max(plan.query_counts), mask_rule.longest
            window = mask_rule.window if mask_rule.slides else None
            return varlen.attend(query[0], keys[0], values[0], starts, longest, scaling, window)[None]
        by_call = query.split(plan.query_counts, 1), keys.split(plan.key_counts, 1), values.split(plan.key_counts, 1)
        outputs = []
        for call, *states in zip(plan.calls, *by_call, strict=True):
            q, k, v = (part.transpose(1, 2) for part in states)
            if is_fusable:
                output = _fused(q, k, v, mask_rule, call, dropout, scaling)
            else:
                output = unfused(q, k, v, mask_rule.bias(call, q), dropout, scaling, softcap, s_aux)
            outputs.append(output.transpose(1, 2))
        return activations.cheap(lambda *pieces: torch.cat(pieces, 1), *outputs) if len(outputs) > 1 else outputs[0]

    # Each call has its own copy of the prefix's keys and values. Many copies are better made twice than kept.
    keeps_copies = torch.is_grad_enabled() and not (is_fusable and query.is_cpu and activations.are_remade())
    has_many_copies = sum(plan.key_counts) > MOST_COPIES * sum(plan.query_counts)
    if keeps_copies and has_many_copies and sdpa.can_recompute(query, dropout):
        return checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=bool(dropout)), None
    return attend(query, key, value), None


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask_rule: MaskRule, call: Call, dropout: float, scale: float | None
) -> Tensor:
    shared = len(call.keys) - call.query_count
    # Behind a short prefix, a few dummy queries make one segment square, and the causal kernel needs no mask.
    square = len(call.segments) == 1 and mask_rule.is_causal(call.longest) and shared <= call.query_count
    bias = None if square else mask_rule.bias(call, v)
    if square and shared:
        q = functional.pad(q, (0, 0, shared, 0))
    output = sdpa.attend(q, k, v, bias, dropout, square, scale, enable_gqa=q.shape[1] != k.shape[1])
    return output[:, :, shared:] if square and shared else output


def unfused(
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
    key_count = k.shape[2]
    scores = q @ sdpa.ungrouped(k, q).transpose(2, 3) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + bias.to(scores.dtype)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., :key_count].to(v.dtype)
    return functional.dropout(weights, dropout) @ sdpa.ungrouped(v, q)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _reach)
