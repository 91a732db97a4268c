"""Attention of a packed row's new tokens to the cached ones, through transformers' attention interface."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tunerhub.data.packing import Index
from tunerhub.forward import sdpa
from tunerhub.forward.attention import holding, unfused
from tunerhub.generation.cache import PrefixCache
from tunerhub.models.placement import sent

NAME = "tunerhub_cached"
Rule = Callable[..., Tensor]


class Span(NamedTuple):
    """A sequence's part in a pass."""

    places: Index
    """Of all its tokens so far."""
    new: int
    """How many of the last of those the pass computes."""


class Block:
    """Neighbours in the row with equally many new tokens, which share a call of the kernel."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.shape = len(spans), spans[0].new
        self.lengths = np.array([len(span.places) for span in spans])
        # Padding repeats a sequence's own tokens. It is hidden, but another's NaN would still get through.
        self.places = np.stack([np.resize(span.places, self.lengths.max()) for span in spans])
        self._places_on = cache(partial(sent, self.places.ravel()))
        self._biases: dict[tuple[object, ...], Tensor] = {}

    def gather(self, states: Tensor, buffer: Tensor) -> Tensor:
        """Sequences by heads by tokens by width."""
        rows = torch.index_select(states, 0, self._places_on(states.device), out=buffer[: self.places.size])
        return rows.unflatten(0, self.places.shape).transpose(1, 2)

    def bias(self, rule: Rule, like: Tensor) -> Tensor:
        """The additive mask, which all layers with this rule share."""
        key = (rule, like.dtype, like.device)
        if key not in self._biases:
            keys = torch.arange(self.places.shape[1], device=like.device)
            queries = sent(self.lengths[:, None] + np.arange(-self.shape[1], 0), like.device)[:, None, :, None]
            zero = keys.new_zeros(())  # For the rule's batch and head.
            allowed = (keys <= queries) & rule(zero, zero, queries, keys)
            self._biases[key] = like.new_zeros(allowed.shape).masked_fill_(~allowed, -torch.inf)
        return self._biases[key]


class Layout:
    """One pass. All new keys are stored before any is read, so a sequence may follow a prefix of the same pass."""

    def __init__(self, stored: PrefixCache, spans: Sequence[Span], keys_a_call: int) -> None:
        """Spans of one new token come first, longest first."""
        self.blocks = [Block(group) for group in _groups(spans, keys_a_call)]
        self.query_counts = [math.prod(block.shape) for block in self.blocks]
        self._stored, self._numbers = stored, count()
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._new_on = cache(partial(sent, np.concatenate([span.places[-span.new :] for span in spans])))

    def store(self, states: Tensor) -> Tensor:
        """Takes a layer's new keys or values as transformers shapes them, and gives all of them, by place."""
        return self._stored.write(next(self._numbers), self._new_on(states.device), states[0].transpose(0, 1))

    def buffer(self, role: str, states: Tensor) -> Tensor:
        """Where each block gathers, in every layer. On a CPU, fresh memory would cost more than the attention."""
        key = (role, states.shape[1:], states.dtype, states.device)
        if key not in self._buffers:
            rows = max(block.places.size for block in self.blocks)
            self._buffers[key] = states.new_empty((rows, *states.shape[1:]))
        return self._buffers[key]


def _groups(spans: Sequence[Span], keys_a_call: int) -> list[list[Span]]:
    groups: list[list[Span]] = []
    for span in spans:
        group = groups[-1] if groups else []
        if group and span.new == group[0].new == 1 and (len(group) + 1) * len(group[0].places) <= keys_a_call:
            group.append(span)
        else:
            groups.append([span])
    return groups


_layout: ContextVar[Layout] = ContextVar("layout")


def laid_out(layout: Layout) -> AbstractContextManager[None]:
    return holding(_layout, layout)


class _Mask(NamedTuple):
    """What the model passes to its layers in place of a mask. The rule knows of a sliding window or of chunks."""

    rule: Rule


def _mask(mask_function: Rule, **_: Any) -> _Mask:
    return _Mask(mask_function)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """For models that the probe has passed for the packed path, which has seen to any other argument."""
    layout = _layout.get()
    keys, values = layout.store(key.to(value.dtype)), layout.store(value)
    queries = query[0].transpose(0, 1).to(value.dtype).split(layout.query_counts)
    key_buffer, value_buffer = layout.buffer("keys", keys), layout.buffer("values", values)
    outputs = []
    for block, own in zip(layout.blocks, queries, strict=True):
        q = own.unflatten(0, block.shape).transpose(1, 2)
        k, v = block.gather(keys, key_buffer), block.gather(values, value_buffer)
        bias = block.bias(attention_mask.rule, value)
        if softcap is not None or s_aux is not None:
            output = unfused(q, k, v, bias, 0.0, scaling, softcap, s_aux)
        elif q.shape[2] == 1:  # The heads of a group stand in for queries, so that their keys are read once.
            output = sdpa.attend(q.reshape(*k.shape[:2], -1, q.shape[3]), k, v, bias, scale=scaling)
            output = output.reshape(*q.shape[:3], -1)
        else:
            output = sdpa.attend(q, k, v, bias, scale=scaling, enable_gqa=q.shape[1] != k.shape[1])
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
