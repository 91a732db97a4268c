"""The one way to ask a model for answers."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from tunerhub.errors import UserError, cause
from tunerhub.forward import probe, sdpa
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.scorer import ForwardPath
from tunerhub.generation.choosing import Chooser
from tunerhub.generation.limits import Limits
from tunerhub.generation.packed import PackedBatcher
from tunerhub.generation.plain import PlainBatcher
from tunerhub.generation.samples import Prompt, Sample
from tunerhub.models import embeddings
from tunerhub.models.family import length_limit
from tunerhub.models.placement import is_out_of_memory

# For each sequence that may run, so many are read ahead. The plain path finds prompts of one length among them.
_READ_AHEAD = 4


class Sampler:
    """It keeps keys and values between samples, so it serves only as long as the weights stay as they are.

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
    ) -> None:
        """The model runs inside `call`, as in `Engine.call`. In `lockstep`, all ranks step together."""
        self.model, self.path, self.limits = model, path, limits
        self.length_limit = length_limit(model.config, tokenizer)
        self._call, self._lockstep = call, lockstep
        self._vocabulary = embeddings.size(model)
        self._unfinished: list[Sample] = []
        chooser = Chooser(model, tokenizer)
        may_pad = path.packed or model.config.is_encoder_decoder  # Padding would enter a recurrent state.
        self._plain = PlainBatcher(model, tokenizer, chooser, limits, may_pad, self._runs_alone)
        self._packed = PackedBatcher(model, path, chooser, limits) if path.packed and not lockstep else None

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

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
        sample.room = sample.decoding.max_new_tokens
        if self.length_limit:  # The last token is never read, so it needs no position.
            sample.room = min(sample.room, self.length_limit + 1 - len(sample.prompt.continued))
        batcher = self._packed if self._packed and not self._runs_alone(sample) else self._plain
        batcher.waiting.append(sample)
        self._unfinished.append(sample)

    def step(self) -> list[Sample]:
        """Go on by a token, or on the plain path by a batch. Returns the samples that have ended since the last.

        An error that it raises has failed the samples of that pass. The others can go on.
        """
        for batcher in (self._packed, self._plain):
            if batcher and (batcher.waiting or batcher.running):
                self._step(batcher)
        ended = [sample for sample in self._unfinished if sample.end]
        if ended:
            self._unfinished = [sample for sample in self._unfinished if sample not in ended]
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
            with torch.no_grad(), sdpa.steered():
                self._call(batcher.step)
        except BaseException as error:
            running, limits = batcher.running, batcher.limits
            may_retry = is_out_of_memory(error) and not self._lockstep
            batcher.restart(limits.halved() if may_retry and len(running) > 1 else limits)
            if not may_retry:
                for sample in running:
                    sample.fail(f"the model failed ({cause(error)}).")
                raise
            if len(running) == 1:
                running[0].fail(f"the device ran out of memory for this prompt of {len(running[0].tokens):,} tokens.")

    def _runs_alone(self, sample: Sample) -> bool:
        """Some models treat a long sequence differently, and all that is batched with it."""
        if self.path.unpadded:
            return True
        try:
            config = self.model.config.get_text_config()
            probe.check_length(config, len(sample.prompt.continued) + sample.room - 1, self.limits.pass_tokens)
        except Unsupported:
            return True
        return False
