"""Continuous batching: each pass gives every running sequence a token, and reads prompts with what room is left."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from tunerhub.data.packing import Index
from tunerhub.forward import linears
from tunerhub.forward.attention import Switch
from tunerhub.forward.replacing import replaced
from tunerhub.forward.scorer import ForwardPath
from tunerhub.generation import attention
from tunerhub.generation.attention import Layout, Span
from tunerhub.generation.cache import ROOT, PrefixCache
from tunerhub.generation.limits import Limits
from tunerhub.generation.samples import Sample
from tunerhub.models.placement import sent

Advance = Callable[[Sequence[Sample], Tensor], object]
"""Gives samples their next tokens, by their logits."""
# A sequence joins only if the cache has room for so many more tokens of each, or it would soon have to leave again.
HEADROOM = 32


class _Sequence:
    """A running sample, with the places of the tokens that are cached or in the next pass."""

    def __init__(self, sample: Sample, prefix: list[int]) -> None:
        self.sample = sample
        self.length = len(prefix)
        self._places: Index = np.array(prefix, np.int64)

    @property
    def places(self) -> Index:
        return self._places[: self.length]

    @property
    def unread(self) -> int:
        return len(self.sample.prompt.ids) + len(self.sample.ids) - self.length

    def read_on(self, cache: PrefixCache, most: int) -> list[int]:
        """Give the next tokens their places, and return them."""
        is_decoding = self.unread == 1 and self.sample.ids
        tokens = self.sample.ids[-1:] if is_decoding else self.sample.tokens[self.length : self.length + most]
        if self.length + len(tokens) > len(self._places):
            self._places = np.resize(self._places, 2 * (self.length + len(tokens)))
        for token in tokens:
            self._places[self.length] = cache.add(int(self._places[self.length - 1]) if self.length else ROOT, token)
            self.length += 1
        return tokens


class PackedBatcher:
    def __init__(self, model: Any, path: ForwardPath, advance: Advance, limits: Limits, longest: int) -> None:
        self.model, self.path, self._advance, self.longest = model, path, advance, longest
        self.waiting: deque[Sample] = deque()
        self.too_long: list[Sample] = []
        """Those that grew past `longest`, for someone else to finish."""
        self._running: list[_Sequence] = []
        self._attention = Switch(model, attention.NAME)
        self.restart(limits)

    @property
    def running(self) -> list[Sample]:
        return [sequence.sample for sequence in self._running]

    def restart(self, limits: Limits) -> None:
        """After a pass that didn't end, some places hold nothing. Samples keep their tokens, and are read again."""
        self.waiting.extendleft(reversed(self.running))
        self._running = []
        self.limits, self.cache = limits, PrefixCache(limits.cache_bytes)
        self._linears = linears.forwards(self.model.modules()) if self.path.saves_memory else {}

    def step(self) -> None:
        self._make_room()
        work = self._next_pass()
        if work:
            work.sort(key=lambda part: (len(part[1]), -part[0].length))
            sequences, tokens = zip(*work, strict=True)
            ready = [number for number, sequence in enumerate(sequences) if not sequence.unread]
            logits = self._logits(sequences, tokens, ready)
            self._advance([sequences[number].sample for number in ready], logits)
        self._make_room()

    def _make_room(self) -> None:
        """Those that have ended leave. If the cache is full, the newest wait until there is room."""
        for sequence in self._running[:]:
            is_too_long = sequence.length + sequence.unread > self.longest
            if sequence.sample.end or is_too_long:
                self._running.remove(sequence)
                self.cache.release(sequence.places.tolist())
            if is_too_long:
                self.too_long.append(sequence.sample)
        while len(self._running) > 1 and self.cache.used + len(self._running) > self.cache.most_tokens:
            newest = self._running.pop()
            self.cache.release(newest.places.tolist())
            self.waiting.appendleft(newest.sample)

    def _next_pass(self) -> list[tuple[_Sequence, list[int]]]:
        """In the order of arrival, so that the prefix which a newcomer finds is computed in this pass or before it."""
        work: list[tuple[_Sequence, list[int]]] = []
        room = self.limits.pass_tokens
        while room and (len(work) < len(self._running) or self._admit()):
            sequence = self._running[len(work)]
            tokens = sequence.read_on(self.cache, room)
            work.append((sequence, tokens))
            room -= len(tokens)
        return work

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].end:
            self.waiting.popleft()
        if not self.waiting or len(self._running) >= self.limits.sequences:
            return False
        tokens = self.waiting[0].tokens
        prefix = self.cache.take_prefix(tokens[:-1])  # The last token is computed anyway, for its logits.
        needed = len(tokens) - len(prefix) + HEADROOM * len(self._running)
        if self._running and self.cache.used + needed > self.cache.most_tokens:
            self.cache.release(prefix)
            return False
        self._running.append(_Sequence(self.waiting.popleft(), prefix))
        return True

    def _logits(self, sequences: Sequence[_Sequence], tokens: Sequence[list[int]], ready: list[int]) -> Tensor:
        """After the last token of each of the sequences whose numbers are in `ready`."""
        spans = [Span(sequence.places, len(new)) for sequence, new in zip(sequences, tokens, strict=True)]
        ids = np.concatenate(tokens)
        positions = np.concatenate([np.arange(len(span.places) - span.new, len(span.places)) for span in spans])
        # Without the mask of ones, transformers would read the positions as a packing of its own.
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": np.ones_like(ids)}
        lasts = np.cumsum([span.new for span in spans])[ready] - 1
        device = next(self.model.get_input_embeddings().parameters()).device
        with ExitStack() as stack:
            stack.enter_context(self._attention.installed())
            stack.enter_context(attention.laid_out(Layout(self.cache, spans, self.limits.keys_a_call)))
            stack.enter_context(replaced(self._linears))
            if self.path.head:  # An adapter on the head can't take no rows at all.
                stack.enter_context(_only_at(self.path.head.layer, lasts if ready else np.zeros(1, np.int64)))
            output = self.model(**{name: sent(row[None], device) for name, row in inputs.items()}, use_cache=False)
        return output.logits[0, : len(ready)] if self.path.head else output.logits[0, lasts]


@contextmanager
def _only_at(head: nn.Module, places: Index) -> Iterator[None]:
    def select(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
        return (arguments[0].index_select(1, sent(places, arguments[0].device)),)

    with head.register_forward_pre_hook(select, prepend=True):
        yield
