"""Preference pairs: one prompt, with a chosen and a rejected answer."""

import os
from typing import Annotated, Any

from tunerhub.component import Mark
from tunerhub.data.examples import IGNORE, Example
from tunerhub.data.packing import common_prefix
from tunerhub.errors import RowError
from tunerhub.preprocessors import pairs, shapes
from tunerhub.preprocessors.auto import Auto
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation


class Preference(Auto):
    """Pairs of answers, for dpo, orpo and simpo. Each side has loss from where the two part."""

    class Options(Chat.Options):
        rejected_txt: Annotated[str | None, Mark.VERBATIM] = None
        """The rejected answer's column, or a format string over the columns. tgt_txt is then the chosen one."""

    options: Options  # type: ignore[assignment]  # Without those of plain text, since pairs are never joined.

    def columns(self) -> frozenset[str]:
        return super().columns().union(pairs.CHOSEN, pairs.REJECTED, shapes.columns_in(self.options.rejected_txt))

    def kind_of(self, row: dict[str, Any]) -> str | None:
        return None

    def encode(self, row: dict[str, Any]) -> list[Example]:
        options = self.options
        columns = shapes.read_row(row, options.src_txt, options.tgt_txt, options.rejected_txt)
        chosen, rejected, name, used = pairs.recognise(columns, options.src_txt, options.tgt_txt, options.rejected_txt)
        self.account_for(name, columns, used, "a pair")
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            return [Example.pair(self._side(chosen), self._side(rejected))]
        return [self._texts(str(chosen), str(rejected))]

    def _side(self, conversation: Conversation) -> Example:
        if not (examples := self._examples(conversation, everything=False)):
            raise RowError("all of a side's answers have a weight of 0")
        if len(examples) > 1:
            raise RowError("the template would drop a part of a side's earlier answers. Set preprocessor.train_on=last")
        return examples[0]

    def _texts(self, *texts: str) -> Example:
        if not os.path.commonprefix(texts).strip():  # noqa: RUF071 (these are not paths)
            raise RowError("the row has no prompt, and its sides don't start alike. Name one in preprocessor.src_txt")
        if not self._has_fallback:
            self.report("note", "the pair has no prompt column, so it is plain text without the chat template")
        literal = any(map(self._is_literal, texts))
        sides = [Example(self._document(text, literal)) for text in texts]
        shared = common_prefix(*(side.input_ids[:-1] for side in sides))
        for side in sides:
            side.labels[:shared] = IGNORE
        return Example.pair(sides[0], sides[1])
