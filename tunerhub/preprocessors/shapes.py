"""Recognising what a row's columns mean. Where that isn't certain, the user is asked."""

import re
from collections.abc import Collection, Mapping, Sized
from typing import Any, NamedTuple

from tunerhub.data.rows import column_key, is_message
from tunerhub.errors import RowError, suggest
from tunerhub.preprocessors import cells, providers
from tunerhub.preprocessors.calls import read_tools
from tunerhub.preprocessors.keys import MEDIA
from tunerhub.preprocessors.messages import Conversation, Message, exchange, read_messages, read_text

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "query", "prompt", "question", "problem", "src_txt", "user", "human")
CONTEXTS = ("input", "context")
ANSWERS = ("output", "response", "completion", "answer", "solution", "target", "tgt_txt", "assistant")
SYSTEMS = ("system", "system_prompt")
REASONING = ("reasoning_content", "reasoning", "thinking")
TOOLS = ("tools", "functions")
TEXTS = ("text", "content", "response")
KNOWN = frozenset(
    (*MESSAGES, *PROMPTS, *CONTEXTS, *ANSWERS, *SYSTEMS, *TOOLS, *TEXTS, "history", "chosen", "input_ids", "labels")
).union(providers.COLUMNS)

_NAMES = {("instruction", "output"): "Alpaca", ("instruction", "response"): "Dolly"}
_ASK = (
    "Set preprocessor.src_txt and preprocessor.tgt_txt to the columns of the prompt and the answer, "
    "or to format strings such as '{title}: {body}'"
)
_FIELD = re.compile(r"\{([^{}\"'\n]+)\}")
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
    others = row.keys() & (KNOWN - {*TEXTS, "labels"})
    orphan = "response" in row and bool(row.nulls & {*PROMPTS, *CONTEXTS})
    return len(row.keys() & set(TEXTS)) == 1 and not others and not orphan and not is_message(row)


def refuse_media(row: cells.Columns) -> None:
    for key in (*MEDIA, "pixel_values", "input_features"):
        if key in row and (not isinstance(row[key], Sized) or len(row[key])):
            raise RowError(f"the row has {key!r}; tunerhub trains on text only")


def recognise(row: cells.Columns, source: str | None, target: str | None) -> Shape:
    """The conversation in a row whose keys are lower-case."""
    refuse_media(row)
    if is_message(row) and not (source or target):
        raise RowError("the row is a single message. Put each conversation's messages in one row, under `messages`")
    column = next((key for key in MESSAGES if key in row), None)
    if column and not (source or target):
        messages = read_messages(row[column], column)
        name, used = "OpenAI messages" if column == "messages" else "ShareGPT", [column]
        if "chosen" in row and messages and messages[-1]["role"] != "assistant":
            messages, name, used = joined(messages, row["chosen"], "chosen"), _pairs(name), [column, "chosen"]
    elif "chosen" in row and not (source or target or row.keys() & {*PROMPTS, *CONTEXTS}):
        messages, name, used = _dialogue(row["chosen"], "chosen"), _pairs("whole conversations"), ["chosen"]
    else:
        messages, name, used = _from_columns(row, source, target)
    system = next((read_text(row[key], key) for key in SYSTEMS if key in row and key not in used), "")
    if system.strip() and not any(message["role"] == "system" for message in messages[:1]):
        messages.insert(0, {"role": "system", "content": system})
    elif system.strip() and messages[0]["content"] != system:
        raise RowError("the row has both a system column and a different system message")
    tools = [tool for key in TOOLS if key in row for tool in read_tools(row[key])]
    return Shape(Conversation(messages, tools), name, [*used, *SYSTEMS, *TOOLS])


def known_columns(source: str | None, target: str | None) -> frozenset[str]:
    return KNOWN.union(columns_in(source), columns_in(target))


def columns_in(spec: str | None) -> list[str]:
    """The columns that a column name or a format string may refer to."""
    if spec is None:
        return []
    fields = _FIELD.findall(spec) or [spec]
    return [column_key(name) for field in fields for name in (field, re.split(r"[.\[]", field)[0])]


def fill(spec: str, row: cells.Columns, node: str) -> Any:
    """A column's value, or a format string with each `{column}`, `{column[0]}` or `{column.key}` filled in."""
    if column_key(spec) in row or not _FIELD.search(spec):
        return _look_up(spec, row, node)

    def replace(match: re.Match[str]) -> str:
        if match.group(1) is None:
            return match.group()[0]
        value = "" if column_key(match.group(1)) in row.nulls else _look_up(match.group(1), row, node)
        if isinstance(value, list):
            return " ".join(cells.text(item, match.group()) for item in value)
        return cells.text(value, match.group())

    # Doubled braces are escapes only in a string that opens one, so JSON can be written as it is.
    return re.sub(rf"\{{\{{|\}}\}}|{_FIELD.pattern}" if "{{" in spec else _FIELD.pattern, replace, spec)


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


def _from_columns(row: cells.Columns, source: str | None, target: str | None) -> tuple[list[Message], str, list[str]]:
    taken = {*columns_in(source), *columns_in(target)}
    free = [key for key in row if key not in taken]
    prompts = [key for key in PROMPTS if key in free] or [key for key in CONTEXTS[:1] if key in free]
    answers = [key for key in ANSWERS if key in free] or [key for key in ("chosen",) if key in free]
    if "instruction" in prompts and "output" in answers and "question" not in prompts:
        prompts, answers = ["instruction"], ["output"]
    if (not source and len(prompts) != 1) or (not target and len(answers) != 1):
        lacking = {*(() if source or prompts else (*PROMPTS, *MESSAGES)), *(() if target or answers else ANSWERS)}
        row.refuse_null(lacking)
        raise RowError(f"can't tell the prompt and the answer from the columns {', '.join(row) or '(none)'}. {_ASK}")
    question = fill(source, row, "src_txt") if source else row[prompts[0]]
    answer = fill(target, row, "tgt_txt") if target else row[answers[0]]
    source_name, target_name = source or prompts[0], target or answers[0]
    used = [*columns_in(source_name), *columns_in(target_name), "history"]
    if not source and not isinstance(question, list):
        contexts = [key for key in CONTEXTS if key in free and key != source_name]
        parts = [cells.text(row[key], key) for key in (source_name, *contexts)]
        question, used = "\n\n".join(part for part in parts if part.strip()), used + contexts
    transcript = target_name == "chosen" and isinstance(question, str) and _SPEAKER.match(question)
    if transcript:
        messages = _dialogue(question + cells.text(answer, target_name), source_name)
    else:
        messages = joined(_history(row) + _questions(question, source_name), answer, target_name)
    if reasoning := next((key for key in REASONING if key in free and row[key]), None):
        messages[-1]["reasoning_content"] = cells.text(row[reasoning], reasoning)
        used.append(reasoning)
    name = _NAMES.get((source_name, target_name), f"{source_name}/{target_name}")
    if "chosen" in free and target_name != "chosen":
        name += f", training on {target_name} and not on chosen"
    return messages, _pairs(name) if target_name == "chosen" else name, used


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
    return _as_context(read_messages(value, what))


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
    asked = [at for at, turn in enumerate(messages) if turn["role"] == "user" and turn["content"].strip() == question]
    if messages[0]["role"] not in ("system", "user") or not (asked or prompt[-1]["role"] == "user"):
        return prompt + messages
    if not asked:
        raise RowError(f"{what} is a whole conversation, but the row's prompt is not in it. Remove one of the two")
    # Some sets give the whole conversation as the answer, with the prompt in it.
    repeated, new = messages[: asked[-1] + 1], messages[asked[-1] + 1 :]
    return (prompt if len(prompt) > len(repeated) else _as_context(repeated)) + new


def _as_context(messages: list[Message]) -> list[Message]:
    return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def _one_text(value: Any, what: str) -> str:
    if isinstance(value, list):
        raise RowError(
            f"{what} is a list. In preprocessor.src_txt or preprocessor.tgt_txt, "
            f"'{{{what}}}' joins its items and '{{{what}[0]}}' takes the first"
        )
    return cells.text(value, what)


def _dialogue(value: Any, what: str) -> list[Message]:
    """Of a preferred dialogue, only the last answer is preferred."""
    *context, last = dialogue(value, what)
    return [*_as_context(context), last]


def dialogue(value: Any, what: str) -> list[Message]:
    """Messages, or a transcript that starts `Human:`."""
    if isinstance(value, str) and _SPEAKER.match(value):
        parts = _SPEAKER.split(value)[1:]
        value = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    elif not is_messages(value):
        raise RowError(f"{what} is no conversation, and the row has no prompt. {_ASK}")
    return read_messages(value, what)
