"""The probe again, with images: a path must give what the stock model does with its own processor's inputs."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunerhub import console
from tunerhub.data import packing
from tunerhub.data.examples import IGNORE, Example
from tunerhub.data.images import Image
from tunerhub.errors import RowError, UserError
from tunerhub.forward import attention, images, probe
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.images import Vision
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.models import parts
from tunerhub.models.placement import is_out_of_memory

_SIZES = (images.NARROW, (56, 280))
_ANSWER = " It shows patches of colour."
_TARGETS = 4


def choose_path(model: Any, vision: Vision, path: ForwardPath, mode: str, dtype: torch.dtype) -> ForwardPath:
    """As much of a path that is right for text as is right for images too. `mode` is train.packing."""
    trial = _ImageProbe(model, vision, dtype)
    path = replace(path, sees=True)
    if path.packed:
        with probe.or_plain("packed attention with images", mode):
            trial.check_packed(path)
            return path
        path = replace(path, packed=False, mixing=None)
    if not path.unpadded:
        problem = trial.problem(path, [trial.examples])
        if problem is None:
            return path
        console.note(f"each example gets a pass of its own, because the model's images can't be batched: {problem}.")
    path = replace(path, unpadded=True)
    problem = trial.problem(path, [[example] for example in trial.examples])
    if problem:
        raise UserError(
            f"tunerhub can't give images to a {type(parts.without_adapter(model)).__name__} as its own processor "
            f"does: {problem}."
        )
    return path


class _ImageProbe(probe.Probe):
    """Examples with images of two shapes, one of which they share."""

    def __init__(self, model: Any, vision: Vision, dtype: torch.dtype) -> None:
        self.model, self.vision, self.tolerance = model, vision, probe.tolerance(model, dtype)
        processor = vision.processor
        first, second = (images.made_up(processor, size, seed) for seed, size in enumerate(_SIZES))
        token = processor.token
        self._inputs: dict[Example, dict[str, Tensor]] = {}
        self._add(f"See: {token}{_ANSWER}", [first])
        try:
            self._add(f"See: {token} And then {token}{_ANSWER}", [second, first])
        except RowError:  # Its processor treats several images in another way, and such rows are refused.
            self._add(f"See: {token}{_ANSWER}", [second])
            self._add(f"See this: {token}{_ANSWER}", [first])
        self.examples = list(self._inputs)
        self._stock: dict[int, Tensor] = {}
        self._positions: list[Tensor | None] = []
        """What the language model was given, call after call."""

    def _add(self, text: str, shown: list[Image]) -> None:
        inputs = self.vision.processor.whole(text, shown)
        ids = inputs["input_ids"][0].numpy()
        labels = np.where(np.arange(len(ids)) < len(ids) - _TARGETS, IGNORE, ids)
        self._inputs[Example(ids, labels, images=self.vision.processor.placed(shown, ids.tolist()))] = inputs

    def problem(self, path: ForwardPath, passes: list[list[Example]]) -> str | None:
        try:
            for examples in passes:
                self.check_agreement(path, packing.rectangle(examples))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return probe.reason_for(error)
        return None

    def check_packed(self, path: ForwardPath) -> None:
        """Rounding to 16 bits could hide wrong positions or a wrong mask, so those are compared as they are."""
        batch = packing.tree(self.examples)
        decoder = parts.without_adapter(self.model).get_decoder()
        rules: list[attention.MaskRule] = []
        with decoder.register_forward_pre_hook(self._note_positions, with_kwargs=True), attention.noting_rules(rules):
            try:
                self.check_agreement(path, batch)
            finally:  # This is the better reason, if both hold.
                _check_causal(rules, batch.input_ids.size, self.model.device)
        *alone, packed = self._positions
        assert packed is not None
        for positions, segment in zip(alone, batch.segments, strict=True):
            length = len(segment.path)
            expected = torch.arange(length) if positions is None else positions[..., :length].cpu()
            if not (expected == packed.cpu()[..., segment.path]).all():
                raise Unsupported("it gives an image's tokens positions of its own")

    def _note_positions(self, module: Any, arguments: object, options: dict[str, Any]) -> None:
        self._positions.append(options.get("position_ids"))

    def _scorer(self, path: ForwardPath) -> Scorer:
        return Scorer(self.model, path, vision=self.vision)

    def _alone(self, example: Example) -> Tensor:
        if id(example) not in self._stock:
            inputs = {name: tensor.to(self.model.device) for name, tensor in self._inputs[example].items()}
            call = partial(self.model, **inputs, use_cache=False)
            takes_count = "logits_to_keep" in inspect.signature(parts.without_adapter(self.model).forward).parameters
            with Scorer(self.model, ForwardPath()).mode(training=False):
                output = call(logits_to_keep=_TARGETS + 1) if takes_count else call()
            self._stock[id(example)] = output.logits[0, -_TARGETS - 1 : -1].float()
        return self._stock[id(example)]


def _check_causal(rules: list[attention.MaskRule], length: int, device: torch.device) -> None:
    places = torch.arange(length - 1, device=device)
    zero = places.new_zeros(())
    if any(rule.rule(zero, zero, places, places + 1).any() for rule in rules):
        raise Unsupported("it attends both ways inside an image")
