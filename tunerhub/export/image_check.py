"""The check of an export that was trained on images, which also asks it about one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tunerhub.data import photos
from tunerhub.export import prompting
from tunerhub.export.check import Behaviour, Probe
from tunerhub.forward.images import NARROW, made_up
from tunerhub.models import processor_files
from tunerhub.models.placement import Placement, autocast
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.pictures import PLACEHOLDER
from tunerhub.preprocessors.renderer import on_date

_QUESTION = "What does this show?"


class ImageProbe(Probe):
    """The files are given the image as a user would give it: through their own processor and its template."""

    def __init__(self, preprocessor: Preprocessor, limit: int | None, placement: Placement) -> None:
        super().__init__(preprocessor, limit, placement)
        assert isinstance(preprocessor, Chat) and preprocessor.processor
        self.processor = processor = preprocessor.processor
        photo = photos.decode(made_up(processor, NARROW, seed=0).read())
        self.photo = photos.within(photo, processor.max_pixels or photos.MAX_PIXELS)
        asked = Conversation([{"role": "user", "content": PLACEHOLDER + _QUESTION, "images": [self.photo]}])
        self.encoder = preprocessor.encoder_for(asked)
        self.prompt = self.encoder.prompt_of(asked)
        self.inputs = processor.whole(self.encoder.renderer.render(asked.messages, prompt=True), self.prompt.images)

    def of_trained(self, model: Any) -> Behaviour:
        return self._with_prompt(super().of_trained(model))

    def of_files(self, folder: Path, model: Any) -> Behaviour:
        if hasattr(transformers, type(self.processor.stock).__name__):  # Or it is a plugin's.
            saved = processor_files.load(folder, model.config, prompting.saved_tokenizer(folder, self.preprocessor))
            content = [{"type": "image", "image": self.photo}, {"type": "text", "text": _QUESTION}]
            template = saved.chat_template if isinstance(saved.chat_template, str) else saved.chat_template["default"]
            self.inputs = saved.apply_chat_template(
                [{"role": "user", "content": content}],
                on_date(template, self.encoder.date),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        return self._with_prompt(super().of_files(folder, model))

    @torch.no_grad()
    def logits(self, model: Any) -> Tensor:
        inputs = {name: tensor.to(model.device) for name, tensor in self.inputs.items()}
        with autocast(self.placement.device, self.placement.dtype):
            logits = model(**inputs, use_cache=False).logits[0, self.prompt.images[0].end :].float().cpu()
        return torch.cat([super().logits(model), logits[:, : len(self.preprocessor.tokenizer)]])

    def _with_prompt(self, behaviour: Behaviour) -> Behaviour:
        return replace(behaviour, prompts=[*behaviour.prompts, self.inputs["input_ids"][0].tolist()])
