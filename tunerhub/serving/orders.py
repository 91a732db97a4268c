"""From a request to the samples that answer it. This tokenizes, so it runs beside the event loop."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tunerhub.data.images import Image
from tunerhub.errors import RowError, UserError, brief
from tunerhub.generation import asking
from tunerhub.generation.reading import ReplyReader
from tunerhub.generation.replies import TextStream
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.preprocessors import pictures
from tunerhub.preprocessors.calls import named_tools
from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.messages import Conversation, Message, read_messages
from tunerhub.preprocessors.text import Text, TextEncoder
from tunerhub.serving.choices import Choice
from tunerhub.serving.failures import ApiError
from tunerhub.serving.models import Served
from tunerhub.serving.requests import MOST_CHOICES, Asked, ChatRequest, TextRequest

MOST_IMAGES = 32
_PIECE = 16384
_TOO_LONG = "context_length_exceeded"


@dataclass
class Order:
    model: Served
    choices: list[Choice]
    prompt_tokens: int


def chat_order(model: Served, asked: ChatRequest) -> Order:
    preprocessor = model.preprocessor
    with _blaming("messages"):
        messages = read_messages(asked.messages, "messages")
    _refuse_huge(model, [list(map(pictures.without_images, messages)), asked.tools], "messages")
    with _blaming("tools"):
        tools = [] if asked.tool_choice == "none" else named_tools(asked.tools)
        asking.check_texts(preprocessor, tools)
    required = _required_tools(asked.tool_choice, tools)
    with _blaming("messages"):
        conversation = Conversation(_with_images(messages), tools)
        begun = asking.checked_prompt(preprocessor, conversation)
    if required:
        with _blaming("tool_choice"):
            begun = asking.begun_call(preprocessor, conversation, [tool["function"]["name"] for tool in required])
    prompt = _prompt(model, begun.prompt + begun.answer, "messages", begun.images)
    if asked.max_tokens and asked.max_completion_tokens not in (None, asked.max_tokens):
        raise ApiError("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
    choices = [
        Choice(
            sample,
            TextStream(preprocessor, begun.answer),
            ReplyReader(preprocessor, prompt.decoder or begun.prompt, required or tools),
            asked.stop,
            single_call=not asked.parallel_tool_calls,
        )
        for sample in _samples(model, prompt, asked, asked.max_completion_tokens)
    ]
    return Order(model, choices, len(prompt.ids))


def text_order(model: Served, asked: TextRequest) -> Order:
    if len(asked.prompt) * asked.n > MOST_CHOICES:
        raise ApiError(f"n times the number of prompts may be at most {MOST_CHOICES}.", "n")
    given = [_text_prompt(model, text) for text in asked.prompt]
    choices = [
        Choice(sample, TextStream(model.preprocessor, continues=not prompt.decoder), None, asked.stop)
        for prompt in given
        for sample in _samples(model, prompt, asked)
    ]
    return Order(model, choices, sum(len(prompt.ids) for prompt in given))


def _with_images(messages: list[Message]) -> list[Message]:
    """The preprocessor's reader is never told a folder here, so it takes only what a request itself holds."""
    if len(Conversation(messages).images) > MOST_IMAGES:
        raise RowError(f"a request may have at most {MOST_IMAGES} images")
    return [pictures.placed([message], Columns())[0] for message in messages]


def _text_prompt(model: Served, text: str | list[int]) -> Prompt:
    preprocessor = model.preprocessor
    if isinstance(text, list):
        return _prompt(model, text, "prompt")
    _refuse_huge(model, text, "prompt")
    with _blaming("prompt"):
        if preprocessor.decoder_start:
            ids = asking.checked_prompt(preprocessor, Conversation([{"role": "user", "content": text}])).prompt
        else:
            ids = TextEncoder(preprocessor.tokenizer, preprocessor.control_tokens, Text.Options()).opening_ids(text)
    return _prompt(model, ids, "prompt")


def _required_tools(choice: Any, tools: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
    """Those of which the model must call one."""
    if choice in ("auto", "none"):
        return []
    if choice == "required" and tools:
        return tools
    for tool in tools:
        if choice == {"type": "function", "function": {"name": tool["function"]["name"]}}:
            return [tool]
    expected = 'auto or none, or with tools required or {"type": "function", "function": {"name": ...}} for one of them'
    raise ApiError(f"tool_choice = {brief(choice)}: expected {expected}.", "tool_choice")


def _samples(model: Served, prompt: Prompt, asked: Asked, max_completion_tokens: int | None = None) -> Iterator[Sample]:
    left_out = model.defaults.keys() - asked.model_fields_set
    asked = asked.model_copy(update={name: model.defaults[name] for name in left_out})
    longest = max_completion_tokens or asked.max_tokens or model.context
    decoding = Decoding(min(longest, model.context), asked.temperature, asked.top_p)
    for number in range(asked.n):
        yield Sample(prompt, decoding, None if asked.seed is None else (asked.seed % 2**64, number))


def _prompt(model: Served, ids: list[int], param: str, images: Sequence[Image] = ()) -> Prompt:
    if len(ids) > model.context:
        message = f"the prompt has {len(ids):,} tokens, but the model's context is {model.context:,}."
        raise ApiError(message, param, code=_TOO_LONG)
    prompt = Prompt(ids, model.preprocessor.decoder_start, images)
    with _blaming(param):
        model.sampler.check(prompt)
    return prompt


def _refuse_huge(model: Served, given: Any, param: str) -> None:
    """Counts by pieces, and stops early. The margin is for keys and earlier reasoning, which a prompt may lack."""
    most, count = 4 * model.context, 0
    text = "".join(asking.texts_in(given))
    if len(text) <= most:
        return
    for start in range(0, len(text), _PIECE):
        count += len(model.preprocessor.tokenizer.encode(text[start : start + _PIECE], verbose=False))
        if count > most:
            message = f"the request has over {most:,} tokens, but the model's context is {model.context:,}."
            raise ApiError(message, param, code=_TOO_LONG)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        # What follows the cause is advice on a run's config, which a client can't change.
        problem = re.split(r"\. (?=Remove it|Choose an|Is it|Mend the id|With preprocessor|To train)", str(error))[0]
        raise ApiError(f"{param}: {problem.removesuffix('.')}.", param) from error
    except RecursionError as error:
        raise ApiError(f"{param} is nested too deeply.", param) from error
