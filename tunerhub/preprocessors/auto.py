"""The default preprocessor, which picks one of the others for each file."""

from typing import Any

from tunerhub.data.examples import Example
from tunerhub.preprocessors import shapes
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.text import Text
from tunerhub.preprocessors.tokenized import Tokenized

_KINDS = {Chat: "a prompt and an answer", Text: "plain text", Tokenized: "token ids"}


class Auto(Chat, Text, Tokenized):
    """tokenized for rows with `input_ids`, text for rows with one text, and chat for all others."""

    class Options(Chat.Options, Text.Options):
        pass

    options: Options

    def columns(self) -> frozenset[str]:
        return Chat.columns(self) | Tokenized.columns(self)

    def kind_of(self, row: dict[str, Any]) -> str | None:
        return _KINDS[self._reader(row)]

    def encode(self, row: dict[str, Any]) -> list[Example]:
        return self._reader(row).encode(self, row)

    def _reader(self, row: dict[str, Any]) -> type[Chat | Text | Tokenized]:
        source, target = self.options.src_txt, self.options.tgt_txt
        columns = shapes.read_row(row, source, target)
        if source or target:
            answers = {*columns, *columns.nulls} & {*shapes.ANSWERS, "chosen"} - set(shapes.columns_in(source))
            return Chat if target or answers else Text
        if "input_ids" in columns:
            return Tokenized
        return Text if shapes.is_text(columns) else Chat

    def prompt_ids(self, messages: list[dict[str, Any]]) -> list[int]:
        return (Chat if self.converses else Text).prompt_ids(self, messages)

    def answer_text(self, ids: list[int]) -> str:
        return (Chat if self.converses else Text).answer_text(self, ids)
