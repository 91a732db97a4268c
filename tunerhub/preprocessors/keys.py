"""Accounting for the keys of a message, a part, a call or a tool: each is used, is metadata, or is asked about."""

import datetime
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tunerhub.data.rows import column_key
from tunerhub.data.stats import Level
from tunerhub.errors import RowError, brief, some
from tunerhub.preprocessors.cells import as_python, is_null
from tunerhub.preprocessors.row_options import RowOptions

IMAGES = ("image", "images")
OTHER_MEDIA = ("video", "videos", "audio", "audios")
MEDIA = (*IMAGES, *OTHER_MEDIA)
NO_VIDEO = "tunerhub takes text and images, and no video, audio or other files"
PREFIX = "messages."
"""What marks an entry of `preprocessor.ignore` as a key of messages, and not a column."""

_WEIGHTS = ("weight", "loss", "loss_weight", "loss_mask", "loss_scale", "train")
_WEIGHT_TEXTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}

# A name is judged by its last word, which says what the value is: `parent_id` is an id, and `id_text` is a text.
_IDS = {"id", "ids", "uuid", "uid", "identifier", "hash", "fingerprint", "signature", "index", "idx", "version"}
_TIMES = {"time", "timestamp", "ts", "date", "datetime", "created", "updated", "at"}
_AMOUNTS = {"ms", "seconds", "latency", "duration", "tokens", "count", "counter", "length", "cost", "temperature"}
_ORIGINS = {"model", "provider", "source", "author", "lang", "language", "country", "ip"}
_RECORDS = {"metadata", "meta", "usage", "logprobs", "annotations", "citations", "header", "headers", "caller"}
_WHOLE_NAMES = {
    *("turn", "model_name", "state", "seed", "top_p", "top_k", "stop_sequence", "cache_control", "redacted"),
    *("parsed", "parsed_arguments"),
}
_HARMLESS_VALUES = {
    "type": ("message", "text", "function"),
    "status": ("completed", "complete", "success", "finished_successfully"),
    **dict.fromkeys(("toxic", "flagged", "prefix", "partial", "masked", "error", "is_error"), (False,)),
}
_NEVER_METADATA = {*MEDIA, "file", "loss", "mask", "weight", "train", "label", "score", "reward", "rating"}
_LONGEST_NAME = 200
_MOST_WORDS = 5
_FILE_NAME = re.compile(r"\w\.[a-z]\w{0,5}$")
_DATE_OR_UUID = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*(Z|[+-][\d:]+)?|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")


@dataclass
class Account:
    """What the user has said of a row's messages, and what reading them found."""

    options: RowOptions
    ignored: Collection[str] = ()
    trains_all: bool = False
    metadata: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)
    has_cut_answer: bool = False

    def findings(self) -> Iterator[tuple[Level, str]]:
        if self.metadata:
            yield "note", f"metadata of messages, not used: {some(sorted(self.metadata), 8)}"
        if self.unused:
            yield "warning", not_used([PREFIX + key for key in sorted(self.unused)])
        if self.has_cut_answer:
            yield "incomplete", "an answer was cut off when it was generated"


_account: ContextVar[Account] = ContextVar("account")
_DEFAULTS = RowOptions()


def account() -> Account:
    return _account.get(None) or Account(_DEFAULTS)


def not_used(names: Collection[str]) -> str:
    return f"not used, as preprocessor.unused_columns=warn allows: {some(names, 16)}"


@contextmanager
def accounting(options: RowOptions, trains_all: bool = False) -> Iterator[Account]:
    """Around the reading of one row, whose messages may be in any of its columns."""
    names = {snake_case(name[len(PREFIX) :]) for name in options.ignore if column_key(name).startswith(PREFIX)}
    token = _account.set(Account(options, names, trains_all))
    try:
        yield _account.get()
    finally:
        _account.reset(token)


class Keys:
    """An object's keys in snake case. What isn't taken must be metadata when it is closed."""

    def __init__(self, given: Mapping[Any, Any], what: str) -> None:
        self.what = what
        self.left: dict[str, Any] = {}
        ignored = account().ignored
        for name, value in given.items():
            key = snake_case(name)
            value = as_python(value)
            if is_null(value) or key in ignored:
                continue
            if self.left.setdefault(key, value) != value:
                raise RowError(f"{what} has {key!r} twice, in different spellings and with different values")

    def take(self, *names: str) -> Any:
        """The first of these that isn't empty. Another name for it is taken too, if it says the same."""
        present = [name for name in dict.fromkeys(names) if name in self.left]
        if not present:
            return None
        first = next((name for name in present if not is_empty(self.left[name])), present[0])
        value = self.left[first]
        for name in present:
            if self.left[name] == value:
                del self.left[name]
        return value

    def set_aside(self, *names: str) -> None:
        """For keys that are metadata only in this place."""
        for name in names:
            if not is_empty(self.left.pop(name, None)):
                account().metadata.add(name)

    def weight(self, in_answer: bool = True, names: Collection[str] = _WEIGHTS) -> int:
        """0 if any of the object's flags says that it has no loss."""
        weights = []
        for name in filter(self.left.__contains__, names):
            value = self.take(name)
            if is_empty(value):
                continue
            weight = _WEIGHT_TEXTS.get(str(value).strip().lower())
            if weight is None:
                raise RowError(
                    f"{self.what} has the {name} {brief(value, 40)}; expected 0 or 1, since a token has loss or has "
                    f"none. To train as if it weren't there, {_way_out(name)}"
                )
            if weight and not in_answer and not account().trains_all:
                if account().options.unused_columns == "warn":
                    account().unused.add(name)
                    continue
                raise RowError(
                    f"{self.what} has the {name} {value!r}, but only the assistant's messages have loss. "
                    "Remove it, or set preprocessor.train_on=all to train on the whole conversation"
                )
            weights.append(weight)
        return min(weights, default=1)

    def close(self) -> None:
        for key, value in self.left.items():
            if is_empty(value):
                continue
            if set(key.split("_")) & set(OTHER_MEDIA):
                raise RowError(f"{self.what} has {key!r}, but {NO_VIDEO}")
            if not is_metadata(key, value):
                raise RowError(
                    f"{self.what} has the key {key!r} = {brief(value, 40)}, which tunerhub can't use there. "
                    "Is it text to train on, or does it say what to learn? Then put it in `content`, or write "
                    f"`weight` as 0 or 1. If it is neither, {_way_out(key)}"
                )
            account().metadata.add(key)


def is_metadata(key: str, value: Any) -> bool:
    """Whether name and value show that this only describes a message, so that leaving it out changes nothing."""
    words = key.split("_")
    if _NEVER_METADATA.intersection(words):
        return False
    if key in _WHOLE_NAMES or (isinstance(value, str | bool) and value in _HARMLESS_VALUES.get(key, ())):
        return True
    if words[-1] in _RECORDS:
        return is_record(value)
    if isinstance(value, Mapping):
        inner = {snake_case(name): item for name, item in value.items() if not is_empty(item)}
        return all(is_metadata(name, item) for name, item in inner.items())
    if isinstance(value, list):
        return words[-1] == "ids" and all(_is_fact("id", item) for item in value)
    return _is_fact(words[-1], value)


def _is_fact(word: str, value: Any) -> bool:
    if isinstance(value, bool):
        return False
    if isinstance(value, int | float):
        return word in _IDS or word in _TIMES or word in _AMOUNTS
    text = str(value)
    if isinstance(value, datetime.date) or _DATE_OR_UUID.fullmatch(text):
        return True
    if word in _IDS:
        return isinstance(value, bytes) or text.count(" ") < 2
    if word in _TIMES or word in _AMOUNTS:
        return len(text) <= _LONGEST_NAME and any(map(str.isdigit, text))
    return word in _ORIGINS and is_name(text)


def is_record(value: Any) -> bool:
    """An object or a list, which a table has as text."""
    return isinstance(value, Mapping | list) or str(value).startswith(("{", "["))


def is_name(text: str) -> bool:
    """A few words, or an address or a path, as against a sentence."""
    words = len(text.split())
    return words <= 1 or (len(text) <= _LONGEST_NAME and (words <= _MOST_WORDS or bool(_FILE_NAME.search(text))))


def is_empty(value: Any) -> bool:
    """Tables give every message every key, with nothing in those that it lacked."""
    if isinstance(value, (str, list, tuple)):
        return not value
    if isinstance(value, Mapping):
        return all(map(is_empty, value.values()))
    return is_null(value)


@lru_cache(maxsize=1024)
def snake_case(name: object) -> str:
    separated = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", str(name))
    return re.sub(r"[- ]", "_", column_key(separated))


def _way_out(key: str) -> str:
    return f"add {PREFIX}{key} to preprocessor.ignore"
