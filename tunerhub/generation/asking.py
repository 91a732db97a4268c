"""Prompts from conversations that come from outside, which are held to what training would take."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tunerhub import console
from tunerhub.data.examples import first_answer
from tunerhub.data.images import Image, before
from tunerhub.errors import RowError, UserError, brief
from tunerhub.generation.reading import ReplyReader
from tunerhub.generation.replies import Reply
from tunerhub.preprocessors import adapting, pictures, spans
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.renderer import QUESTION, shared_length


class Begun(NamedTuple):
    """A prompt, and the first tokens of its answer."""

    prompt: list[int]
    answer: list[int]
    images: Sequence[Image] = ()


def texts_in(value: Any) -> Iterator[str]:
    """Every string in what JSON gives, keys included."""
    left = [value]
    while left:
        item = left.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            left += [*item, *item.values()]
        elif isinstance(item, list):
            left += item


def check_texts(preprocessor: Preprocessor, value: Any) -> None:
    for text in texts_in(value):
        preprocessor.control_tokens.refuse(text)
        try:
            text.encode()
        except UnicodeError as error:  # An escape in a call's arguments may stand for half a character.
            raise RowError(f"the text {brief(text, 40)} is not valid Unicode") from error


def checked_prompt(preprocessor: Preprocessor, conversation: Conversation) -> Begun:
    """Raises `RowError` if a text would become a control token, or the prompt would leave anything out."""
    messages, tools = conversation.messages, conversation.tools
    check_texts(preprocessor, [list(map(pictures.without_images, messages)), tools])
    if conversation.images:
        prompt = preprocessor.prompt_with_images(messages, tools)
        return Begun(list(prompt.ids), [], prompt.images)
    if isinstance(preprocessor, Chat) and preprocessor.converses:
        encoder = preprocessor.chat_encoder
        plain = [adapting.with_plain_arguments(message, encoder.steps) for message in messages]
        spans.next_prompt(encoder.renderer, Conversation(plain, tools))
    elif not preprocessor.converses:
        is_too_long = len(messages) > 1 and not preprocessor.decoder_start
        if is_too_long or adapting.has_calls(conversation):
            raise RowError("the model has no chat template or was trained on plain text, so it takes one message")
    preprocessor.findings = set()
    ids = preprocessor.prompt_ids(messages, tools) if tools else preprocessor.prompt_ids(messages)
    for level, finding in preprocessor.findings:
        if level == "incomplete":
            raise RowError(f"the prompt does not fit: {finding}")
    return Begun(ids, [])


def begun_call(preprocessor: Preprocessor, conversation: Conversation, names: Sequence[str]) -> Begun:
    """The tokens that all calls of the named tools start with in training. The model can then only go on with one."""
    calls = [_call(min(names), {}), _call(max(names), {"key": "value"})]
    first, second = (_as_trained(preprocessor, conversation, call) for call in calls)
    return first._replace(answer=first.answer[: shared_length(first.answer, second.answer)])


def warn_of_unread_calls(preprocessor: Preprocessor, name: str) -> None:
    """For a template whose calls are in none of the formats that we read."""
    call = _call("look_up", {"key": "value"})
    try:
        trained = _as_trained(preprocessor, Conversation([QUESTION], [adapting.TOOL]), call)
    except UserError:
        return  # Whoever offers it tools is told why it can't take them.
    parts = ReplyReader(preprocessor, trained.prompt, [adapting.TOOL]).feed(
        preprocessor.answer_text(trained.answer), is_last=True
    )
    if Reply.of(parts).tool_calls != call["tool_calls"]:
        console.warn(
            f"the template of {name} writes tool calls in a form that tunerhub can't read, so they stay text. "
            "A run with preprocessor.tool_format=text learns one that it can."
        )


def _call(name: str, arguments: dict[str, Any]) -> Message:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _as_trained(preprocessor: Preprocessor, conversation: Conversation, answer: Message) -> Begun:
    if not (isinstance(preprocessor, Chat) and preprocessor.converses):
        raise RowError("the model's preprocessor can't write a tool call")
    answered = Conversation([*conversation.messages, answer], conversation.tools)
    [example] = preprocessor.encoder_for(answered).encode(answered, "last").examples
    start = first_answer(example.labels)
    return Begun(example.input_ids[:start].tolist(), example.input_ids[start:].tolist(), before(example.images, start))
