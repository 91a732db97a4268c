"""The images in a row, and which message each belongs to.

A message with images lists them under `images`, and its text has `<image>` where each one stands.
"""

import re
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

from tunerhub.errors import RowError, brief
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.keys import IMAGES, NO_VIDEO, OTHER_MEDIA, Keys, is_empty

PLACEHOLDER = "<image>"
PART_TYPES = ("image", "image_url", "input_image")
CAPTIONS = ("caption", "text")
FILE_NAME = re.compile(r"[^\n]{1,500}\.(jpe?g|png|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)

# Where the providers and `datasets` keep an image. Beside its bytes, a path is only its name.
_HOLDERS = ("bytes", "data", "base64", "image", "image_url", "source", "url", "file_uri", "path")
_DESCRIPTIONS = ("path", "detail", "format", "media_type", "mime_type")

Message = dict[str, Any]


def has_images(row: Mapping[str, Any]) -> bool:
    return not row.keys().isdisjoint(IMAGES) and any(_holds_any(row.get(key)) for key in IMAGES)


def refuse_other_media(row: Mapping[str, Any]) -> None:
    for key in OTHER_MEDIA:
        if key in row and _holds_any(row[key]):
            raise RowError(f"the row has {key!r}, but {NO_VIDEO}")
    for key in ("pixel_values", "input_features"):
        if key in row and _holds_any(row[key]):
            raise RowError(f"the row has {key!r}, which a processor made. Give it the images themselves, as `images`")


def refuse_media(row: Mapping[str, Any], read_as: str) -> None:
    refuse_other_media(row)
    if has_images(row):
        raise RowError(f"the row has images, but is read as {read_as}, which can have none")


def listed(value: Any, what: str) -> list[Any]:
    """The images in a column or a message's key. A table has a list as its JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RowError):  # A file's name may start so too.
            value = cells.structure(value, what)
    items = value if isinstance(value, list | tuple) else [value] * _holds_any(value)
    return [source_in(Keys(item, what)) if isinstance(item, Mapping) else item for item in items]


def source_in(keys: Keys) -> Any:
    """What a part or an object gives for its image. Without that, it is the index in the row's column, or None."""
    source = keys.take(*_HOLDERS)
    keys.take("type")
    if source is None:
        source = keys.take("index")
    for name in _DESCRIPTIONS:
        keys.take(name)
    keys.close()
    return source_in(Keys(source, keys.what)) if isinstance(source, Mapping) else source


def placed(messages: list[Message], row: cells.Columns) -> list[Message]:
    """The messages, each with its own images. Those that no text has a place for go before the first question."""
    columns = [key for key in IMAGES if key in row or key in row.nulls]
    if not (columns or any("images" in message for message in messages)):
        return messages
    given = _in_columns(row)
    places = [_places(message, number) for number, message in enumerate(messages, 1)]
    if given and not any(places):
        asker = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
        if asker is None:
            raise RowError(f"the row has images, but no {PLACEHOLDER} and no message of the user to put them in")
        messages = list(messages)
        messages[asker] = messages[asker] | {"content": PLACEHOLDER * len(given) + messages[asker]["content"]}
        places[asker] = [None] * len(given)
    sources = iter(_filled([place for own in places for place in own], given))
    return [
        message | {"images": [next(sources) for _ in own]} if own else message
        for message, own in zip(messages, places, strict=True)
    ]


def as_parts(message: Message) -> Message:
    """As chat templates take a message with images."""
    if "images" not in message:
        return message
    parts = []
    for number, text in enumerate(message["content"].split(PLACEHOLDER)):
        parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": text}] * bool(text)
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def without_images(message: Message) -> Message:
    """Only the texts that the user wrote."""
    if "images" not in message:
        return message
    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": message["content"].replace(PLACEHOLDER, " ")}


def _holds_any(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return not is_empty(value) and (not isinstance(value, Sized) or len(value) > 0)


def _in_columns(row: cells.Columns) -> list[Any]:
    found = [listed(row[key], key) for key in IMAGES if key in row and _holds_any(row[key])]
    if len(found) > 1 and found[0] != found[1]:
        raise RowError("the row has both `image` and `images`, and they differ. Put all of them in one")
    if found and any(map(is_empty, found[0])):
        raise RowError(f"one of the row's images has no value: {brief(found[0], 60)}")
    return found[0] if found else []


def _places(message: Message, number: int) -> list[Any]:
    """For each of a message's placeholders, what `source_in` gave."""
    count = message["content"].count(PLACEHOLDER)
    own = message.get("images", [None] * count)
    if len(own) != count:
        raise RowError(f"message {number} has {_images(len(own))}, but {count} places for one, counting {PLACEHOLDER}")
    return own


def _filled(places: list[Any], given: list[Any]) -> list[Any]:
    """Each place takes the image that it has, the one that it names by index, or the row's next one."""
    open_places = [number for number, place in enumerate(places) if place is None or type(place) is int]
    if not open_places and given == places:  # The column repeats what the parts have.
        return places
    indices = [order if places[number] is None else places[number] for order, number in enumerate(open_places)]
    if set(indices) != set(range(len(given))):
        if len(indices) == len(given):
            raise RowError(f"the row has {_images(len(given))}, but its parts name them by the indices {indices}")
        raise RowError(f"the row has {_images(len(given))}, but its text has {len(indices)} {PLACEHOLDER}")
    chosen = dict(zip(open_places, indices, strict=True))
    return [given[chosen[number]] if number in chosen else place for number, place in enumerate(places)]


def _images(count: int) -> str:
    return "1 image" if count == 1 else f"{count} images"
