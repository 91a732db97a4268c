"""What several commands make of their flags."""

from argparse import Namespace
from collections.abc import Iterable

from pydantic.fields import FieldInfo

from tunerhub.config import layers, values
from tunerhub.config.layers import Layer, Trust
from tunerhub.config.schema import Source
from tunerhub.config.yaml_text import Typed
from tunerhub.errors import UserError, brief

_SOURCE = FieldInfo.from_annotation(Source)


def given_layers(arguments: Namespace, flags: dict[str, str | None]) -> list[Layer]:
    """For a command that opens a saved model. `flags` has the value of each flag that stands for a node, under that."""
    given = {node: value for node, value in flags.items() if value is not None}
    return [layers.from_python("a flag", given, Trust.LITERAL), layers.from_command_line(arguments.cfg or ())]


def data_entries(words: Iterable[str]) -> list[str | Source]:
    """Each is a name, or a source with its options, as in `{name: chats.jsonl, sample: 100}`."""
    return [_source(word) if word.startswith("{") and word.endswith("}") and ":" in word else word for word in words]


def _source(word: str) -> Source:
    try:
        return values.read(Typed(word), _SOURCE)
    except values.BadValue as problem:
        raise UserError(f"the source {brief(word)} {problem}") from None
