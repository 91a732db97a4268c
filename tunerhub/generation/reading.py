"""Telling a reply's reasoning, content and tool calls apart. However its text is cut up, the parts add up the same."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import regex

from tunerhub.preprocessors import call_formats
from tunerhub.preprocessors.base import Preprocessor, Tools
from tunerhub.preprocessors.call_formats import Format
from tunerhub.preprocessors.calls import read_tools

Kind = Literal["reasoning", "content", "call"]

# What opens reasoning at the start of an answer, and what then closes it.
_REASONING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
_HEADERS = ("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>")
_PROMPT_TAIL = 32
_BLANK_START = regex.compile(r"\s*\n|\s*")


class Part(NamedTuple):
    kind: Kind
    value: Any
    """A piece of text, or a whole call as in a message's `tool_calls`."""


class _Rule(NamedTuple):
    pattern: Any
    only_at_start: bool = False
    reasons_until: str | None = None
    """With this, the marker opens reasoning; empty, it closes it. With None and no format, it is dropped."""
    format: Format | None = None


def _literal(text: str) -> Any:
    return regex.compile(regex.escape(text))


def opens_reasoning(preprocessor: Preprocessor, prompt_ids: Sequence[int]) -> str | None:
    """If the prompt ends by opening the answer's reasoning, the mark that will close it."""
    asked = preprocessor.tokenizer.decode(prompt_ids[-_PROMPT_TAIL:]).rstrip() if preprocessor.converses else ""
    return next((closing for opening, closing in _REASONING.items() if asked.endswith(opening)), None)


def without_reasoning(text: str, is_open: bool = False) -> str:
    """What a whole answer says after its reasoning. That is nothing if the reasoning never ends."""
    for closing in _REASONING.values():
        if closing in text:
            text, is_open = text.rpartition(closing)[2], False
    text = text.strip()
    for header in _HEADERS:
        text = text.removeprefix(header)
    return "" if is_open or text.startswith(tuple(_REASONING)) else text.strip()


class ReplyReader:
    def __init__(self, preprocessor: Preprocessor, prompt_ids: Sequence[int], tools: Tools = ()) -> None:
        """Without tools, nothing is a call."""
        functions = [tool["function"] for tool in read_tools(tools)]
        self._schemas = {str(function.get("name")): function.get("parameters") for function in functions}
        formats = call_formats.formats(preprocessor.tokenizer, list(self._schemas)) if tools else []
        # A control token in the content would have the conversation refused when it comes back.
        markers = sorted(preprocessor.control_tokens.answer_markers)
        self._dropped = [_Rule(_literal(marker)) for marker in markers]
        self._answering = [
            *(_Rule(format.opening, not format.is_marked, format=format) for format in formats),
            *(_Rule(_literal(opening), True, closing) for opening, closing in _REASONING.items()),
            *(_Rule(_literal(header)) for header in _HEADERS),
            *self._dropped,
        ]
        self._rules = self._answering
        self._kind: Kind = "content"
        self._written: set[Kind] = set()
        self._held = ""
        self._blank = ""
        """White space, which belongs to the text only if more of that follows."""
        self._follows_marker = False
        self._is_in_call = False
        closing = opens_reasoning(preprocessor, prompt_ids)
        if closing:
            self._turn(closing)

    def feed(self, text: str, is_last: bool) -> list[Part]:
        """What is now certain. From a call's opening on, that is nothing until the end shows whether it is one."""
        self._held += text
        if self._is_in_call and not is_last:
            return []
        parts = list(self._parts(is_last))
        if is_last and self._blank and not self._follows_marker and self._kind == "content":
            parts.append(Part("content", self._blank))
        return parts

    def _parts(self, is_last: bool) -> Iterator[Part]:
        while self._held:
            yield from self._write(len(self._held) - len(self._held.lstrip()))
            found = [(rule, self._find(rule, is_last)) for rule in self._rules]
            start = min((match.start() for _, match in found if match), default=len(self._held))
            if start or not self._held:
                yield from self._write(start)
                continue
            here = [(rule, match) for rule, match in found if match and not match.start()]
            self._is_in_call = any(rule.format and not match.partial for rule, match in here)
            if not is_last and (self._is_in_call or any(match.partial for _, match in here)):
                return
            yield from self._follow(here)

    def _find(self, rule: _Rule, is_last: bool) -> Any:
        if rule.only_at_start and "content" in self._written:
            return None
        find = rule.pattern.match if rule.only_at_start else rule.pattern.search
        return find(self._held, partial=not is_last)

    def _follow(self, matches: list[tuple[_Rule, Any]]) -> Iterator[Part]:
        """The first rule that holds. If none does, the marker is text."""
        for rule, match in matches:
            calls, end = rule.format.calls(self._held, self._schemas) if rule.format else ([], match.end())
            if rule.format and not calls:
                continue
            self._held = self._held[end:]
            if calls or rule.reasons_until is not None:
                self._turn(rule.reasons_until)
            yield from (Part("call", call) for call in calls)
            return
        yield from self._write(1)

    def _turn(self, reasons_until: str | None) -> None:
        self._blank, self._follows_marker = "", True
        if reasons_until:
            self._kind, self._rules = "reasoning", [_Rule(_literal(reasons_until), reasons_until=""), *self._dropped]
        else:
            self._kind, self._rules = "content", self._answering

    def _write(self, length: int) -> Iterator[Part]:
        """White space around reasoning and calls is the template's."""
        text, self._held = self._blank + self._held[:length], self._held[length:]
        shown = text.rstrip()
        self._blank = text[len(shown) :]
        if not shown:
            return
        if self._follows_marker:
            shown = shown[_BLANK_START.match(shown).end() :]
            shown = f"\n{shown}" if self._kind in self._written else shown
        self._follows_marker = False
        self._written.add(self._kind)
        yield Part(self._kind, shown)
