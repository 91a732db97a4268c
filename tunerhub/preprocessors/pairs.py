"""Recognising the two sides of a preference pair in a row."""

from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from tunerhub.errors import RowError
from tunerhub.preprocessors import cells, shapes
from tunerhub.preprocessors.messages import Conversation, Message, read_messages

CHOSEN = ("chosen", "chosen_response")
REJECTED = ("rejected", "rejected_response", "rejected_messages")
_ASK = "Name the two answers in preprocessor.tgt_txt and preprocessor.rejected_txt, or set trainer.type=sft"


class Pair(NamedTuple):
    chosen: Conversation | str
    rejected: Conversation | str
    """Both are text where the row has no prompt but what the two start with."""
    name: str
    used: Collection[str]


def is_plain(row: cells.Columns) -> bool:
    """Whether a row is a pair, with no third answer that a user might mean to train on."""
    answers = row.keys() & {*CHOSEN, *shapes.ANSWERS}
    return bool(row.keys() & set(REJECTED)) and (len(answers) == 1 or bool(not answers and _dialogue_column(row)))


def recognise(row: cells.Columns, source: str | None, target: str | None, other: str | None) -> Pair:
    """`target` and `other` name the chosen and the rejected answer, where the user has."""
    shapes.refuse_media(row)
    target = target or next((key for key in CHOSEN if key in row), None)
    if not (other := other or next((key for key in REJECTED if key in row), None)):
        row.refuse_null(REJECTED)
        raise RowError(f"the row has no rejected answer among the columns {', '.join(row)}. {_ASK}")
    rejected, used = _answer(other, row, "rejected_txt"), [*shapes.columns_in(target), *shapes.columns_in(other)]
    if target is None:  # As ms-swift has it: an ordinary row, and another last answer.
        row.refuse_null(CHOSEN)
        shape = shapes.recognise(row, source, None)
        messages = shapes.joined(_up_to_last_question(shape.conversation.messages), rejected, other)
        sides = shape.conversation, Conversation(messages, shape.conversation.tools)
        return Pair(*_from_the_fork(*sides), f"preference pairs ({shape.name})", [*shape.used, *used])
    chosen, context = _answer(target, row, "tgt_txt"), _context(row, source, used)
    for answer, column in ((chosen, target), (rejected, other)):
        if shapes.is_messages(answer):
            shapes.read_answer(answer, column)  # From here on, both are read under one name.
    is_transcript = isinstance(chosen, str) and chosen.lstrip().startswith("Human:")
    if (source or _has_prompt(context)) and not is_transcript:
        rows, name = [context | {"chosen": one} for one in (chosen, rejected)], None
    elif is_transcript or shapes.is_messages(chosen):
        rows = [context | {"messages": shapes.dialogue(*one)} for one in ((chosen, target), (rejected, other))]
        source, name = None, "preference pairs (whole conversations)"
    elif _has_prompt(row.nulls):
        raise RowError("the pair's prompt has no value")
    else:
        return Pair(cells.text(chosen, target), cells.text(rejected, other), "preference pairs (plain texts)", used)
    first, second = (shapes.recognise(cells.by_key(one), source, None) for one in rows)
    name = name or first.name.removesuffix(", training on chosen")
    return Pair(*_from_the_fork(first.conversation, second.conversation), name, [*first.used, *used])


def _answer(spec: str, row: cells.Columns, node: str) -> Any:
    """A table's cell may hold messages as JSON."""
    value = shapes.fill(spec, row, node)
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(RowError):
            return parsed if shapes.is_messages(parsed := cells.structure(value, spec)) else value
    return value


def _context(row: cells.Columns, source: str | None, used: Collection[str]) -> dict[str, Any]:
    """The row without any answer. Beside a pair, a column of reasoning is as likely the judge's as the model's."""
    answers = {*used, *CHOSEN, *shapes.ANSWERS, *shapes.REASONING} - set(shapes.columns_in(source))
    context = {key: value for key, value in row.items() if key not in answers}
    if column := _dialogue_column(context):
        context[column] = _without_answer(read_messages(context[column], column))
    return context


def _dialogue_column(row: Collection[str]) -> str | None:
    return next((key for key in shapes.MESSAGES if key in row), None)


def _has_prompt(row: Collection[str]) -> bool:
    return any(key in row for key in (*shapes.MESSAGES, *shapes.PROMPTS, *shapes.CONTEXTS))


def _without_answer(messages: list[Message]) -> list[Message]:
    asked = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
    if not asked:
        raise RowError("the pair has no prompt")
    return asked


def _up_to_last_question(messages: list[Message]) -> list[Message]:
    """ms-swift's rejected response stands for all that follows, with any calls and their results."""
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return messages[: asked[-1] + 1] if asked else _without_answer(messages)


def _from_the_fork(*sides: Conversation) -> tuple[Conversation, Conversation]:
    """Only the answers from where the sides part have loss."""
    turns = [[{key: value for key, value in one.items() if key != "weight"} for one in side.messages] for side in sides]
    same = takewhile(lambda pair: pair[0] == pair[1], zip(*(side[:-1] for side in turns), strict=False))
    fork = len(list(same))
    if not all(turns):
        raise RowError("a side of the pair has no messages")
    for name, side in zip(("chosen", "rejected"), turns, strict=True):
        if (role := side[fork]["role"]) != "assistant":
            raise RowError(
                f"chosen and rejected must part at an answer, but differ or end at message {fork + 1}, "
                f"whose role in {name} is {role}"
            )
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns[0][:fork]]
    first, second = (Conversation(context + side.messages[fork:], side.tools) for side in sides)
    return first, second
