"""Batches for transformers' own `generate`, for what can't take the packed path. A batch runs to its end in a step."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from tunerhub.forward import images
from tunerhub.forward.images import Vision
from tunerhub.generation.choosing import Chooser
from tunerhub.generation.limits import Limits
from tunerhub.generation.samples import Sample
from tunerhub.generation.stopping import stop_ids

# All that is taken from a model's generation config. None of it changes which token is chosen.
_MODELS_OWN = (
    *("bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "transformers_version", "_from_model_config"),
)
# A batch's prompts and answers together. Its cache takes far less than a pass does for as many tokens.
_TOKENS_PER_PASS_TOKEN = 16
# A batch's images go through the tower together.
_PIXEL_VALUES_PER_PASS_TOKEN = 2**14


class PlainBatcher:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        chooser: Chooser,
        limits: Limits,
        may_pad: bool,
        runs_alone: Callable[[Sample], bool],
        vision: Vision | None = None,
    ) -> None:
        self._vision = vision
        self.model, self.chooser, self.limits = model, chooser, limits
        self._may_pad, self._runs_alone = may_pad, runs_alone
        self._pad = next((token for token in (tokenizer.pad_token_id, *stop_ids(model)) if token is not None), 0)
        self.waiting: deque[Sample] = deque()
        self.running: list[Sample] = []

    def restart(self, limits: Limits) -> None:
        self.waiting.extendleft(reversed(self.running))
        self.running, self.limits = [], limits

    def step(self) -> None:
        self.waiting = deque(sample for sample in self.waiting if not sample.end)
        if self.waiting:
            self.running = self._batch_around(self.waiting[0])
            self.waiting = deque(sample for sample in self.waiting if sample not in self.running)
            self._generate(self.running)
            self.running = []

    def _batch_around(self, first: Sample) -> list[Sample]:
        """The samples that are nearest in length, among those that neither change its answer nor cut it short."""
        if self._runs_alone(first):
            return [first]
        alike = [other for other in self.waiting if self._kind(other) == self._kind(first)]
        alike.sort(key=lambda other: abs(_length(other) - _length(first)))
        batch: list[Sample] = []
        longest = pixel_values = 0
        for sample in alike[: self.limits.sequences]:
            longest = max(longest, len(sample.prompt.ids) + sample.room)
            pixel_values += sum(image.pixel_values for image in sample.prompt.images)
            shares = (len(batch) + 1) * longest / _TOKENS_PER_PASS_TOKEN, pixel_values / _PIXEL_VALUES_PER_PASS_TOKEN
            if batch and max(shares) > self.limits.pass_tokens:
                break
            batch.append(sample)
        return batch

    def _kind(self, sample: Sample) -> tuple[object, ...]:
        fixed_length = None if self._may_pad else _length(sample)
        return self._runs_alone(sample), sample.room, len(sample.ids), len(sample.prompt.decoder), fixed_length

    def _generate(self, batch: list[Sample]) -> None:
        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            tokens = self.chooser.advance(batch, logits)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        def have_ended(ids: Tensor, logits: Tensor, **_: Any) -> Tensor:
            return torch.tensor([sample.end is not None for sample in batch], device=ids.device)

        # Or `generate` would take penalties, bans and stop strings from the model's config.
        options: dict[str, Any] = {key: None for key in GenerationConfig().to_dict() if key not in _MODELS_OWN}
        options |= {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
        options |= {"max_new_tokens": batch[0].room - len(batch[0].ids), "pad_token_id": self._pad}
        inputs = {name: tensor.to(self.model.device) for name, tensor in self._inputs(batch).items()}
        with self._showing_images(batch, inputs["input_ids"].shape[1]) as for_images:
            self.model.generate(
                **inputs,
                **for_images,
                **options,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([have_ended]),
            )
        for sample in batch:
            sample.fail("the model's own `generate` returned before the answer had ended.")

    @contextmanager
    def _showing_images(self, batch: list[Sample], width: int) -> Iterator[dict[str, Tensor]]:
        if self._vision is None:
            yield {}
            return
        starts = [(number + 1) * width - len(sample.tokens) for number, sample in enumerate(batch)]
        rows = zip(starts, batch, strict=True)
        placed = [(start + image.start, image) for start, sample in rows for image in sample.prompt.images]
        shown = self._vision.for_rows(placed, (len(batch), width), shares=not self._runs_alone(batch[0]))
        with self._vision.installed() if placed else nullcontext(), images.showing(shown):
            yield shown.inputs

    def _inputs(self, batch: list[Sample]) -> dict[str, Tensor]:
        has_encoder = bool(batch[0].prompt.decoder)
        rows = [sample.prompt.ids if has_encoder else sample.tokens for sample in batch]
        width = max(map(len, rows))
        ids = torch.full((len(rows), width), self._pad)
        mask = torch.zeros_like(ids)
        for number, row in enumerate(rows):
            columns = slice(len(row)) if has_encoder else slice(width - len(row), width)
            ids[number, columns] = torch.tensor(row)
            mask[number, columns] = 1
        inputs = {"input_ids": ids, "attention_mask": mask}
        if has_encoder:
            inputs["decoder_input_ids"] = torch.tensor([sample.tokens for sample in batch])
        return inputs


def _length(sample: Sample) -> int:
    return len(sample.prompt.ids)
