"""Preference pairs: one prompt, with a chosen and a rejected answer."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

from tunerhub.component import Mark
from tunerhub.data.examples import IGNORE, Example, last_answer
from tunerhub.data.packing import common_prefix
from tunerhub.errors import RowError
from tunerhub.preprocessors import accounting, keys, pairs, questions, shapes
from tunerhub.preprocessors.base import RowPrompt, Tools
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.text import Text, TextEncoder


class Preference(Chat):
    """Pairs of answers, for dpo, orpo and simpo. Each side has loss from where the two part."""

    class Options(Chat.Options):
        rejected_txt: Annotated[str | None, Mark.VERBATIM] = None
        """The rejected answer's column, or a format string over the columns. tgt_txt is then the chosen one."""

    options: Options

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        options = Text.Options(**self.options.model_dump(include={"src_txt", "tgt_txt", "empty_system"}))
        return TextEncoder(self.tokenizer, self.control_tokens, options)

    def columns(self) -> frozenset[str]:
        return super().columns().union(pairs.CHOSEN, pairs.REJECTED, shapes.columns_in(self.options.rejected_txt))

    def encode(self, row: dict[str, Any]) -> list[Example]:
        named = (self.options.src_txt, self.options.tgt_txt, self.options.rejected_txt)
        trains_all = self.options.train_on == "all"
        columns, (chosen, rejected, name, used) = pairs.read(row, named, self.options, self.findings, trains_all)
        self.findings |= accounting.findings(name, columns, used, "a pair", self.options, any(named))
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            self._report_unshown_images(row, chosen)
            return [Example.pair(self._side(chosen), self._side(rejected))]
        return [self._pair_of_texts(str(chosen), str(rejected))]

    def prompt_ids(self, messages: list[Message], tools: Tools = ()) -> list[int]:
        if self.converses:
            return super().prompt_ids(messages, tools)
        return self._text_encoder.prompt_ids(messages, tools)

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        options = self.options
        named = (options.src_txt, options.tgt_txt, options.rejected_txt)
        with keys.accounting(options, trains_all=options.train_on == "all"):
            columns = shapes.read_row(row, *named)
            try:
                chosen, rejected, _, used = pairs.recognise(columns, *named)
            except RowError:  # A side is missing. If anything else is wrong, it is found again.
                return self._prompt_of_one_side(row)
        unused = accounting.left_out(columns, used, "a pair", any(named) or options.unused_columns == "warn")
        if isinstance(chosen, Conversation):
            return replace(self._write_prompt(questions.before_last_answer(chosen)), unused=unused)
        side = self._pair_of_texts(chosen, str(rejected)).sequences[0]
        return RowPrompt(side.input_ids[: last_answer(side.labels)[0]].tolist(), unused=unused)

    def _prompt_of_one_side(self, row: dict[str, Any]) -> RowPrompt:
        options = self.options
        rejected = set(shapes.columns_in(options.rejected_txt)) - set(shapes.columns_in(options.src_txt))
        ignoring = options.model_copy(update={"ignore": [*options.ignore, *rejected]})
        asked = questions.read(row, options.src_txt, options.tgt_txt, ignoring, options.train_on, "chosen")
        return replace(self._write_prompt(asked.conversation), unused=asked.unused)

    def _write_prompt(self, conversation: Conversation) -> RowPrompt:
        if self.converses or conversation.images:
            return super()._write_prompt(conversation)
        return self._text_encoder.bare_question(conversation, self.options.system)

    def _side(self, conversation: Conversation) -> Example:
        train_on = "assistant" if self.options.train_on == "all" else self.options.train_on  # A prompt has no loss.
        examples = self.record(self.encoder_for(conversation).encode(conversation, train_on))
        if not examples:
            raise RowError("all of a side's answers have a weight of 0")
        if len(examples) > 1:
            raise RowError("the template would drop a part of a side's earlier answers. Set preprocessor.train_on=last")
        return examples[0]

    def _pair_of_texts(self, chosen: str, rejected: str) -> Example:
        if not os.path.commonprefix([chosen, rejected]).strip():  # noqa: RUF071 (these are not paths)
            raise RowError("the row has no prompt, and its sides don't start alike. Name one in preprocessor.src_txt")
        if not self.chat_encoder.has_fallback:
            self.report("note", "the pair has no prompt column, so it is plain text without the chat template")
        sides = self.record(self._text_encoder.encode_pair(chosen, rejected))
        shared = common_prefix(*(side.input_ids[:-1] for side in sides))
        for side in sides:
            side.labels[:shared] = IGNORE
        return Example.pair(sides[0], sides[1])
