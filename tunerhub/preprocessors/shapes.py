"""Recognising what a row's columns mean. Where that isn't certain, the user is asked."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tunerhub.data.rows import column_key, is_message
from tunerhub.errors import RowError, suggest
from tunerhub.preprocessors import cells, pictures, providers, variables
from tunerhub.preprocessors.calls import read_tools
from tunerhub.preprocessors.completing import SYSTEMS, add_system_prompt, completed
from tunerhub.preprocessors.keys import IMAGES, account
from tunerhub.preprocessors.messages import Conversation, Message, exchange, read_messages

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "query", "prompt", "question", "problem", "src_txt", "user", "human")
CONTEXTS = ("input", "context")
ANSWERS = ("output", "response", "completion", "answer", "solution", "target", "tgt_txt", "assistant")
RARE_ANSWERS = ("targets", "answer_key")
"""Read only in a row with no other answer, since they are often a grader's."""
REASONING = ("reasoning_content", "reasoning", "thinking")
TOOLS = ("tools", "functions")
TEXTS = ("text", "content", "response")
KNOWN = frozenset(
    (*MESSAGES, *PROMPTS, *CONTEXTS, *ANSWERS, *SYSTEMS, *TOOLS, *TEXTS, "history", "chosen", "input_ids", "labels")
).union(providers.COLUMNS, IMAGES)

_NEVER_BESIDE_A_TEXT = KNOWN - {*TEXTS, *IMAGES, "labels"}
_NAMES = {("instruction", "output"): "Alpaca", ("instruction", "response"): "Dolly"}
_ASK = (
    "Set preprocessor.src_txt and preprocessor.tgt_txt to the columns of the prompt and the answer, "
    "or to format strings such as '{title}: {body}'"
)
_NO_QUESTION = "images"
"""As the prompt's column, it gives a question with no words."""
UNFILLED = "all the columns of the prompt are empty"
_FIELD = re.compile(r"\{([^{}\"'\n]+)\}")
_BRACES_OR_FIELD = re.compile(r"\{\{|\}\}|" + _FIELD.pattern)
_STEP = re.compile(r"\[(\d+)\]|\.([^.\[]+)")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Shape(NamedTuple):
    conversation: Conversation
    name: str
    used: Collection[str]


def read_row(row: Mapping[str, Any], *named: str | None) -> cells.Columns:
    """A provider's row is translated, unless the user has `named` columns as they are in the file."""
    return cells.by_key(row) if any(named) else providers.translate(cells.by_key(row))


def is_text(row: cells.Columns) -> bool:
    """Whether a row is a document, with nothing that could be a prompt or an answer beside it."""
    if not row.keys().isdisjoint(_NEVER_BESIDE_A_TEXT) or pictures.has_images(row):
        return False
    orphan = "response" in row and bool(row.nulls & {*PROMPTS, *CONTEXTS})
    return len(row.keys() & set(TEXTS)) == 1 and not orphan and not is_message(row)


def recognise(row: cells.Columns, source: str | None = None, target: str | None = None) -> Shape:
    """The conversation in a row whose keys are lower-case."""
    shape = recognise_text(row, source, target)
    return shape._replace(conversation=completed(shape.conversation, row))


def asks_by_images_alone(row: cells.Columns) -> bool:
    prompts = (*MESSAGES, *PROMPTS, *CONTEXTS)
    return pictures.has_images(row) and row.keys().isdisjoint(prompts) and row.nulls.isdisjoint(prompts)


def recognise_text(row: cells.Columns, source: str | None = None, target: str | None = None) -> Shape:
    """As `recognise`, but the conversation has yet to be `completed`."""
    pictures.refuse_other_media(row)
    if (asks_by_images_alone(row) or is_fixed_question(source)) and not is_messages(row.get("chosen")):
        source = source or _NO_QUESTION
        if not target and row.keys().isdisjoint(ANSWERS):
            target = cells.first_of(pictures.CAPTIONS, row)
    if source or target:
        messages, name, used = _from_columns(row, source, target)
    else:
        messages, name, used = _from_known_columns(row)
    systems = add_system_prompt(messages, row, used)
    tools = [tool for key in TOOLS if key in row for tool in read_tools(row[key])]
    return Shape(Conversation(messages, tools), name, [*used, *systems, *TOOLS, *IMAGES, variables.COLUMN])


def known_columns(source: str | None, target: str | None) -> frozenset[str]:
    return KNOWN.union(columns_in(source), columns_in(target))


def columns_in(spec: str | None) -> list[str]:
    """The columns that a column name or a format string may refer to."""
    if spec is None:
        return []
    fields = _FIELD.findall(spec) or [spec]
    return [column_key(name) for field in fields for name in (field, re.split(r"[.\[]", field)[0])]


def is_fixed_question(spec: str | None) -> bool:
    """Whether `src_txt` is a text with a place for an image, and names no column."""
    return spec is not None and pictures.PLACEHOLDER in spec and not _FIELD.search(spec)


def fill(spec: str, row: cells.Columns, node: str) -> Any:
    """A column's value, or a format string with each `{column}`, `{column[0]}` or `{column.key}` filled in."""
    if is_fixed_question(spec):
        return spec
    if column_key(spec) in row or not _FIELD.search(spec):
        return _look_up(spec, row, node)

    def replace(match: re.Match[str]) -> str:
        if match.group(1) is None:
            return match.group()[0]
        value = "" if column_key(match.group(1)) in row.nulls else _look_up(match.group(1), row, node)
        if isinstance(value, list):
            return " ".join(cells.text(item, match.group()) for item in value)
        return cells.text(value, match.group())

    return _syntax(spec).sub(replace, spec)


def _syntax(spec: str) -> re.Pattern[str]:
    """Doubled braces are escapes only in a string that opens one, so JSON can be written as it is."""
    return _BRACES_OR_FIELD if "{{" in spec else _FIELD


def is_unfilled(source: str | None, row: cells.Columns) -> bool:
    """Whether a format string in `src_txt` gives only its own words, because all of its columns are empty."""
    if source is None or column_key(source) in row:
        return False
    values = [fill(f"{{{name}}}", row, "src_txt") for name in _syntax(source).findall(source) if name]
    return bool(values) and not "".join(values).strip()


def _look_up(path: str, row: cells.Columns, node: str) -> Any:
    if column_key(path) in row:
        return row[column_key(path)]
    column = re.split(r"[.\[]", path)[0]
    row.refuse_null([column])
    if column_key(column) not in row:
        raise RowError(f"preprocessor.{node} names {column!r}, which the row lacks. {suggest(column, row)}".rstrip("."))
    value = row[column_key(column)]
    for index, key in _STEP.findall(path[len(column) :]):
        try:
            value = cells.structure(value, column)[int(index) if index else key]
        except (LookupError, TypeError):
            raise RowError(f"preprocessor.{node} names {path!r}, which the row lacks") from None
    return value


def _from_known_columns(row: cells.Columns) -> tuple[list[Message], str, list[str]]:
    if is_message(row):
        raise RowError("the row is a single message. Put each conversation's messages in one row, under `messages`")
    column = cells.first_of(MESSAGES, row)
    if column:
        messages = read_messages(row[column], column)
        name = "OpenAI messages" if column == "messages" else "ShareGPT"
        if "chosen" in row and messages and messages[-1]["role"] != "assistant":
            return joined(messages, row["chosen"], "chosen"), _pairs(name), [column, "chosen"]
        return messages, name, [column]
    if "chosen" in row and not row.keys() & {*PROMPTS, *CONTEXTS}:
        return _preferred_dialogue(row["chosen"], "chosen"), _pairs("whole conversations"), ["chosen"]
    return _from_columns(row, None, None)


def _from_columns(row: cells.Columns, source: str | None, target: str | None) -> tuple[list[Message], str, list[str]]:
    free = row.keys() - {*columns_in(source), *columns_in(target)}
    source_name, target_name = _prompt_and_answer(row, free, source, target)
    question = "" if column_key(source_name) in IMAGES else fill(source_name, row, "src_txt")
    answer = fill(target_name, row, "tgt_txt")
    used = [*columns_in(source_name), *columns_in(target_name), "history"]
    if not source and not isinstance(question, list):
        contexts = [key for key in CONTEXTS if key in free and key != source_name]
        parts = [cells.text(row[key], key) for key in (source_name, *contexts)]
        question = account().options.input_separator.join(part for part in parts if part.strip())
        used += contexts
    if target_name == "chosen" and isinstance(question, str) and _SPEAKER.match(question):
        messages = _preferred_dialogue(question + cells.text(answer, target_name), source_name)
    else:
        messages = joined(_history(row) + _questions(question, source_name), answer, target_name)
    reasoning = next((key for key in REASONING if key in free and row[key]), None)
    if reasoning:
        messages[-1]["reasoning_content"] = cells.text(row[reasoning], reasoning)
        used.append(reasoning)
    name = _NAMES.get((source_name, target_name), f"{source_name}/{target_name}")
    if target_name == "chosen":
        name = _pairs(name)
    elif "chosen" in free:
        name += f", training on {target_name} and not on chosen"
    return messages, name, used


def _prompt_and_answer(row: cells.Columns, free: set[str], source: str | None, target: str | None) -> tuple[str, str]:
    """Each is what the user named, or else the only one of the `free` columns that it could be."""
    prompts = free.intersection(PROMPTS) or free & {"input"}
    answers = free.intersection(ANSWERS) or free & {"chosen"} or free.intersection(RARE_ANSWERS)
    if "instruction" in prompts and "output" in answers and "question" not in prompts:
        prompts, answers = {"instruction"}, {"output"}
    if "prompt" in prompts and is_messages(row["prompt"]):  # TRL's, beside the column that it was made from.
        prompts = {"prompt"}
    if (source or len(prompts) == 1) and (target or len(answers) == 1):
        return source or prompts.pop(), target or answers.pop()
    if not source and len(prompts) > 1:
        rivals = ", ".join(key for key in row if key in prompts)
        raise RowError(f"can't tell the prompt from the columns {rivals}. {_ASK}")
    lacking: list[str] = []
    if not (source or prompts):
        lacking += PROMPTS + MESSAGES
    if not (target or answers):
        lacking += ANSWERS
    row.refuse_null(lacking)
    unanswered = ". Rows with no answer are for trainer.type=grpo or distill" if lacking == list(ANSWERS) else ""
    if not (source or target or prompts or answers):
        unanswered = ". Rows of a text and a label are for trainer.type=classify"
    columns = ", ".join(row) or "(none)"
    raise RowError(f"can't tell the prompt and the answer from the columns {columns}. {_ASK}{unanswered}")


def _pairs(name: str) -> str:
    return f"preference pairs ({name}), training on chosen"


def _history(row: cells.Columns) -> list[Message]:
    turns = cells.items(row.get("history"), "history")
    if turns and all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        return [message for question, answer in turns for message in exchange(question, answer, "a turn of history")]
    if not all(isinstance(turn, Mapping) for turn in turns):
        raise RowError("history must be a list of [question, answer] pairs")
    return read_messages(turns, "history")


def is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    keys = set(map(column_key, first)) if isinstance(first, Mapping) else set()
    return keys >= {"from", "value"} or ("role" in keys and bool(keys & {"content", "tool_calls", "parts", "refusal"}))


def _questions(value: Any, what: str) -> list[Message]:
    if not is_messages(value):
        return [{"role": "user", "content": _one_text(value, what)}]
    return as_context(read_messages(value, what))


def read_answer(value: Any, what: str) -> list[Message]:
    messages = read_messages(value, what)
    if not any(message["role"] == "assistant" for message in messages):
        raise RowError(f"{what} must hold an answer, but has only the role {messages[-1]['role']}")
    return messages


def joined(prompt: list[Message], answer: Any, what: str) -> list[Message]:
    if not is_messages(answer):
        return [*prompt, {"role": "assistant", "content": _one_text(answer, what)}]
    messages = read_answer(answer, what)
    question = prompt[-1]["content"].strip()
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    asked = [index for index in questions if messages[index]["content"].strip() == question]
    if messages[0]["role"] not in ("system", "user") or not (asked or prompt[-1]["role"] == "user"):
        return prompt + messages
    if not asked:
        raise RowError(f"{what} is a whole conversation, but the row's prompt is not in it. Remove one of the two")
    # Some sets give the whole conversation as the answer, with the prompt in it.
    repeated, new = messages[: asked[-1] + 1], messages[asked[-1] + 1 :]
    context = prompt if len(prompt) > len(repeated) else as_context(repeated)
    return context + new


def as_context(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _one_text(value: Any, what: str) -> str:
    if isinstance(value, list):
        raise RowError(
            f"{what} is a list. In preprocessor.src_txt or preprocessor.tgt_txt, "
            f"'{{{what}}}' joins its items and '{{{what}[0]}}' takes the first"
        )
    return cells.text(value, what)


def _preferred_dialogue(value: Any, what: str) -> list[Message]:
    """Of a preferred dialogue, only the last answer is preferred."""
    *context, last = dialogue(value, what)
    return [*as_context(context), last]


def dialogue(value: Any, what: str) -> list[Message]:
    """Messages, or a transcript that starts `Human:`."""
    if isinstance(value, str) and _SPEAKER.match(value):
        parts = _SPEAKER.split(value)[1:]
        value = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    elif not is_messages(value):
        raise RowError(f"{what} is no conversation, and the row has no prompt. {_ASK}")
    return read_messages(value, what)
