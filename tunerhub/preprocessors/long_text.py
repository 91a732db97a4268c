"""Bounding the memory of long rows, since a tokenizer needs about 300 bytes for each character."""

from collections.abc import Callable

from tunerhub.errors import RowError
from tunerhub.preprocessors.cells import as_json
from tunerhub.preprocessors.messages import Message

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
        ids += encode(context + text[start:end])[len(encode(context)) if context else 0 :]
        start = end
    return ids


def _seam(text: str, earliest: int, encode: Encode) -> int:
    """A place where the tokens before it don't depend on the text after it."""
    for at in range(earliest, len(text)):
        start = max(0, at - _CONTEXT)
        before = encode(text[start:at])
        if encode(text[start : at + _CONTEXT])[: len(before)] == before:
            return at
    return len(text)
