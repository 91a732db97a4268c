"""The default preprocessor, which picks one of the others for each row."""

from typing import Any

from tunerhub.data.examples import Example
from tunerhub.preprocessors import cells, shapes
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.text import Text
from tunerhub.preprocessors.tokenized import Tokenized


class Auto(Chat, Text, Tokenized):
    """tokenized for rows with `input_ids`, text for rows with one text, and chat for all others."""

    class Options(Chat.Options, Text.Options):
        pass

    options: Options

    def columns(self) -> frozenset[str]:
        return Chat.columns(self) | Tokenized.columns(self)

    def encode(self, row: dict[str, Any]) -> list[Example]:
        columns, source, target = cells.by_key(row), self.options.src_txt, self.options.tgt_txt
        if source or target:
            answers = columns.keys() & {*shapes.ANSWERS, "chosen"} - set(shapes.columns_in(source))
            return Chat.encode(self, row) if target or answers else Text.encode(self, row)
        if "input_ids" in columns:
            return Tokenized.encode(self, row)
        return Text.encode(self, row) if shapes.is_text(columns) else Chat.encode(self, row)

    def prompt_ids(self, messages: list[dict[str, Any]]) -> list[int]:
        return (Chat if self.converses else Text).prompt_ids(self, messages)

    def answer_text(self, ids: list[int]) -> str:
        return (Chat if self.converses else Text).answer_text(self, ids)
