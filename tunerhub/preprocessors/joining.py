"""Messages of one role in a row, as one turn. Each keeps its own loss."""

from itertools import groupby
from operator import itemgetter

from tunerhub.errors import RowError
from tunerhub.preprocessors import calls
from tunerhub.preprocessors.messages import Message

_WAY_OUT = "Mend the row, or set preprocessor.repeated_roles=keep"


def joined(messages: list[Message]) -> list[Message]:
    """Tools' results stay apart, since each answers its own call."""
    turns = []
    for role, group in groupby(messages, itemgetter("role")):
        run = list(group)
        turns += [_one_turn(run)] if len(run) > 1 and role in ("user", "assistant") else run
    return turns


def _one_turn(run: list[Message]) -> Message:
    role = run[0]["role"]
    names = {message["name"] for message in run if "name" in message}
    if len(names) > 1:
        raise RowError(f"messages in a row have the names {', '.join(sorted(names))}, so are no one turn. {_WAY_OUT}")
    turn: Message = {"role": role, "content": "".join(message["content"] for message in run)}
    if names:
        turn["name"] = names.pop()
    images = [image for message in run for image in message.get("images", ())]
    if images:
        turn["images"] = images
    return turn | _reasoning_and_calls(run) | _weights(run) if role == "assistant" else turn


def _reasoning_and_calls(run: list[Message]) -> Message:
    """A template writes a turn's reasoning, then its text, then its calls."""
    keys = ("reasoning_content", "content", "tool_calls")
    order = [place for message in run for place, key in enumerate(keys) if message.get(key)]
    if order != sorted(order):
        raise RowError(
            "answers in a row have text after a call, or reasoning after text, but one turn has its reasoning first "
            f"and its calls last. {_WAY_OUT}"
        )
    parts: Message = {}
    reasoned = [message for message in run if message.get("reasoning_content")]
    if len(set(map(_text_weight, reasoned))) > 1:
        raise RowError(f"only some of the reasoning of answers in a row has loss. {_WAY_OUT}")
    if reasoned:
        parts["reasoning_content"] = "".join(message["reasoning_content"] for message in reasoned)
    made = [calls.with_weight(call, one.get("weight", 1)) for one in run for call in one.get("tool_calls", ())]
    return parts | {"tool_calls": made} if made else parts


def _weights(run: list[Message]) -> Message:
    if not any(message.get("weight", 1) for message in run):
        return {"weight": 0}
    stretches: list[list[int]] = []
    start = 0
    for message in run:
        weight = _text_weight(message)
        if (message["content"] or message.get("reasoning_content")) and (not stretches or stretches[-1][1] != weight):
            stretches.append([start, weight])
        start += len(message["content"])
    if len(stretches) > 1:
        return {"text_weights": stretches}
    return {"text_weight": 0} if stretches and not stretches[0][1] else {}


def _text_weight(message: Message) -> int:
    return message.get("weight", 1) * message.get("text_weight", 1)
