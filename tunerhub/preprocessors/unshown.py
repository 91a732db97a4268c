"""Rows that seem to be about an image but give none. A model that sees would learn to answer without looking."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tunerhub.data.rows import column_key
from tunerhub.data.stats import DataStats
from tunerhub.errors import UserError
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.pictures import PLACEHOLDER

_NO_IMAGE = "the row has no image, but "
_PLACEHOLDER = f"{_NO_IMAGE}its text has {PLACEHOLDER}"
_COLUMN = re.compile(r"image|img|photo|picture|screenshot|^file_?name$")
_FILE = re.compile(r"data:image/|https?://|[^\n]{1,500}\.(jpe?g|png|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)


def findings(row: Mapping[str, Any], conversation: Conversation, used: Collection[str]) -> Iterator[str]:
    """For a conversation without images."""
    if any(PLACEHOLDER in message["content"] for message in conversation.messages if message["role"] == "user"):
        yield _PLACEHOLDER
    for name, value in row.items():
        column, first = column_key(name), value[0] if isinstance(value, list) and value else value
        if _COLUMN.search(column) and column not in used and isinstance(first, str) and _FILE.match(first):
            yield f"{_NO_IMAGE}its column {column!r} names one. Rename it `images`, or add it to preprocessor.ignore"


def check(stats: DataStats, has_images: bool, most: float) -> None:
    """In a few rows of data that has no images at all, such words may be only text."""
    for finding in stats.of("warning"):
        if finding.message.startswith(_NO_IMAGE) and (has_images or finding.rows > most * stats.rows):
            advice = ". Add the image, in the column `images`" if finding.message == _PLACEHOLDER else ""
            if advice and not has_images:
                advice += ". If that is only text, set dataset.max_dropped=1"
            others = f" (and {finding.rows - 1:,} more)" if finding.rows > 1 else ""
            raise UserError(f"{finding.first}{others}: {finding.message}{advice}.")
