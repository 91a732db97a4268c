"""Rewriting the parts of a conversation that a template would refuse or leave out, so that nothing is lost."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from tunerhub.preprocessors.cells import as_json
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.renderer import MARK, OTHER_MARK, QUESTION, Renderer

_CALLS_AS_TEXT = "the template can't write the tool calls, so they and their results are written as text"
_TOOLS_AS_TEXT = "the template can't write the tools, so their schemas go in the system prompt"
_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": MARK,
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}


class Adapter:
    def __init__(self, renderer: Renderer, note: Callable[[str], None]) -> None:
        self.renderer, self.note = renderer, note

    def adapt(self, conversation: Conversation) -> Conversation:
        messages, tools = conversation.messages, conversation.tools
        if any("reasoning_content" in message for message in messages) and not self.takes_reasoning:
            self.note("the template has no place for reasoning, so it goes in <think> tags before the answer")
            messages = [reasoning_as_text(message) for message in messages]
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            if self.call_style is None:
                self.note(_CALLS_AS_TEXT)
                messages = _calls_as_text(messages)
            else:
                messages = _with_ids([_arguments_as(self.call_style, message) for message in messages])
        if tools and not self.takes_tools:
            self.note(_TOOLS_AS_TEXT)
            messages, tools = _tools_as_text(messages, tools), []
        if messages[0]["role"] == "system" and not self.takes_system:
            self.note("the template has no place for a system prompt, so it goes before the first user message")
            messages = _system_as_user(messages)
        return Conversation(messages, tools)

    @cached_property
    def takes_system(self) -> bool:
        return self.renderer.shows(MARK, [{"role": "system", "content": MARK}, QUESTION])

    @cached_property
    def takes_tools(self) -> bool:
        return self.renderer.shows(MARK, [QUESTION], [_TOOL])

    @cached_property
    def takes_reasoning(self) -> bool:
        """Also true of a template that strips <think> tags: a turn is then rebuilt from the generation prompt."""
        answer = {"role": "assistant", "content": "Hi", "reasoning_content": MARK}
        shows = self.renderer.shows
        return shows(MARK, [QUESTION, answer]) or not shows(MARK, [QUESTION, reasoning_as_text(answer)])

    @cached_property
    def call_style(self) -> type | None:
        """Whether the template wants a call's arguments as a dict or as a str; None if it can't write calls."""
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"key": MARK}}}
        for style in (dict, str):
            asked = _arguments_as(style, {"role": "assistant", "content": "", "tool_calls": [call]})
            exchange = _with_ids([QUESTION, asked, {"role": "tool", "content": OTHER_MARK}])
            if self.renderer.shows(MARK, exchange[:2], [_TOOL]) and self.renderer.shows(OTHER_MARK, exchange, [_TOOL]):
                return style
        return None

    def versions(self, conversation: Conversation) -> Iterator[Conversation]:
        """Ways to write a conversation, best first, for a template that refuses or loses some use of tools."""
        yield self.adapt(conversation)
        messages, tools = conversation.messages, conversation.tools
        if any("tool_calls" in message for message in messages):
            yield self.adapt(Conversation([_without_ids(message) for message in messages], tools))
            self.note(_CALLS_AS_TEXT)
            yield self.adapt(Conversation(_calls_as_text(messages), tools))
        if tools:
            self.note(_TOOLS_AS_TEXT)
            yield self.adapt(Conversation(_tools_as_text(_calls_as_text(messages), tools)))


def _without_ids(message: Message) -> Message:
    calls = {"tool_calls": [_without(call, "id") for call in message["tool_calls"]]} if "tool_calls" in message else {}
    return _without(message, "tool_call_id") | calls


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def reasoning_as_text(message: Message) -> Message:
    if "reasoning_content" not in message:
        return message
    content = f"<think>\n{message['reasoning_content'].strip()}\n</think>\n\n{message['content']}"
    return {**_without(message, "reasoning_content"), "content": content}


def _arguments_as(style: type, message: Message) -> Message:
    if style is dict or "tool_calls" not in message:
        return message
    calls = [
        {**call, "function": {**call["function"], "arguments": as_json(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def _with_ids(messages: list[Message]) -> list[Message]:
    """Some templates insist on ids that tie results to calls. Mistral's have nine characters."""
    result: list[Message] = []
    waiting: list[str] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{"id": f"c{index:04}n{n:03}", **call} for n, call in enumerate(message["tool_calls"])]
            message, waiting = {**message, "tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.pop(0), **message}
        result.append(message)
    return result


def _calls_as_text(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            written = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        else:
            calls = [
                f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())
            ]
            content = "\n".join(filter(None, [message["content"], *calls]))
            written = {**_without(message, "tool_calls"), "content": content}
        if after_result and written["role"] == "user":  # Many templates insist that the roles alternate.
            written["content"] = f"{result.pop()['content']}\n{written['content']}"
        result.append(written)
        after_result = message["role"] == "tool"
    return result


def _tools_as_text(messages: list[Message], tools: list[Any]) -> list[Message]:
    text = "You can call these tools:\n<tools>\n" + "\n".join(map(as_json, tools)) + "\n</tools>"
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _system_as_user(messages: list[Message]) -> list[Message]:
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{**system, "role": "user"}, *rest]
