"""The files of a folder of encoded examples, and writing them."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter

from tunerhub.data import stored_images
from tunerhub.data.examples import Example, Extras
from tunerhub.data.image_reader import Stamp
from tunerhub.data.rows import Place
from tunerhub.data.stats import DataStats
from tunerhub.errors import UserError

# One record for each example. The audit and the sampler read only these, never the tokens.
RECORD = np.dtype(
    [
        ("store", "<i2"),  # Which of a set's stores holds the example.
        ("start", "<i8"),  # Its first sequence there.
        ("sequences", "<i2"),
        ("extras_start", "<i8"),
        ("extras_size", "<i4"),
        ("images_start", "<i8"),
        ("images_size", "<i4"),
        ("images", "<i4"),  # One that both sides of a pair have counts once here, and twice in the next two.
        ("image_tokens", "<i4"),
        ("pixel_values", "<i8"),
        ("length", "<i4"),
        ("targets", "<i4"),
        ("positions", "<i4"),  # The most that the model needs for any of its sequences.
        ("has_encoder_ids", "?"),
        ("digest", "<u8"),
        ("prompt", "<u8"),  # `Example.prompt_digest`
        ("unit", "<i8"),  # Examples of one unit, which is usually one row, stay on one side of a split.
        ("source", "<i4"),
        ("origin", "<i4"),
        ("number", "<i8"),
    ]
)
_IN_ORDER = itemgetter(*RECORD.names or ())
# In `ids`, a sequence is its encoder's ids, its input ids and its labels, from `start` on.
_SEQUENCE = np.dtype([("start", "<i8"), ("encoder_length", "<i4"), ("length", "<i4")])
ARRAYS: dict[str, Any] = {"ids": np.int32, "sequences": _SEQUENCE, "extras": np.uint8, "records": RECORD}
FILES = (*ARRAYS, "images", "stamps")
_JSON_EXTRAS = ""


@dataclass
class Manifest:
    stats: DataStats
    origins: list[str]
    extra_names: list[str]
    """The extras that every example has."""
    sizes: dict[str, int]


AS_JSON = TypeAdapter(Manifest)


class Writer:
    """Appends examples to a folder's files, so that memory doesn't grow with the data."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        self._written: Counter[str] = Counter()
        self._origins: dict[str, int] = {}
        self._extra_counts: Counter[str] = Counter()
        self._images = stored_images.ImageWriter(self._files["images"])

    def add(self, example: Example, place: Place, source: int, unit: int) -> None:
        extras = _extras_to_bytes(example.extras)
        images = example.images
        images_start, images_size = self._images.add([sequence.images for sequence in example.sequences])
        fields = {
            "store": 0,
            "start": self._written["sequences"],
            "sequences": len(example.sequences),
            "extras_start": self._written["extras"],
            "extras_size": len(extras),
            "images_start": images_start,
            "images_size": images_size,
            "images": len(set(images)),
            "image_tokens": sum(image.tokens for image in images),
            "pixel_values": sum(image.pixel_values for image in images),
            "length": len(example),
            "targets": example.targets,
            "positions": max(max(len(part.encoder_ids), len(part.model_ids)) for part in example.sequences),
            "has_encoder_ids": len(example.encoder_ids) > 0,
            "digest": example.digest(),
            "prompt": example.prompt_digest(),
            "unit": unit,
            "source": source,
            "origin": self._origins.setdefault(place.origin, len(self._origins)),
            "number": place.number,
        }
        self._append("records", [_IN_ORDER(fields)])
        if extras:
            self._append("extras", np.frombuffer(extras, np.uint8))
            self._extra_counts.update(example.extras.keys())
        for sequence in example.sequences:
            if sequence.labels.shape != sequence.input_ids.shape:
                raise UserError(
                    f"{place}: an example has {len(sequence.input_ids)} ids but {len(sequence.labels)} labels."
                )
            self._append("sequences", [(self._written["ids"], len(sequence.encoder_ids), len(sequence.input_ids))])
            self._append("ids", np.concatenate([sequence.encoder_ids, sequence.input_ids, sequence.labels]))

    def watch(self, stamps: Iterable[Stamp]) -> None:
        """The examples are made again if any of these files changes."""
        stored_images.write_stamps(self._files["stamps"], stamps)

    def manifest(self, stats: DataStats) -> Manifest:
        in_all = [name for name, count in self._extra_counts.items() if count == self._written["records"]]
        return Manifest(stats, list(self._origins), in_all, {name: file.tell() for name, file in self._files.items()})

    def _append(self, name: str, values: Any) -> None:
        self._files[name].write(np.asarray(values, ARRAYS[name]).tobytes())
        self._written[name] += len(values)


def _extras_to_bytes(extras: Extras) -> bytes:
    if not extras:
        return b""
    arrays = {name: value for name, value in extras.items() if isinstance(value, np.ndarray)}
    others = json.dumps({name: value for name, value in extras.items() if name not in arrays})
    return safetensors.numpy.save(arrays | {_JSON_EXTRAS: np.frombuffer(others.encode(), np.uint8)})


def extras_from(stored: bytes) -> Extras:
    if not stored:
        return {}
    arrays = safetensors.numpy.load(stored)
    return json.loads(arrays.pop(_JSON_EXTRAS).tobytes()) | arrays
