"""Answers that are each marked as good or bad."""

from dataclasses import replace
from typing import Any

from tunerhub.data.examples import Example
from tunerhub.errors import RowError
from tunerhub.preprocessors import cells, keys, labelled_rows, pairs, shapes
from tunerhub.preprocessors.base import RowPrompt
from tunerhub.preprocessors.labelled_rows import VERDICTS
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.preference import Preference

DESIRABLE = "desirable"


class Feedback(Preference):
    """Answers with a true or false `label`, for kto. A preference pair gives one of each kind."""

    def columns(self) -> frozenset[str]:
        return super().columns().union(VERDICTS)

    def encode(self, row: dict[str, Any]) -> list[Example]:
        columns = cells.by_key(row)
        column = cells.first_of(VERDICTS, {*columns, *columns.nulls})
        if self._is_pair(row) and column not in columns:
            [pair] = super().encode(row)
            return [_marked(side, desirable) for side, desirable in zip(pair.sides, (True, False), strict=True)]
        if column is None:
            raise RowError(
                f"none of the columns {', '.join(columns)} is `label`, which says whether the answer is good. Rename "
                "yours, here or in the source's `columns`"
            )
        desirable = labelled_rows.verdict_of(columns, column)
        return [_marked(self._side(_last_turn(self.read(cells.without(row, [column])))), desirable)]

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        return super().prompt_of(cells.without(row, VERDICTS))

    def _is_pair(self, row: dict[str, Any]) -> bool:
        options = self.options
        with keys.accounting(options):
            columns = shapes.read_row(row, options.src_txt, options.tgt_txt, options.rejected_txt)
        return pairs.has_rejected(columns, options.rejected_txt)


def _marked(example: Example, desirable: bool) -> Example:
    return Example.of(example.sequences, example.extras | {DESIRABLE: desirable})


def _last_turn(conversation: Conversation) -> Conversation:
    """The label is of all that follows the user's last message. Earlier answers may be better or worse."""
    messages = conversation.messages
    start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1) + 1
    if start == len(messages):
        raise RowError("the conversation does not end with an answer for the label to be about")
    judged = shapes.as_context(messages[:start]) + messages[start:]
    return replace(conversation, messages=judged)
