"""A row, with or without its answer, to the conversation that comes before that answer.

The row is given an empty answer, and is then read as training reads it. So the two can't come to differ.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tunerhub.data.rows import ROLES, column_key
from tunerhub.errors import RowError
from tunerhub.preprocessors import accounting, cells, keys, pairs, shapes
from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.row_options import RowOptions

_ANSWERS = (*shapes.ANSWERS, *pairs.CHOSEN, *pairs.REJECTED, "completions", "preferred_output", "non_preferred_output")
_REQUEST = re.compile(r"""\s*\{\s*["']messages["']""")


class Question(NamedTuple):
    whole: Conversation
    """With a last answer that is among its messages, or with an empty one."""
    unused: list[str]
    """The columns that it leaves out."""
    answers: list[str]
    is_answered: bool

    @property
    def conversation(self) -> Conversation:
        return before_last_answer(self.whole)


def read(
    row: dict[str, Any],
    source: str | None,
    target: str | None,
    options: RowOptions,
    train_on: str = "assistant",
    usual_answer: str = "output",
) -> Question:
    """A missing answer is taken to be in `usual_answer`."""
    answers = {*_ANSWERS, *shapes.columns_in(target)} - set(shapes.columns_in(source))
    with keys.accounting(options, trains_all=train_on == "all") as account:
        given = cells.without(row, options.ignore)
        if "chosen" in map(column_key, given):
            usual_answer = "chosen"
        filled = {name: value for name, value in given.items() if column_key(name) not in answers or _says(value)}
        columns = shapes.read_row(_as_pair_if_request(filled) if not (source or target) else filled, source, target)
        if shapes.is_unfilled(source, columns):
            raise RowError(shapes.UNFILLED)
        asking, answer = _with_answer(columns, answers, source, target, usual_answer)
        conversation, _, used = shapes.recognise(asking, source, answer)
    if not conversation.messages:
        raise RowError("the prompt is empty")
    warns = options.unused_columns == "warn"
    if not target and columns.keys().isdisjoint((*answers, *shapes.MESSAGES)):
        answers |= set(shapes.RARE_ANSWERS).difference(used)
    used = {*used, *answers, *shapes.REASONING}
    unused = accounting.left_out(columns, used, "a conversation", are_named=bool(source or target) or warns)
    unused += [keys.PREFIX + key for key in sorted(account.unused)]
    own = _own_answers(conversation, columns, answers, target)
    lacks_target = bool(target) and set(shapes.columns_in(target)).isdisjoint(map(column_key, given))  # Misspelt?
    is_answered = bool(own) or not answers.isdisjoint(columns) or lacks_target
    if warns and conversation.messages[-1]["role"] != "assistant":  # No column answers messages, so it goes unused.
        is_answered = False
        unused += [column for column in columns if column in answers]
    return Question(conversation, unused, own, is_answered)


def before_last_answer(conversation: Conversation) -> Conversation:
    """A conversation that ends with a question or a tool's result has no answer yet, and stays whole."""
    messages = conversation.messages
    if messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    turns = [message for message in messages if message["role"] != "system"]
    if not turns or (turns[-1]["role"] == "user" and not turns[-1]["content"].strip()):
        raise RowError("the prompt is empty")
    return replace(conversation, messages=messages)


def _own_answers(conversation: Conversation, row: Columns, answers: set[str], target: str | None) -> list[str]:
    """An answer in messages is still in the conversation. One in a column was replaced by an empty one."""
    last = conversation.messages[-1]
    has_last = last["role"] == "assistant" and (last["content"].strip() or "tool_calls" in last)
    texts = [last["content"]] if has_last else []
    for column in [target] if target else [name for name in shapes.ANSWERS if name in answers and name in row]:
        with suppress(RowError):
            value = cells.as_python(shapes.fill(column, row, "tgt_txt"))
            if _says(value) and not shapes.is_messages(value):
                items = value if isinstance(value, list) else [value]
                texts += [item if isinstance(item, str) else cells.as_json(item) for item in items]
    return list(dict.fromkeys(texts))


def _says(value: Any) -> bool:
    return not keys.is_empty(cells.as_python(value))


def _as_pair_if_request(row: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's pairs have a request under `input`, but are known by their answers' columns."""
    columns = cells.by_key(row)
    request = columns.get("input")
    is_request = "messages" in request if isinstance(request, Mapping) else _REQUEST.match(str(request))
    if is_request and columns.keys().isdisjoint((*shapes.PROMPTS, *shapes.ANSWERS, "preferred_output")):
        return row | {"preferred_output": ""}
    return row


def _with_answer(
    row: Columns, answers: set[str], source: str | None, target: str | None, usual: str
) -> tuple[Columns, str | None]:
    """The row with an answer for certain, and the `tgt_txt` for it. Messages stay, since they may hold the prompt."""
    if target:
        with suppress(RowError):
            if shapes.is_messages(shapes.fill(target, row, "tgt_txt")):
                return row, target
    elif not source:
        column = cells.first_of(shapes.MESSAGES, row)
        if column:
            return _changed(row, (), {column: _with_last_content(row[column])}), None
        if "chosen" in row and row.keys().isdisjoint((*shapes.PROMPTS, *shapes.CONTEXTS)):
            return row, None
        if row.keys().isdisjoint((*shapes.PROMPTS, "input")) and not shapes.asks_by_images_alone(row):
            row.refuse_null((*shapes.PROMPTS, *shapes.MESSAGES, "input"))
            raise RowError(
                f"can't tell the prompt from the columns {', '.join(row) or '(none)'}. "
                "Set preprocessor.src_txt to its column, or to a format string such as '{title}: {body}'"
            )
    held = None if target else cells.first_of([name for name in (*shapes.ANSWERS, "chosen") if name in answers], row)
    if held and (held == "chosen" or shapes.is_messages(row[held])):
        return row, None
    name = "output" if held else usual
    if name not in answers:  # The prompt is made of that column.
        name = min(answers.intersection(shapes.ANSWERS))
    return _changed(row, answers, {name: ""}), name if target else None


def _changed(row: Columns, removed: Collection[str], added: dict[str, Any]) -> Columns:
    changed = Columns({name: value for name, value in row.items() if name not in removed} | added)
    changed.nulls = row.nulls - added.keys()
    return changed


def _with_last_content(messages: Any) -> Any:
    """A last answer that is yet to be written may have a null for its content, or none."""
    last = messages[-1] if isinstance(messages, list) and messages else None
    if not isinstance(last, Mapping):
        return messages
    said = [value for value in last.values() if _says(value)]
    if len(said) == 1 and ROLES.get(column_key(said[0])) == "assistant":
        return [*messages[:-1], {"role": "assistant", "content": ""}]
    return messages
