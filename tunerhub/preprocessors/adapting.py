"""Finding out what a template would refuse or leave out, and which steps of the prelude make up for it."""

import json
from collections.abc import Collection
from typing import Any

from tunerhub.preprocessors import prelude
from tunerhub.preprocessors.cells import as_json
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.prelude import Prelude
from tunerhub.preprocessors.renderer import MARK, OTHER_MARK, QUESTION, Renderer

NOTES = {
    "reasoning_as_text": "the template has no place for reasoning, so it goes in <think> tags before the answer",
    "reasoning_as_thinking": "the template reads reasoning from `thinking`, so it is copied there",
    "call_ids": "the template writes the ids of tool calls, so those that are missing or unfit are made up",
    "arguments_as_text": "the template takes a call's arguments as text, so they are written as JSON",
    "calls_as_text": "the template can't write the tool calls, so they and their results are written as text",
    "tools_as_text": "the template can't write the tools, so their schemas go in the system prompt",
    "system_as_user": "the template has no place for a system prompt, so it goes before the first user message",
    "drop_empty_system": "the system prompt is empty, so the template is given none",
    "cut_empty_system": "the system prompt is empty, so its turn is left out, and so is the template's default",
}
"""What the audit says of a row that a step rewrites. Stored runs are known to have needed a step by these words."""

_TOOL_MARK = "739182046503"
TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": _TOOL_MARK,
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}
_ID = "c0001n000"


def needed_steps(renderer: Renderer, tools_as_text: bool) -> Prelude:
    """The steps that the renderer's template needs for conversations of every kind."""
    steps = prelude.step("calls_as_text") if tools_as_text else _call_steps(renderer)
    if _reads_thinking(renderer):
        steps |= prelude.step("reasoning_as_thinking")
    elif not _takes_reasoning(renderer):
        steps |= prelude.step("reasoning_as_text")
    if tools_as_text or not renderer.shows(_TOOL_MARK, [QUESTION], [TOOL]):
        steps |= prelude.step("tools_as_text")
    if not renderer.shows(MARK, [{"role": "system", "content": MARK}, QUESTION]):
        steps |= prelude.step("system_as_user")
    return steps


def takes_only_parts(renderer: Renderer) -> bool:
    """As LLaVA's does, which writes nothing of a message whose content is a text."""
    as_parts = {"role": "user", "content": [{"type": "text", "text": MARK}]}
    return not renderer.shows(MARK, [{"role": "user", "content": MARK}]) and renderer.shows(MARK, [as_parts])


def steps_used(conversation: Conversation, steps: Collection[str]) -> set[str]:
    """Those of the steps that rewrite this conversation."""
    used = set()
    if any("reasoning_content" in message for message in conversation.messages):
        used |= {"reasoning_as_text", "reasoning_as_thinking"}
    if has_calls(conversation):
        used |= {"call_ids", "arguments_as_text", "calls_as_text"}
    if conversation.tools:
        used.add("tools_as_text")
    first = conversation.messages[0]
    if first["role"] == "system" and not first["content"]:
        used |= {"drop_empty_system", "cut_empty_system"}
    gains_system = "default_system" in steps or (conversation.tools and "tools_as_text" in steps)
    if gains_system or first["role"] == "system":
        used.add("system_as_user")
    return used.intersection(steps)


def has_calls(conversation: Conversation) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in conversation.messages)


def with_plain_arguments(message: Message, steps: Collection[str]) -> Message:
    """A call's arguments as text where the prelude would write them so, since its `tojson` turns 1.50 into 1.5."""
    if "tool_calls" not in message:
        return message
    as_text = "calls_as_text" in steps or "arguments_as_text" in steps
    calls = []
    for call in message["tool_calls"]:
        text = as_json(call["function"]["arguments"])
        calls.append({**call, "function": {**call["function"], "arguments": text if as_text else json.loads(text)}})
    return {**message, "tool_calls": calls}


def reasoning_as_text(message: Message) -> Message:
    """For an answer that no template writes: an encoder-decoder's, or one whose reasoning the template strips."""
    if "reasoning_content" not in message:
        return message
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    return others | {"content": f"<think>\n{message['reasoning_content'].strip()}\n</think>\n\n{message['content']}"}


def _reads_thinking(renderer: Renderer) -> bool:
    """As gpt-oss's does. Only some releases of transformers fill that key, and none replaces one that is given."""
    answer = {"role": "assistant", "content": "Hi", "reasoning_content": OTHER_MARK, "thinking": MARK}
    return renderer.shows(MARK, [QUESTION, answer])


def _takes_reasoning(renderer: Renderer) -> bool:
    """Also true of a template that strips <think> tags: a turn is then rebuilt from the generation prompt."""
    answer = {"role": "assistant", "content": "Hi", "reasoning_content": MARK}
    return renderer.shows(MARK, [QUESTION, answer]) or not renderer.shows(MARK, [QUESTION, reasoning_as_text(answer)])


def _call_steps(renderer: Renderer) -> Prelude:
    arguments = {"key": MARK}
    if _writes_call(renderer, arguments, _ID):
        return _id_steps(renderer, arguments)
    if _writes_call(renderer, as_json(arguments), _ID):
        return prelude.step("arguments_as_text") | _id_steps(renderer, as_json(arguments))
    return prelude.step("calls_as_text")


def _id_steps(renderer: Renderer, arguments: Any) -> Prelude:
    """Some templates tie results to calls by their ids, and Mistral's take only nine characters."""
    if not _writes_call(renderer, arguments, f"call_{_ID}"):
        return prelude.call_ids(len(_ID))
    with_ids = renderer.render(_exchange(arguments, _ID), [TOOL])
    ignores_ids = renderer.shows(with_ids, _exchange(arguments, None), [TOOL])
    return {} if ignores_ids else prelude.call_ids(None)


def _writes_call(renderer: Renderer, arguments: Any, call_id: str) -> bool:
    exchange = _exchange(arguments, call_id)
    return renderer.shows(MARK, exchange[:2], [TOOL]) and renderer.shows(OTHER_MARK, exchange, [TOOL])


def _exchange(arguments: Any, call_id: str | None) -> list[Message]:
    call = {"type": "function", "function": {"name": "look_up", "arguments": arguments}}
    result = {"role": "tool", "content": OTHER_MARK}
    if call_id:
        call = {"id": call_id, **call}
        result["tool_call_id"] = call_id
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
