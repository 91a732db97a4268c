"""Long rows: tokenizing them in bounded memory, and splitting or joining their tokens into windows."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from tunerhub.data.examples import Example
from tunerhub.errors import RowError
from tunerhub.preprocessors.cells import as_json
from tunerhub.preprocessors.messages import Message

# A tokenizer needs about 300 bytes for each character.
MAX_CONVERSATION_CHARACTERS = 2_000_000
PIECE = 500_000
_CONTEXT = 1000

Encode = Callable[[str], list[int]]


def refuse_long(messages: list[Message]) -> None:
    """A conversation is encoded whole, so that its answers can be found among the tokens."""
    values = (value for message in messages for value in message.values())
    if sum(len(value if isinstance(value, str) else as_json(value)) for value in values) > MAX_CONVERSATION_CHARACTERS:
        raise RowError(f"the conversation is longer than the limit of {MAX_CONVERSATION_CHARACTERS:,} characters")


def in_pieces(text: str, encode: Encode) -> list[int]:
    """Each piece is encoded behind the end of the one before, so that it isn't taken for the start of a text."""
    ids: list[int] = []
    start = 0
    while start < len(text):
        end = _seam(text, start + PIECE, encode)
        context = text[max(0, start - _CONTEXT) : start]
        context_length = len(encode(context)) if context else 0
        ids += encode(context + text[start:end])[context_length:]
        start = end
    return ids


def _seam(text: str, earliest: int, encode: Encode) -> int:
    """A place where the tokens before it don't depend on the text after it."""
    for seam in range(earliest, len(text)):
        start = max(0, seam - _CONTEXT)
        before = encode(text[start:seam])
        if encode(text[start : seam + _CONTEXT])[: len(before)] == before:
            return seam
    return len(text)


def windows(size: int, length: int) -> list[slice]:
    starts = list(range(0, size, length))
    if len(starts) > 1 and starts[-1] == size - 1:
        starts[-1] -= 1  # A window's first token has no loss, and the last token is EOS, which must have.
    return [slice(start, end) for start, end in pairwise([*starts, size])]


class Joiner:
    """Joins examples as they come, and hands back full windows."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.waiting: list[Example] = []
        self.size = 0

    def add(self, example: Example) -> list[Example]:
        self.waiting.append(example)
        self.size += len(example)
        full = max(0, self.size - 2) // self.length * self.length  # At least two tokens wait for the last window.
        return self._take([slice(start, start + self.length) for start in range(0, full, self.length)])

    def flush(self) -> list[Example]:
        return self._take(windows(self.size, self.length))

    def _take(self, parts: list[slice]) -> list[Example]:
        if not parts:
            return []
        ids = np.concatenate([example.input_ids for example in self.waiting])
        labels = np.concatenate([example.labels for example in self.waiting])
        rest = Example(ids[parts[-1].stop :], labels[parts[-1].stop :], joinable=True)
        self.waiting = [rest]
        self.size = len(rest)
        return [Example(ids[part], labels[part]) for part in parts]
