"""Giving a pass its images. The tower runs before the model does, and once for each different image."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property, wraps
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.nn import functional

from tunerhub.data import images, photos
from tunerhub.data.images import Embedded, Image
from tunerhub.data.packing import Batch
from tunerhub.distributed import ranks
from tunerhub.forward.attention import Unsupported, holding
from tunerhub.models import parts
from tunerhub.models.pixels import PixelLoader
from tunerhub.models.placement import sent
from tunerhub.models.processor import Processed, Processor, by_token

NARROW = (224, 56)
"""A size of which a processor that cuts images into tiles makes few."""

_features: ContextVar[Any] = ContextVar("features", default=None)


class Shown(NamedTuple):
    """What images add to one call of a model."""

    inputs: dict[str, Tensor]
    features: Any = None
    """What the model's `get_image_features` is to return."""
    idle: Tensor | None = None
    """A zero to add to the loss, if this rank ran a tower that trains only because other ranks did."""


class Vision:
    def __init__(
        self, model: Any, processor: Processor, splits_weights: bool = False, sums_each_pass: bool = False
    ) -> None:
        """The last two say what the engine does over the ranks."""
        stock = parts.without_adapter(model)
        self.processor = processor
        self.loader = PixelLoader(processor)
        self._model = stock
        self._owner = stock.base_model if hasattr(stock.base_model, "get_image_features") else stock
        self._tower: Any = getattr(self._owner, "get_image_features", None)
        self.trains = parts.any_trains(parts.vision_modules(stock))
        # All ranks gather the tower's weights at once, and sum its gradients so.
        self._in_step = splits_weights or (sums_each_pass and self.trains)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Surrounds any number of passes. transformers' own argument for ready features is only in later releases."""

        @wraps(self._tower)
        def get_image_features(*arguments: Any, **options: Any) -> Any:
            ready = _features.get()
            return self._tower(*arguments, **options) if ready is None else ready

        before = vars(self._owner).get("get_image_features")
        self._owner.get_image_features = get_image_features
        try:
            yield
        finally:
            del self._owner.get_image_features
            if before:
                self._owner.get_image_features = before

    def for_batch(self, batch: Batch, shares: bool) -> Shown:
        processed = self._processed(batch.images)
        shown = self._shown(batch.images, processed, batch.input_ids.shape, shares)
        if batch.images and batch.segments and hasattr(self._owner, "get_rope_index"):
            shown.inputs["position_ids"] = self._positions(batch, processed).to(self._device)
        return shown

    def for_rows(self, placed: Sequence[tuple[int, Image]], shape: tuple[int, ...], shares: bool) -> Shown:
        """`placed` is as in `Batch.images`, for ids of this shape."""
        self.loader.expect(image for _, image in placed)
        return self._shown(placed, self._processed(placed), shape, shares)

    def run_idle(self) -> Tensor | None:
        """Run the tower on a made-up image. If it trains, returns a zero through which its weights get gradients."""
        features = self._run_tower(self._on_device([self._stand_in]))
        tensors = [tensor for name in _read_fields(features) for tensor in _tensors_in(features[name])]
        zeros = [tensor.float().mul(0).sum().to(self._device) for tensor in tensors if tensor.requires_grad]
        return torch.stack(zeros).sum() if zeros else None

    @cached_property
    def _stand_in(self) -> Processed:
        return self.processor.process(made_up(self.processor, NARROW, seed=0))

    @property
    def _device(self) -> torch.device:
        return next(self._model.get_input_embeddings().parameters()).device

    def _processed(self, placed: Sequence[tuple[int, Image]]) -> dict[str, Processed]:
        different = {image.digest: image for _, image in placed}
        return {digest: self.loader.take(image) for digest, image in different.items()}

    def _shown(
        self, placed: Sequence[tuple[int, Image]], processed: dict[str, Processed], shape: tuple[int, ...], shares: bool
    ) -> Shown:
        any_rank_has_images = self._in_step and any(ranks.gather(bool(placed)))
        if not placed:
            return Shown({}, idle=self.run_idle() if any_rank_has_images else None)
        every = [processed[image.digest] for _, image in placed]
        inputs = self._on_device(every)
        if shares and len(processed) < len(every):
            order = list(map(list(processed).index, (image.digest for _, image in placed)))
            different = list(processed.values())
            features = _repeated(self._run_tower(self._on_device(different)), order, self._feature_counts(different))
        else:
            features = self._run_tower(inputs)
        for_tokens = by_token([(start, processed[image.digest].expansion) for start, image in placed], shape)
        return Shown(inputs | {name: sent(values, self._device) for name, values in for_tokens.items()}, features)

    def _on_device(self, processed: Sequence[Processed]) -> dict[str, Tensor]:
        return {name: tensor.to(self._device) for name, tensor in _collated(processed).items()}

    def _run_tower(self, inputs: Mapping[str, Tensor]) -> Any:
        if self._tower is None:
            raise Unsupported("it has no get_image_features")
        with torch.set_grad_enabled(self.trains and torch.is_grad_enabled()):
            return self._tower(**_accepted(self._tower, inputs), return_dict=True)

    def _feature_counts(self, processed: Sequence[Processed]) -> list[int]:
        token = self._model.config.image_token_id
        return [int(np.count_nonzero(each.expansion.ids == token)) for each in processed]

    def _positions(self, batch: Batch, processed: Mapping[str, Processed]) -> Tensor:
        """A model with positions in several dimensions gives them for each sequence alone."""
        pieces = []
        for (shared, path), sequence in zip(batch.segments, batch.sequences, strict=True):
            own = images.before(sequence.images, len(path))
            positions = torch.arange(len(path))[None, None]
            if own:
                ids = sequence.input_ids[None, : len(path)]
                arrays = by_token([(image.start, processed[image.digest].expansion) for image in own], ids.shape)
                inputs = {name: torch.tensor(array).long() for name, array in (arrays | {"input_ids": ids}).items()}
                described = _collated([processed[image.digest] for image in own], only_integers=True)
                positions, _ = self._owner.get_rope_index(**_accepted(self._owner.get_rope_index, inputs | described))
            pieces.append(positions[..., shared:])
        dimensions = max(map(len, pieces))
        return torch.cat([piece.expand(dimensions, -1, -1) for piece in pieces], -1)


def showing(shown: Shown) -> AbstractContextManager[None]:
    """Surrounds the call of the model."""
    return holding(_features, shown.features)


def made_up(processor: Processor, size: tuple[int, int], seed: int) -> Image:
    """Patches of colour, for a trial."""
    colours = np.random.RandomState(seed).randint(0, 256, (4, 4, 3), np.uint8)
    data = photos.as_file(PIL.Image.fromarray(colours).resize(size))
    image = Image(Embedded(data), images.digest_of(data), *size)
    [placed] = processor.placed([image], processor.expansion(image).ids.tolist())
    return placed


def _collated(processed: Sequence[Processed], only_integers: bool = False) -> dict[str, Tensor]:
    """As processors batch them: one after another, with zeros where one has fewer tiles or pixels than another."""
    collated = {}
    for name, first in processed[0].tensors.items():
        if only_integers and (first.is_floating_point() or first.ndim > 2):
            continue
        tensors = [each.tensors[name] for each in processed]
        largest = np.max([tensor.shape for tensor in tensors], axis=0)
        paddings = ((largest - tensor.shape)[:0:-1] for tensor in tensors)
        padded = [
            functional.pad(tensor, [int(side) for after in padding for side in (0, after)]) if padding.any() else tensor
            for tensor, padding in zip(tensors, paddings, strict=True)
        ]
        collated[name] = torch.cat(padded) if len(padded) > 1 else first
    return collated


def _accepted(function: Callable[..., Any], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    parameters = inspect.signature(function).parameters
    return {name: tensor for name, tensor in inputs.items() if name in parameters}


def _read_fields(features: Any) -> list[str]:
    """Those of a tower's output that the language model reads."""
    return [name for name in features if name == "pooler_output" or name.endswith("features")]


def _tensors_in(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for item in value for tensor in _tensors_in(item)]


def _repeated(features: Any, order: list[int], counts: list[int]) -> Any:
    """The tower's output for different images, as it would be for them in this order. `counts` are their tokens."""

    def repeat(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return [value[number] for number in order]
        by_image = value.flatten(0, -2).split(counts)
        return torch.cat([by_image[number] for number in order]).view(-1, *value.shape[1:])

    for name in _read_fields(features):
        value = features[name]
        features[name] = repeat(value) if name == "pooler_output" else list(map(repeat, value))  # By layer.
    return features
