"""Messages in their many spellings, brought to the one that chat templates read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunerhub.data.rows import ROLES, column_key
from tunerhub.errors import RowError, brief
from tunerhub.preprocessors import cells

Message = dict[str, Any]

_REASONING = ("reasoning_content", "reasoning", "thinking")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")


@dataclass
class Conversation:
    messages: list[Message]
    """An assistant message with `weight: 0` is context only."""
    tools: list[dict[str, Any]] = field(default_factory=list)


def read_messages(value: Any, what: str) -> list[Message]:
    messages: list[Message] = []
    for number, item in enumerate(cells.items(value, what), 1):
        name = f"message {number}"
        given = cells.structure(item, name) if isinstance(item, str) and item.lstrip().startswith("{") else item
        if not isinstance(given, Mapping):
            raise RowError(f"{name} must have a role and content, but is {brief(item, 60)}")
        given = cells.by_key(given)
        if "role" not in given and "from" not in given and given.keys() & {"human", "user"}:
            messages += exchange(given.get("human", given.get("user")), given.get("assistant"), name)
            continue
        message = _message(given, name)
        is_call = ROLES[column_key(given.get("role", given.get("from")))] == "call"
        if is_call and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def exchange(question: Any, answer: Any, what: str) -> list[Message]:
    if question is None or answer is None:
        raise RowError(f"{what} needs both a question and an answer")
    return [
        {"role": "user", "content": cells.text(question, what)},
        {"role": "assistant", "content": cells.text(answer, what)},
    ]


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for item in cells.items(value, "tools"):
        tool = cells.structure(item, "a tool")
        if not isinstance(tool, Mapping):
            raise RowError(f"a tool must be a JSON schema, but is {brief(item, 60)}")
        tools.append(dict(tool) if "function" in tool else {"type": "function", "function": dict(tool)})
    return tools


def _message(given: dict[str, Any], name: str) -> Message:
    written = given.get("role", given.get("from"))
    if written is None:
        raise RowError(f"{name} has no role")
    if (role := ROLES.get(column_key(written))) is None:
        raise RowError(f"{name} has the role {written!r}; expected system, user, assistant or tool")
    content = next((given[key] for key in ("content", "value", "text") if key in given), None)
    if role == "call":
        role, content, given = "assistant", "", {**given, "tool_calls": content}
    message: Message = {"role": role, "content": ""}
    if isinstance(content, list) and role == "tool" and not all(map(_is_text_part, content)):
        message["content"] = cells.as_json(content)
    elif isinstance(content, list):
        _add_parts(message, content, name)
    elif content is not None:
        message["content"] = cells.text(content, name)
    if role == "assistant":
        _add_answer_fields(message, given, name)
    if content is None and not message.keys() & {"tool_calls", "reasoning_content"}:
        raise RowError(f"{name} has no content")
    message.update({key: str(given[key]) for key in ("name", "tool_call_id") if key in given})
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text"


def _add_parts(message: Message, parts: list[Any], name: str) -> None:
    for item in parts:
        if not (isinstance(item, Mapping) and "type" in item):
            raise RowError(f"the content of {name} is a list, but {brief(item, 40)} is not a part with a type")
        part = cells.by_key(item)
        kind = column_key(part.get("type"))
        value = next((part[key] for key in ("text", "value", "content", kind) if key in part), None)
        if any(word in kind for word in MEDIA):
            raise RowError(f"{name} has a part of type {kind!r}; tunerhub trains on text only")
        if kind in ("text", "input_text", "output_text", "refusal") and value is not None:
            message["content"] += cells.text(value, name)
        elif kind in _REASONING and value is not None:
            message["reasoning_content"] = message.get("reasoning_content", "") + cells.text(value, name)
        elif kind in ("tool_call", "tool_use"):
            message.setdefault("tool_calls", []).append(_call(part if value is None else value, name))
        else:
            raise RowError(f"{name} has a part of type {kind!r}; expected text, reasoning or tool_call, with a value")


def _add_answer_fields(message: Message, given: dict[str, Any], name: str) -> None:
    if reasoning := next((given[key] for key in _REASONING if given.get(key)), None):
        message["reasoning_content"] = cells.text(reasoning, f"the reasoning of {name}")
    for key in ("tool_calls", "function_call"):
        if calls := [_call(call, name) for call in cells.items(given.get(key), f"the tool call of {name}")]:
            message.setdefault("tool_calls", []).extend(calls)
    weight = next((given[key] for key in ("weight", "loss", "loss_weight", "train") if key in given), 1)
    if weight not in (0, 1, "0", "1"):
        raise RowError(f"{name} has the weight {weight!r}; expected 0 or 1")
    if not int(weight):
        message["weight"] = 0


def _call(value: Any, name: str) -> dict[str, Any]:
    call = cells.structure(value, f"the tool call of {name}")
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and function.get("name")):
        raise RowError(f"the tool call of {name} has no name: {brief(value, 60)}")
    given = next((function[key] for key in ("arguments", "parameters", "input") if key in function), None)
    arguments = cells.structure(given, f"the `arguments` of {name}") or {}
    with_id = {"id": str(call["id"])} if call.get("id") else {}
    return {**with_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
