"""A model's processor as its files have it, and with a bound on an image's pixels."""

import inspect
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from tunerhub.errors import UserError
from tunerhub.hub import PROCESSOR_FILES
from tunerhub.textfile import read_json_object

_OLDER_BOUNDS = ("min_pixels", "max_pixels")


def load(folder: Path, config: Any, tokenizer: Any) -> Any:
    """Without its parts for video and sound. AutoProcessor would load those, and they need torchvision."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    files = [read_json_object(folder / name) for name in PROCESSOR_FILES if (folder / name).is_file()]
    if not files:
        raise UserError(f"the model has no {PROCESSOR_FILES[0]}, which says how to prepare its images.")
    named = next((file["processor_class"] for file in files if file.get("processor_class")), "")
    stock = getattr(transformers, named, None) or transformers.PROCESSOR_MAPPING[type(config)]

    def check_part(self: Any, name: str, part: Any) -> Any:
        return None if part is None else stock.check_argument_for_proper_class(self, name, part)

    cls = type(stock.__name__, (stock,), {"check_argument_for_proper_class": check_part})
    settings, _ = stock.get_processor_dict(folder)
    accepted = inspect.signature(stock.__init__).parameters
    arguments = {key: value for key, value in settings.items() if key in accepted}
    arguments |= dict.fromkeys(stock.get_attributes())
    return cls(**arguments | {"tokenizer": tokenizer, "image_processor": AutoImageProcessor.from_pretrained(folder)})


def bounded_size(image_processor: Any, pixels: int) -> dict[str, int] | None:
    """Its `size` with at most so many pixels. None if that has no upper bound to lower."""
    size = {key: value for key, value in dict(getattr(image_processor, "size", None) or {}).items() if value}
    if "longest_edge" not in size:
        return None
    # Processors that merge patches give these names to areas.
    is_area = "shortest_edge" in size and hasattr(image_processor, "merge_size")
    return {key: min(value, pixels if is_area else math.isqrt(pixels)) for key, value in size.items()}


def with_size(files: Mapping[str, bytes], size: Mapping[str, int]) -> dict[str, bytes]:
    """A processor's files, with which stock transformers has that `size`."""
    changed = dict(files)
    for name in files.keys() & PROCESSOR_FILES[:2]:
        stored = json.loads(files[name])
        own = stored if name == PROCESSOR_FILES[0] else stored.get("image_processor")
        if own is not None:
            own["size"] = dict(size)
            for key in _OLDER_BOUNDS:  # They would win over it.
                own.pop(key, None)
            changed[name] = (json.dumps(stored, indent=2) + "\n").encode()
    return changed
