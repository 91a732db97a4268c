"""Recognising the two sides of a preference pair in a row."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tunerhub.data.stats import Level
from tunerhub.errors import RowError
from tunerhub.preprocessors import cells, keys, pictures, shapes
from tunerhub.preprocessors.completing import completed
from tunerhub.preprocessors.messages import Conversation, Message, read_messages
from tunerhub.preprocessors.row_options import RowOptions

CHOSEN = ("chosen", "chosen_response")
REJECTED = ("rejected", "rejected_response", "rejected_messages")
_ASK = "Name the two answers in preprocessor.tgt_txt and preprocessor.rejected_txt, or set trainer.type=sft"

Named = tuple[str | None, str | None, str | None]
"""src_txt, tgt_txt and rejected_txt."""


class Pair(NamedTuple):
    chosen: Conversation | str
    rejected: Conversation | str
    """Both are text where the row has no prompt but what the two start with."""
    name: str
    used: Collection[str]


def is_plain(row: cells.Columns) -> bool:
    """Whether a row is a pair, with no third answer that a user might mean to train on."""
    answers = row.keys() & {*CHOSEN, *shapes.ANSWERS}
    has_one_answer = len(answers) == 1 if answers else not row.keys().isdisjoint(shapes.MESSAGES)
    return has_one_answer and not row.keys().isdisjoint(REJECTED)


def has_rejected(row: cells.Columns, rejected_spec: str | None) -> bool:
    return not row.keys().isdisjoint((*REJECTED, *shapes.columns_in(rejected_spec)))


def read(
    row: dict[str, Any],
    named: Named,
    options: RowOptions,
    findings: set[tuple[Level, str]],
    trains_all: bool = False,
) -> tuple[cells.Columns, Pair]:
    """What there is to say of its messages' keys is added to `findings`."""
    with keys.accounting(options, trains_all) as account:
        columns = shapes.read_row(row, *named)
        pair = recognise(columns, *named)
    findings.update(account.findings())
    return columns, pair


def recognise(row: cells.Columns, source: str | None, chosen_spec: str | None, rejected_spec: str | None) -> Pair:
    """The arguments are src_txt, tgt_txt and rejected_txt, where the user has set them."""
    chosen_spec = chosen_spec or cells.first_of(CHOSEN, row)
    rejected_spec = rejected_spec or cells.first_of(REJECTED, row)
    if not rejected_spec:
        row.refuse_null(REJECTED)
        raise RowError(f"the row has no rejected answer among the columns {', '.join(row)}. {_ASK}")
    if chosen_spec is None:
        return _with_another_answer(row, source, rejected_spec)
    rejected = _answer(rejected_spec, row, "rejected_txt")
    chosen = _answer(chosen_spec, row, "tgt_txt")
    answers = ((chosen, chosen_spec), (rejected, rejected_spec))
    used = shapes.columns_in(chosen_spec) + shapes.columns_in(rejected_spec)
    context = _context(row, source, used)
    for answer, spec in answers:
        if shapes.is_messages(answer):
            shapes.read_answer(answer, spec)  # From here on, both are read under one name.
    is_transcript = isinstance(chosen, str) and chosen.lstrip().startswith("Human:")
    if (source or _has_prompt(context)) and not is_transcript:
        first, second = (
            shapes.recognise_text(cells.by_key(context | {"chosen": answer}), source) for answer, _ in answers
        )
        name = first.name.removesuffix(", training on chosen")
    elif is_transcript or shapes.is_messages(chosen):
        dialogues = [shapes.dialogue(answer, spec) for answer, spec in answers]
        first, second = (
            shapes.recognise_text(cells.by_key(context | {"messages": messages})) for messages in dialogues
        )
        name = "preference pairs (whole conversations)"
    elif _has_prompt(row.nulls):
        raise RowError("the pair's prompt has no value")
    else:
        pictures.refuse_media(row, "a pair of texts with no prompt")
        chosen_text, rejected_text = (cells.text(answer, spec) for answer, spec in answers)
        return Pair(chosen_text, rejected_text, "preference pairs (plain texts)", used)
    return Pair(*_from_the_fork(first.conversation, second.conversation, row), name, [*first.used, *used])


def _with_another_answer(row: cells.Columns, source: str | None, rejected_spec: str) -> Pair:
    """As ms-swift has it: an ordinary row, and a rejected answer for all after its last question, calls included."""
    answer = _answer(rejected_spec, row, "rejected_txt")
    row.refuse_null(CHOSEN)
    chosen, name, used = shapes.recognise_text(row, source)
    questions = [index for index, message in enumerate(chosen.messages) if message["role"] == "user"]
    prompt = chosen.messages[: questions[-1] + 1] if questions else _without_answer(chosen.messages)
    rejected = Conversation(shapes.joined(prompt, answer, rejected_spec), chosen.tools)
    used = [*used, *shapes.columns_in(rejected_spec)]
    return Pair(*_from_the_fork(chosen, rejected, row), f"preference pairs ({name})", used)


def _answer(spec: str, row: cells.Columns, node: str) -> Any:
    """A table's cell may hold messages as JSON."""
    value = shapes.fill(spec, row, node)
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(RowError):
            parsed = cells.structure(value, spec)
            return parsed if shapes.is_messages(parsed) else value
    return value


def _context(row: cells.Columns, source: str | None, used: Collection[str]) -> dict[str, Any]:
    """The row without any answer. Beside a pair, a column of reasoning is as likely the judge's as the model's."""
    answers = {*used, *CHOSEN, *shapes.ANSWERS, *shapes.REASONING} - set(shapes.columns_in(source))
    context = {key: value for key, value in row.items() if key not in answers}
    column = cells.first_of(shapes.MESSAGES, context)
    if column:
        context[column] = _without_answer(read_messages(context[column], column))
    return context


def _has_prompt(row: Collection[str]) -> bool:
    return any(key in row for key in (*shapes.MESSAGES, *shapes.PROMPTS, *shapes.CONTEXTS))


def _without_answer(messages: list[Message]) -> list[Message]:
    asked = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
    while keys.account().options.repeated_roles == "join" and asked and asked[-1]["role"] == "assistant":
        asked = asked[:-1]
    if not asked:
        raise RowError("the pair has no prompt")
    return asked


def _from_the_fork(
    chosen: Conversation, rejected: Conversation, row: cells.Columns
) -> tuple[Conversation, Conversation]:
    """Both sides get the row's images and variables. Only the answers from where they part have loss."""
    chosen, rejected = completed(chosen, row), completed(rejected, row)
    if not (chosen.messages and rejected.messages):
        raise RowError("a side of the pair has no messages")
    shared = []
    for first, second in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if first | {"weight": 0} != second | {"weight": 0}:
            break
        shared.append(first)
    fork = len(shared)
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        role = side.messages[fork]["role"]
        if role != "assistant":
            raise RowError(
                f"chosen and rejected must part at an answer, but differ or end at message {fork + 1}, "
                f"whose role in {name} is {role}"
            )
    context = shapes.as_context(shared)
    return (
        replace(chosen, messages=context + chosen.messages[fork:]),
        replace(rejected, messages=context + rejected.messages[fork:]),
    )
