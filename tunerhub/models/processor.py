"""A model's own processor, asked about one image at a time, so that examples can be cached, cut and packed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunerhub import libraries
from tunerhub.data import images, photos
from tunerhub.data.examples import Ids
from tunerhub.data.images import Image
from tunerhub.errors import RowError, RunError, cause
from tunerhub.models import processor_files

_MOST_SIZES = 512
_TEXT_INPUTS = ("input_ids", "attention_mask")


@dataclass(frozen=True)
class Expansion:
    """What takes the place of an image's one token. It depends only on the image's size."""

    text: str
    ids: Ids
    """From the first of the text's special tokens to the last. What is around those may merge with a row's text."""
    by_token: Mapping[str, NDArray[np.int64]]
    """The model's other inputs that have a value for each of those ids, and 0 for text."""
    pixel_values: int


@dataclass(frozen=True)
class Processed:
    expansion: Expansion
    tensors: Mapping[str, Tensor]
    """The pixels and all else that describes the image, as for a batch of one."""


class Processor:
    """It is loaded when the first image comes, so a run on text never needs it."""

    def __init__(self, load: Callable[[], Any], files: Mapping[str, bytes], max_pixels: int | None) -> None:
        self._load, self._files, self.max_pixels = load, files, max_pixels
        self._expansions: dict[tuple[int, int], Expansion] = {}

    @cached_property
    def stock(self) -> Any:
        processor = self._load()
        size = self.max_pixels and processor_files.bounded_size(processor.image_processor, self.max_pixels)
        if size:
            processor.image_processor.size = type(processor.image_processor.size)(**size)
        return processor

    @property
    def token(self) -> str:
        """What a chat template writes for an image."""
        token = getattr(self.stock, "image_token", None)
        if token is None:
            raise RowError(f"the model's {type(self.stock).__name__} has no token that stands for an image in a text")
        return str(token)

    def cache_key(self) -> object:
        code = [Path(file).read_bytes() for file in (__file__, processor_files.__file__)]
        versions = list(map(libraries.version, ("pillow", "torchvision")))
        return list(map(images.digest_of, [*self._files.values(), *code])), self.max_pixels, versions

    def files_to_save(self) -> Mapping[str, bytes]:
        size = self._bounded_size
        return processor_files.with_size(self._files, size) if size else self._files

    def expansion(self, image: Image) -> Expansion:
        size = image.width, image.height
        expansion = self._expansions.get(size)
        if expansion is None:
            if len(self._expansions) >= _MOST_SIZES:
                self._expansions.clear()
            expansion = self._expansions[size] = self._process(photos.decode(image.read())).expansion
        return expansion

    def expanded(self, text: str, given: Sequence[Image]) -> str:
        """The text with each image's token expanded. It may end before the last of the images."""
        first, *others = text.split(self.token)
        return first + "".join(self.expansion(image).text + rest for image, rest in zip(given, others, strict=False))

    def placed(self, given: Sequence[Image], ids: Sequence[int]) -> tuple[Image, ...]:
        """The images, with their places among the ids of an expanded text."""
        expansions = list(map(self.expansion, given))
        sized = [replace(image, pixel_values=own.pixel_values) for image, own in zip(given, expansions, strict=True)]
        return images.located(sized, [own.ids for own in expansions], np.asarray(ids, np.int32))

    def process(self, image: Image) -> Processed:
        """Any thread may call it."""
        processed = self._process(photos.decode(image.read()))
        if len(processed.expansion.ids) != image.tokens:
            raise RunError(
                f"the model's processor gives {len(processed.expansion.ids):,} tokens for an image that had "
                f"{image.tokens:,} when its row was encoded."
            )
        return processed

    def whole(self, text: str, given: Sequence[Image]) -> dict[str, Tensor]:
        """The inputs for a text and all its images, as the processor's `apply_chat_template` asks for them."""
        start = self.stock.tokenizer.bos_token
        options = {"add_special_tokens": False} if start and text.startswith(start) else {}
        return self._call(text, [photos.decode(image.read()) for image in given], options)

    def check(self, text: str, ids: Sequence[int], placed: Sequence[Image]) -> None:
        """Refuse a processor that treats a whole text otherwise than its images one by one."""
        inputs = self.whole(text, placed)
        ours = by_token([(image.start, self.expansion(image)) for image in placed], (1, len(ids)))
        ours["input_ids"] = np.array([ids])
        for name, values in ours.items():
            if name not in inputs or not np.array_equal(inputs[name], values):
                raise RowError(
                    f"the model's {type(self.stock).__name__} gives this row other {name} than it gives the row's "
                    "images one at a time, which is how tunerhub asks it"
                )

    @cached_property
    def _bounded_size(self) -> dict[str, int] | None:
        return processor_files.bounded_size(self.stock.image_processor, self.max_pixels) if self.max_pixels else None

    @cached_property
    def _special_ids(self) -> list[int]:
        return [index for token, index in self.stock.tokenizer.get_added_vocab().items() if token.strip()]

    def _process(self, photo: PIL.Image.Image) -> Processed:
        inputs = self._call(self.token, [photo], {"add_special_tokens": False})
        ids = inputs["input_ids"]
        special = np.flatnonzero(np.isin(ids[0], self._special_ids))
        if not len(special):
            raise RowError(f"the model's processor gives an image of {photo.width} × {photo.height} no tokens")
        own = slice(special[0], special[-1] + 1)
        others = {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}
        for_tokens = {name: value[0, own].numpy() for name, value in others.items() if name.endswith("type_ids")}
        tensors = {name: value for name, value in others.items() if name not in for_tokens}
        text = self.stock.tokenizer.decode(ids[0], clean_up_tokenization_spaces=False)
        pixel_values = sum(value.numel() for value in tensors.values() if value.is_floating_point())
        return Processed(Expansion(text, ids[0, own].numpy().astype(np.int32), for_tokens, pixel_values), tensors)

    def _call(self, text: str, given: list[PIL.Image.Image], options: Mapping[str, Any]) -> dict[str, Tensor]:
        stock = self.stock
        if self.max_pixels and not self._bounded_size:
            given = [photos.within(photo, self.max_pixels) for photo in given]
        try:
            inputs = stock(text=[text], images=[given], return_tensors="pt", **options)
            return {name: torch.as_tensor(value) for name, value in inputs.items()}
        except Exception as error:  # Such as for an image that is too narrow.
            sizes = ", ".join(f"{photo.width} × {photo.height}" for photo in given)
            raise RowError(f"the model's processor refuses an image of {sizes} pixels ({cause(error)})") from error


def by_token(placed: Sequence[tuple[int, Expansion]], shape: tuple[int, ...]) -> dict[str, NDArray[np.int64]]:
    """The inputs that have a value for each token, from each image's flat position among ids of this shape."""
    inputs: dict[str, NDArray[np.int64]] = {}
    for start, expansion in placed:
        for name, values in expansion.by_token.items():
            inputs.setdefault(name, np.zeros(shape, np.int64)).flat[start : start + len(values)] = values
    return inputs
