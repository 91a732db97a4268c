"""Rows that seem to be about an image but give none. A model that sees would learn to answer without looking."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tunerhub.data.rows import column_key
from tunerhub.data.stats import DataStats
from tunerhub.errors import UserError
from tunerhub.preprocessors import shapes
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.pictures import FILE_NAME, PLACEHOLDER

_NO_IMAGE = "the row has no image, but "
_PLACEHOLDER = f"{_NO_IMAGE}its text has {PLACEHOLDER}, or a file's name in <img>"
_TAG = re.compile(rf"{PLACEHOLDER}|<img>[^<\n]{{1,500}}</img>")  # The second is the first Qwen-VL's.
_COLUMN = re.compile(r"image|img|photo|picture|screenshot|^file_?name$")
_ADDRESS = re.compile(r"data:image/|https?://")


def findings(row: Mapping[str, Any], conversation: Conversation, named: Collection[str], folder: Path) -> Iterator[str]:
    """For a conversation without images. `named` are columns that the user chose, and `folder` is where paths start."""
    if any(_TAG.search(message["content"]) for message in conversation.messages if message["role"] == "user"):
        yield _PLACEHOLDER
    for name, value in row.items():
        column, first = column_key(name), value[0] if isinstance(value, list) and value else value
        is_read = column in named or column in shapes.KNOWN
        if isinstance(first, str) and not is_read and _names_an_image(column, first, folder):
            yield f"{_NO_IMAGE}its column {column!r} names one. Rename it `images`, or add it to preprocessor.ignore"


def _names_an_image(column: str, value: str, folder: Path) -> bool:
    if _COLUMN.search(column):
        return bool(FILE_NAME.match(value) or _ADDRESS.match(value))
    return bool(FILE_NAME.match(value)) and os.path.isfile(folder / value)  # noqa: PTH113 (it never raises)


def check(stats: DataStats, has_images: bool, most: float) -> None:
    """In a few rows of data that has no images at all, such words may be only text."""
    for finding in stats.of("warning"):
        if finding.message.startswith(_NO_IMAGE) and (has_images or finding.rows > most * stats.rows):
            advice = ". Add the image, in the column `images`" if finding.message == _PLACEHOLDER else ""
            if advice and not has_images:
                advice += ". If that is only text, set dataset.max_dropped=1"
            others = f" (and {finding.rows - 1:,} more)" if finding.rows > 1 else ""
            raise UserError(f"{finding.first}{others}: {finding.message}{advice}.")
