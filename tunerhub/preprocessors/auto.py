"""The default preprocessor, which picks an encoder for each file."""

import re
from functools import cached_property
from typing import Any

from tunerhub.data.examples import Example
from tunerhub.data.stats import DataStats
from tunerhub.preprocessors import cells, keys, pictures, shapes, tokenized
from tunerhub.preprocessors.base import RowPrompt, Tools
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.text import Text, TextEncoder

CHAT, TEXT, TOKENS = "a prompt and an answer", "plain text", "token ids"
_SHAPE_OF_TEXT = re.compile(r"([\d,]+ rows? read as )?text( \(.*\))?")  # A saved audit has the count too.


class Auto(Chat):
    """tokenized for rows with `input_ids`, text for rows with one text, and chat for all others."""

    class Options(Chat.Options, Text.Options):
        pass

    options: Options
    _read_only_documents = False

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.control_tokens, self.options)

    @cached_property
    def _token_encoder(self) -> tokenized.TokenEncoder:
        return tokenized.TokenEncoder(self.tokenizer, self.options)

    def columns(self) -> frozenset[str]:
        return super().columns() | tokenized.COLUMNS

    def kind_of(self, row: dict[str, Any]) -> str:
        source, target = self.options.src_txt, self.options.tgt_txt
        columns = shapes.read_row(row, source, target)
        if (pictures.has_images(columns) and "input_ids" not in columns) or shapes.is_fixed_question(source):
            return CHAT
        if source or target:
            unused = {*columns, *columns.nulls} - set(shapes.columns_in(source))
            return CHAT if target or unused & {*shapes.ANSWERS, "chosen"} else TEXT
        if "input_ids" in columns:
            return TOKENS
        return TEXT if shapes.is_text(columns) else CHAT

    def encode(self, row: dict[str, Any]) -> list[Example]:
        with keys.accounting(self.options):  # A provider's row may have keys to ignore.
            kind = self.kind_of(row)
        if kind == TEXT:
            self._report_unshown_images(row, Conversation([]))
            return self.record(self._text_encoder.encode(row, self.length, self.reserved))
        if kind == TOKENS:
            return self.record(self._token_encoder.encode(row))
        return super().encode(row)

    def finish(self, stats: DataStats) -> None:
        super().finish(stats)
        found = [finding.message for finding in stats.of("shape")]
        self._read_only_documents = bool(found) and all(map(_SHAPE_OF_TEXT.fullmatch, found))

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        with keys.accounting(self.options):
            kind = self._kind_without_answer(row)
        if kind == TEXT:
            return self._text_encoder.prompt_of(row)
        if kind == TOKENS:
            return self._token_encoder.prompt_of(row)
        return super().prompt_of(row)

    def _kind_without_answer(self, row: dict[str, Any]) -> str:
        if self.options.src_txt and not self.options.tgt_txt:  # Only an answer's column would tell, so the run does.
            return TEXT if self._read_only_documents else CHAT
        kind = self.kind_of(row)
        lacks_its_question = not cells.by_key(row).nulls.isdisjoint((*shapes.PROMPTS, *shapes.MESSAGES))
        return CHAT if kind == TEXT and lacks_its_question else kind

    def _write_prompt(self, conversation: Conversation) -> RowPrompt:
        if self.converses or conversation.images:
            return super()._write_prompt(conversation)
        return self._text_encoder.bare_question(conversation, self.options.system)

    def prompt_ids(self, messages: list[Message], tools: Tools = ()) -> list[int]:
        if self.converses:
            return super().prompt_ids(messages, tools)
        return self._text_encoder.prompt_ids(messages, tools)
