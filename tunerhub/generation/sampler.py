"""The one way to ask a model for answers."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from tunerhub.errors import UserError, cause
from tunerhub.forward import image_probe, probe, sdpa
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.images import Vision
from tunerhub.forward.scorer import ForwardPath
from tunerhub.generation import proof
from tunerhub.generation.choosing import Chooser
from tunerhub.generation.limits import Limits
from tunerhub.generation.packed import PackedBatcher
from tunerhub.generation.plain import PlainBatcher
from tunerhub.generation.samples import Prompt, Sample
from tunerhub.models import embeddings, overflow
from tunerhub.models.family import length_limit
from tunerhub.models.placement import computed_in, is_out_of_memory

# For each sequence that may run, so many are read ahead. The plain path finds prompts of one length among them.
_READ_AHEAD = 4
# Smaller passes would save a lone prompt no memory to speak of.
_FEWEST_PASS_TOKENS = 32


class Sampler:
    """It keeps keys and values between samples, so it must be reset when the weights change.

    One thread uses it. Others may call `check`, and cancel a sample.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        path: ForwardPath,
        limits: Limits,
        call: Callable[[Callable[[], None]], None],
        lockstep: bool = False,
        vision: Vision | None = None,
    ) -> None:
        """The model runs inside `call`, as in `Engine.call`. In `lockstep`, all ranks step together."""
        if path.mixing:  # The cache holds keys and values, but no mixer's state.
            path = replace(path, packed=False, mixing=None)
        self.model, self.path, self.limits = model, path, limits
        self.length_limit = length_limit(model.config, tokenizer)
        self._call, self._lockstep, self._vision = call, lockstep, vision
        self._image_path = path if path.sees else None
        self._vocabulary = embeddings.size(model)
        self._unfinished: list[Sample] = []
        chooser = Chooser(model, tokenizer)
        may_pad = path.packed or model.config.is_encoder_decoder  # Padding would enter a recurrent state.
        self._plain = PlainBatcher(model, tokenizer, chooser, limits, may_pad, self._runs_alone, vision)
        self._longest_batched = _longest_batched(model, limits)
        self._packed = None
        if path.packed and not lockstep and min(self._longest_batched, self.length_limit or 2**30) >= proof.LONGEST:
            text = [token % self._vocabulary for token in tokenizer(overflow.SAMPLE)["input_ids"]]
            with probe.or_plain("cached attention", "auto"):
                self._run(partial(proof.check, model, path, limits, text))
                self._packed = PackedBatcher(model, path, chooser.advance, limits, self._longest_batched)

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    def reset(self, limits: Limits) -> None:
        """While it is idle: let go of the keys and values, after which the weights may change."""
        self.limits = limits
        for batcher in (self._packed, self._plain):
            if batcher:
                batcher.restart(limits)
                batcher.waiting.clear()

    def check(self, prompt: Prompt) -> None:
        """Refuse a prompt that the model can't answer."""
        if not len(prompt.ids):
            raise UserError("the prompt is empty.")
        if self.length_limit and len(prompt.continued) > self.length_limit:
            raise UserError(
                f"the prompt has {len(prompt.ids):,} tokens, but the model was made for {self.length_limit:,}."
            )
        for token in (min(prompt.ids), max(prompt.ids)):
            if not 0 <= token < self._vocabulary:
                raise UserError(f"the prompt has the token {token}, but the model has only {self._vocabulary:,}.")

    def add(self, sample: Sample) -> None:
        self.check(sample.prompt)
        if sample.prompt.images and not self._image_path:
            self._run(self._try_images)
        sample.room = sample.decoding.max_new_tokens
        if self.length_limit:  # The last token is never read, so it needs no position.
            sample.room = min(sample.room, self.length_limit + 1 - len(sample.prompt.continued))
        # The cache knows a prefix by its ids, which don't tell one image from another.
        packed = None if sample.prompt.images else self._packed
        batcher = packed if packed and len(sample.prompt.ids) <= packed.longest else self._plain
        batcher.waiting.append(sample)
        self._unfinished.append(sample)

    def step(self) -> list[Sample]:
        """Go on by a token, or on the plain path by a batch. Returns the samples that have ended since the last.

        An error that it raises has failed the samples of that pass. The others can go on.
        """
        for batcher in (self._packed, self._plain):
            if batcher and (batcher.waiting or batcher.running):
                self._step(batcher)
        while self._packed and self._packed.too_long:
            self._plain.waiting.append(self._packed.too_long.pop())
        ended = [sample for sample in self._unfinished if sample.end]
        if ended:
            self._unfinished = [sample for sample in self._unfinished if sample not in ended]
        if self._packed and self._packed.limits != self.limits and not self.is_busy:
            self._packed.restart(self.limits)  # The shortage of memory may have passed.
        return ended

    def as_completed(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Each sample once it has ended, which may be in an error. They are taken only as there is room for them."""
        remaining = iter(samples)
        try:
            while True:
                wanted = max(0, _READ_AHEAD * self.limits.sequences - len(self._unfinished))
                taken = list(islice(remaining, wanted))
                if not (taken or self.is_busy):
                    return
                for sample in taken:
                    try:
                        self.add(sample)
                    except UserError as error:
                        sample.fail(str(error))
                        yield sample
                yield from self.step()
        finally:
            for sample in self._unfinished:
                sample.cancel()
            self._unfinished = []

    def _step(self, batcher: PackedBatcher | PlainBatcher) -> None:
        try:
            self._run(batcher.step)
        except BaseException as error:
            running, limits = batcher.running, batcher.limits
            if self._lockstep or not is_out_of_memory(error):
                batcher.restart(limits)
                for sample in running:
                    sample.fail(f"the model failed ({cause(error)}).")
                raise
            if len(running) > 1 or (batcher is self._packed and limits.pass_tokens > _FEWEST_PASS_TOKENS):
                batcher.restart(limits.halved())
                return
            batcher.restart(self.limits)  # The others were not the cause.
            for sample in running:
                sample.fail(f"the device ran out of memory for this prompt of {len(sample.tokens):,} tokens.")

    def _run(self, work: Callable[[], None]) -> None:
        with torch.no_grad(), sdpa.steered():
            self._call(work)

    def _try_images(self) -> None:
        if self._vision is None:
            raise UserError("the prompt has images, but the model is not ready for any.")
        dtype = computed_in(self.model.device)
        padded = replace(self.path, packed=False)
        self._image_path = image_probe.choose_path(self.model, self._vision, padded, "auto", dtype)

    def _runs_alone(self, sample: Sample) -> bool:
        path = self._image_path if sample.prompt.images and self._image_path else self.path
        return path.unpadded or len(sample.prompt.continued) + sample.room - 1 > self._longest_batched


def _longest_batched(model: Any, limits: Limits) -> int:
    """Some models treat a longer sequence differently, and all that is batched with it."""

    def is_refused(length: int) -> bool:
        try:
            probe.check_length(model.config.get_text_config(), length, limits.pass_tokens)
        except Unsupported:
            return True
        return False

    return bisect_left(range(1, 2**30), True, key=is_refused)
