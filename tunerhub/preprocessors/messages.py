"""Messages in their many spellings, brought to the one that chat templates read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from tunerhub.data.rows import ROLES, column_key
from tunerhub.data.stats import Level
from tunerhub.errors import RowError, brief
from tunerhub.preprocessors import calls, cells, pictures, providers, unused
from tunerhub.preprocessors.calls import Call
from tunerhub.preprocessors.keys import IMAGES, MEDIA, NO_VIDEO, Keys, account, is_empty, snake_case

Message = dict[str, Any]

_CONTENT = ("content", "value", "text")
_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
_PARTS = re.compile(r"""\s*\[\s*\{\s*["'](text["']|type["']\s*:\s*["']text["'])""")
_CUT_OFF = ("length", "max_tokens", "content_filter")


@dataclass
class Conversation:
    messages: list[Message]
    """An assistant message with `weight: 0` is context only. Where only some of it is, it has `text_weight: 0` for
    its text and reasoning, or `weight: 0` on single calls. One that was joined from several may have `text_weights`:
    where each stretch starts in `content`, and its weight. One with `images` has `<image>` in its text for each."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    findings: set[tuple[Level, str]] = field(default_factory=set)
    """What the audit should say of the row that it was read from."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Its own variables for the chat template, which win over the run's."""

    @property
    def images(self) -> list[Any]:
        """As the row gave them: paths, data URIs or bytes."""
        return [image for message in self.messages for image in message.get("images", ())]

    def refuse_images(self, reader: str) -> None:
        if self.images:
            raise RowError(f"the row has images, which {reader} can't take")

    def trained_answers(self) -> list[int]:
        """The indices of the answers that have loss."""
        answers = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        if not answers:
            raise RowError("the conversation has no assistant message")
        return [index for index in answers if self.messages[index].get("weight", 1)]


@dataclass
class _Turn:
    """A message while it is read."""

    role: str
    what: str
    text: str = ""
    reasoning: str | None = None
    text_weight: int = 1
    calls: list[Call] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    """Its `name` and `tool_call_id`, which are the template's to write."""
    clues: list[str] = field(default_factory=list)
    """As in `calls.Result`."""

    def add_text(self, text: str, weight: int, is_reasoning: bool = False) -> None:
        if not (self.text or self.reasoning):
            self.text_weight = weight
        elif text and weight != self.text_weight and self.role == "assistant":
            raise RowError(
                f"only some of the text and reasoning of {self.what} has loss, but they have it together or not at "
                "all. Give them one weight, or make them separate messages"
            )
        if is_reasoning:
            self.reasoning = (self.reasoning or "") + text
        else:
            self.text += text

    def as_message(self) -> Message:
        message: Message = {"role": self.role, "content": self.text}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        if self.images:
            message["images"] = self.images
        has_text = bool(self.text or self.reasoning or not self.calls)
        has_loss = (has_text and self.text_weight) or any(call.get("weight", 1) for call in self.calls)
        if self.role == "assistant" and not has_loss:
            message["weight"] = 0
            for call in self.calls:
                del call["weight"]
        elif self.role == "assistant" and has_text and not self.text_weight:
            message["text_weight"] = 0
        return message | self.names


def read_messages(value: Any, what: str) -> list[Message]:
    """Reading its own result again changes nothing."""
    turns: list[_Turn] = []
    for number, item in enumerate(cells.items(value, what), 1):
        name = f"message {number}"
        given = cells.structure(item, name) if isinstance(item, str) and item.lstrip().startswith("{") else item
        if not isinstance(given, Mapping):
            raise RowError(f"{name} must have a role and content, but is {brief(item, 60)}")
        keys = Keys(given, name)
        if not keys.left.keys() & {"role", "from"} and keys.left.keys() & {"human", "user", "input"}:
            turns += _exchange(keys)
            continue
        role = _role(keys)
        if role != "call":
            turns += _turns(role, keys)
        elif turns and turns[-1].role == "assistant":
            _add_call_message(turns[-1], keys)
        else:
            turns.append(_add_call_message(_Turn("assistant", name), keys))
    return [turn.as_message() for turn in _with_results_in_order(turns)]


def read_text(value: Any, what: str) -> str:
    """A column's text, which may be given as content parts, and in a table as their JSON."""
    if isinstance(value, str) and _PARTS.match(value):
        value = cells.structure(value, what)
    if not isinstance(value, list):
        return cells.text(value, what)
    turn = _Turn("system", what)
    if _add_parts(turn, value, 1) or turn.images:
        raise RowError(f"{what} holds an image or a tool's result, but must be text")
    return turn.text


def exchange(question: Any, answer: Any, what: str) -> list[Message]:
    if question is None or answer is None:
        raise RowError(f"{what} needs both a question and an answer")
    return [
        {"role": "user", "content": cells.text(question, what)},
        {"role": "assistant", "content": cells.text(answer, what)},
    ]


def _exchange(keys: Keys) -> list[_Turn]:
    answered = keys.take("assistant", "output", "gpt", "bot")
    question, answer = exchange(keys.take("human", "user", "input"), answered, keys.what)
    weight = keys.weight()
    unused.pass_over(keys)
    keys.close()
    return [
        _Turn("user", keys.what, question["content"]),
        _Turn("assistant", keys.what, answer["content"], text_weight=weight),
    ]


def _role(keys: Keys) -> str:
    written = keys.take("role", "from")
    if written is None:
        raise RowError(f"{keys.what} has no role")
    role = ROLES.get(column_key(written))
    if role is None:
        raise RowError(f"{keys.what} has the role {written!r}; expected system, user, assistant or tool")
    for key in ("from", "type"):
        if key in keys.left and ROLES.get(column_key(keys.left[key])) == role:
            keys.take(key)
    return role


def _turns(role: str, keys: Keys) -> list[_Turn]:
    """A message, after the tools' results that some providers put inside it."""
    turn = _Turn(role, keys.what)
    is_answer = role == "assistant"
    providers.translate_message(keys)
    content = keys.take(*_CONTENT, "refusal") if is_answer else keys.take(*_CONTENT)
    weight = keys.weight(is_answer)
    text_weight = weight * keys.weight(is_answer, ("text_weight",))
    results = []
    if isinstance(content, list) and role == "tool" and not _is_parts(content):
        turn.text = cells.as_json(content)
    elif isinstance(content, list):
        results = _add_parts(turn, content, text_weight)
    elif content is not None:
        turn.add_text(cells.text(content, keys.what), text_weight)
    if not keys.left.keys().isdisjoint(IMAGES):
        _add_listed_images(turn, keys)
    if is_answer:
        _add_answer_keys(turn, keys, text_weight)
        turn.calls = [calls.with_weight(call, weight) for call in turn.calls]
    if content is None and not (turn.calls or turn.reasoning or turn.images):
        raise RowError(f"{keys.what} has no content")
    if not (turn.text or turn.reasoning):
        turn.text_weight = min(turn.text_weight, text_weight)
    _add_names(turn, keys)
    unused.pass_over(keys)
    keys.close()
    return results if results and not turn.text else [*results, turn]


def _add_listed_images(turn: _Turn, keys: Keys) -> None:
    """Ollama has them beside the text."""
    listed = pictures.listed(keys.take(*IMAGES), f"the images of {keys.what}")
    if listed and turn.images:
        raise RowError(f"{keys.what} has images in its content, and more beside it. Remove either")
    if listed and pictures.PLACEHOLDER not in turn.text:
        turn.text = pictures.PLACEHOLDER * len(listed) + turn.text
    turn.images += listed


def _add_call_message(turn: _Turn, keys: Keys) -> _Turn:
    """ShareGPT and ms-swift give a call a message of its own, which is a part of the assistant's turn."""
    weight = keys.weight()
    thought, written = calls.split_thought(keys.take(*_CONTENT))
    call = _Turn("assistant", keys.what, reasoning=thought or None, text_weight=weight)
    call.calls = calls.read_calls(written, keys.what)
    _add_answer_keys(call, keys, weight)
    if not call.calls:
        raise RowError(f"{keys.what} has no content")
    _add_names(call, keys)
    unused.pass_over(keys)
    keys.close()
    if call.reasoning:
        turn.add_text(call.reasoning, weight, is_reasoning=True)
    if "tool_call_id" in call.names and len(call.calls) == 1:
        call.calls = [{"id": call.names.pop("tool_call_id"), **call.calls[0]}]
    turn.calls += [calls.with_weight(added, weight) for added in call.calls]
    turn.names = call.names | turn.names
    return turn


def _add_answer_keys(turn: _Turn, keys: Keys, text_weight: int) -> None:
    given = keys.take(*(key for key in _REASONING if keys.left.get(key) is not True))
    if given:
        reasoning = cells.text(given, f"the reasoning of {keys.what}")
        if turn.reasoning and turn.reasoning != reasoning:
            raise RowError(f"{keys.what} has reasoning in its content, and other reasoning beside it. Remove either")
        if not turn.reasoning:
            turn.add_text(reasoning, text_weight, is_reasoning=True)
    if turn.reasoning:
        keys.set_aside("reasoning_details", "thinking_blocks")  # Routers' signed copies of it.
    for key in ("tool_calls", "function_call"):
        turn.calls += calls.read_calls(keys.take(key), keys.what)
    if column_key(keys.left.get("finish_reason", keys.left.get("stop_reason"))) in _CUT_OFF and text_weight:
        account().has_cut_answer = True
    keys.set_aside("finish_reason", "stop_reason")


def _add_names(turn: _Turn, keys: Keys) -> None:
    is_result = turn.role == "tool"
    name = keys.take("name", "tool_name") if is_result else keys.take("name")
    call_id = keys.take("tool_call_id", "tool_use_id", "call_id")
    turn.names = {key: str(value) for key, value in (("name", name), ("tool_call_id", call_id)) if not is_empty(value)}
    if is_result:
        keys.set_aside("is_error", "status")  # A result has no loss, and its text says what went wrong.
        others = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in keys.left.values()]
        turn.clues = [clue for clue in (name, *others) if isinstance(clue, str)]


def _is_parts(content: list[Any]) -> bool:
    """A tool's result may also be a list of records, which is written as JSON."""
    return all(isinstance(item, Mapping) and _is_part_of_result(item) for item in content)


def _is_part_of_result(item: Mapping[str, Any]) -> bool:
    kind = snake_case(str(item.get("type")))
    if _is_media(kind):
        return not item.keys().isdisjoint((kind, "source", "data", "url", "path"))
    return kind in ("text", "tool_result") or any(snake_case(key) in providers.RESULTS for key in item)


def _is_media(kind: str) -> bool:
    return any(word in kind for word in MEDIA)


def _add_parts(turn: _Turn, parts: list[Any], weight: int) -> list[_Turn]:
    """Returns the tools' results among them."""
    results = []
    for number, item in enumerate(parts, 1):
        what = f"part {number} of {turn.what}"
        part = Keys(item if isinstance(item, Mapping) else {}, what)
        providers.translate_part(part)
        kind = part.take("type")
        if kind is None:
            raise RowError(f"the content of {turn.what} is a list, but {brief(item, 40)} is not a part with a type")
        kind = snake_case(str(kind))
        if kind == "tool_result" and turn.role in ("user", "tool"):
            results += _turns("tool", part)
        elif kind != providers.UNREADABLE:
            _add_part(turn, kind, part, weight)
    return results


def _add_part(turn: _Turn, kind: str, part: Keys, text_weight: int) -> None:
    is_answer = turn.role == "assistant"
    if kind in pictures.PART_TYPES:
        turn.add_text(pictures.PLACEHOLDER, text_weight)
        turn.images.append(pictures.source_in(part))
        return
    if _is_media(kind):
        raise RowError(f"{turn.what} has a part of type {kind!r}, but {NO_VIDEO}")
    weight = part.weight(is_answer)
    value = part.take("text", "value", "content", kind)
    if kind in ("tool_call", "tool_use") and is_answer:
        turn.calls.append(calls.with_weight(calls.read_call(value or part.left, turn.what), weight))
        if not value:
            return
    elif value is not None and (kind in _TEXT or (kind in _REASONING and is_answer)):
        turn.add_text(cells.text(value, turn.what), weight * text_weight, is_reasoning=kind in _REASONING)
    else:
        expected = "text, reasoning or tool_call" if is_answer else "text, image or tool_result"
        raise RowError(f"{turn.what} has a part of type {kind!r}; expected {expected}, with a value")
    part.close()


def _with_results_in_order(turns: list[_Turn]) -> list[_Turn]:
    ordered: list[_Turn] = []
    waiting: list[Call] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if role == "tool":
            results = [calls.Result(turn.what, turn.names.get("tool_call_id"), turn.clues) for turn in run]
            run = [run[index] for index in calls.order_of(results, waiting)]
            waiting = waiting[len(results) :]
        else:
            waiting = [call for turn in run for call in turn.calls] or waiting
        ordered += run
    return ordered
