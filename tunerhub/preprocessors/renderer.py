"""A chat template as a black box: rendering with it, and learning its habits from small conversations."""

import copy
import datetime
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from tunerhub.errors import RowError, UserError, cause
from tunerhub.preprocessors.control import any_of
from tunerhub.preprocessors.messages import Message
from tunerhub.preprocessors.pictures import as_parts
from tunerhub.preprocessors.prelude import Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Digits, because no template changes their case or escapes them.
MARK, OTHER_MARK = "739182046501", "739182046502"
QUESTION: Message = {"role": "user", "content": "Hello"}
MARKED_ANSWER: Message = {"role": "assistant", "content": MARK}

_DIRECTIVES = [*"aAbBcdDeFHIjmMpSTUwWxXyYzZ", "-d", "-m", "-H", "-I"]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two texts, or two lists of ids, have in common."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def on_date(source: str, date: datetime.date) -> str:
    """A template that reads the clock would give other tokens tomorrow, so a macro of the same name answers it."""
    if "strftime_now" not in source:
        return source
    filters = "".join(f" | replace('%{code}', {_spelt(date, code)!r})" for code in _DIRECTIVES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}" + source


def _spelt(date: datetime.date, code: str) -> str:
    """Windows' strftime refuses the `-` that drops a leading zero."""
    text = date.strftime(f"%{code[-1]}")
    return str(int(text)) if code.startswith("-") else text


def _without_call_weights(message: Message) -> Message:
    """Some templates write a call whole, with every key."""
    if "tool_calls" not in message:
        return message
    calls = [{key: value for key, value in call.items() if key != "weight"} for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


class TemplateError(RowError):
    """The chat template refuses a conversation, or leaves out some of it."""


class Habits(NamedTuple):
    terminator: str
    """What ends an answer, up to its end-of-turn token. Empty if the template writes nothing."""
    closing: str
    """What follows that when the answer is the last message."""
    lead: str
    """What comes between the generation prompt and an answer's text."""


class Renderer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: Template, date: datetime.date) -> None:
        self.tokenizer = tokenizer
        named = template if isinstance(template, dict) else {"default": template}
        if "default" not in named:
            raise UserError("the model has several chat templates, but no default. Set preprocessor.chat_template.")
        self.templates = named
        self.sources = [on_date(named["default"], date), on_date(named.get("tool_use", named["default"]), date)]
        """The Jinja for a conversation without tools and with them, chosen as transformers does."""
        self.control = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self.variables: dict[str, Any] = {}

    def with_variables(self, variables: dict[str, Any]) -> "Renderer":
        """One that passes these to the template, which may then have other habits."""
        other = copy.copy(self)
        other.variables = variables
        vars(other).pop("habits", None)
        return other

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [as_parts(_without_call_weights(message)) for message in messages],
                tools=tools or None,
                chat_template=self.sources[bool(tools)],
                add_generation_prompt=prompt,
                tokenize=False,
                **self.variables,
            )
        except Exception as error:
            raise TemplateError(f"the chat template refuses the conversation ({cause(error)})") from error

    def shows(self, text: str, messages: list[Message], tools: list[Any] | None = None) -> bool:
        """Whether the template accepts a conversation, and writes the text somewhere."""
        is_answered = messages[-1]["role"] == "assistant"
        for prompt in [False] if is_answered else [False, True]:
            with suppress(RowError):
                if text in self.render(messages, tools, prompt):
                    return True
        return False

    @cached_property
    def habits(self) -> Habits:
        try:
            prompt = self.render([QUESTION], prompt=True)
            head, mark, tail = self.render([QUESTION, MARKED_ANSWER]).partition(MARK)
            longer = self.render([QUESTION, MARKED_ANSWER, {"role": "user", "content": OTHER_MARK}], prompt=True)
        except RowError as error:
            raise UserError(f"preprocessor.chat_template: even for one question and answer, {error}.") from error
        if not mark:
            raise UserError("preprocessor.chat_template: the template does not write the assistant's messages.")
        terminator = self._terminator(tail, between=longer.partition(MARK)[2].partition(OTHER_MARK)[0])
        lead = head[len(prompt) :] if head.startswith(prompt) else ""
        return Habits(terminator, tail[len(terminator) :], lead)

    def _terminator(self, tail: str, between: str) -> str:
        """What ends both a last answer and an earlier one; failing that, the first thing after a last one."""
        tokens = list(self.control.finditer(tail[: shared_length(tail, between)]))
        if tokens:
            last = next((token for token in tokens if token.group() == self.tokenizer.eos_token), tokens[0])
            return tail[: last.end()]
        word = re.match(r"\s*\S+", tail)
        token = self.control.search(tail)
        if word and token and token.start() < word.end():
            return tail[: token.end()]
        return word.group() if word else ""
