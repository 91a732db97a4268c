"""A chat template as a table of the text that stands between any two parts of a conversation.

Ollama runs no Jinja. So the template is given conversations made of marks, and the table is read off what it writes.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tunerhub.preprocessors.adapting import TOOL
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.renderer import Renderer, TemplateError

SYSTEM, TOOLS = "739182046601", "739182046602"
"""Where these stand in the table's text."""
START, END = "start", "end"
STYLES: dict[str, Callable[[Any], str]] = {
    "json": lambda value: json.dumps(value, ensure_ascii=False),
    "indented": lambda value: json.dumps(value, ensure_ascii=False, indent=4),
    "text": str,
    "trimmed": lambda value: str(value).strip(),
}
"""The ways in which a template may write a part."""

# A letter is a message: the user's, an answer, a call, two calls, text with a call, or a tool's result.
_CHATS = ("u", "uau", "uauau", "au")
_WITH_CALLS = ("ucr", "ucrau", "ucru", "ucrcr", "udrr", "udrrau", "utr", "ucrtr")
_UNSEEN_CHATS = ("uauauau", "auau")
_UNSEEN_CALLS = ("uaucrcrau", "uaudrrudrr", "utrtraucr")


class Case(NamedTuple):
    """What the text between two parts may depend on."""

    has_system: bool
    has_tools: bool
    is_last: bool
    """The second part is of the last message."""


class Turns:
    def __init__(self, renderer: Renderer, with_tools: bool) -> None:
        self.renderer = renderer
        self.with_tools = with_tools
        self.styles = dict.fromkeys(("system", "user", "assistant", "name"), "text")
        self.between_tools = ""
        self.gaps: dict[tuple[str, str], dict[Case, str]] = {}
        """By the kinds of the parts before and after."""
        self._learn_styles()
        for asked in self._conversations(_CHATS, _WITH_CALLS, "{}"):
            with suppress(TemplateError, ValueError):  # It refuses such a conversation, or leaves out a part.
                self._learn_gaps(asked)

    def are_exact(self, form: str = 'A "{}"\n<b>') -> bool:
        """Whether the table writes what the template does, also for longer conversations, with texts of this form."""
        needed = {("assistant", "user"), *([("arguments", "tool")] if self.with_tools else [])}
        asked = self._conversations((*_CHATS, *_UNSEEN_CHATS), (*_WITH_CALLS, *_UNSEEN_CALLS), form, tools=3)
        return self.may_start_with("user") and needed <= self.gaps.keys() and all(map(self.writes, asked))

    def may_start_with(self, kind: str) -> bool:
        """Both after a system prompt and without one."""
        return {case.has_system for case in self.gaps.get((START, kind), ())} == {False, True}

    def writes(self, asked: Conversation) -> bool:
        """Also true of a conversation that the table has no text for, if the template refuses it or spoils it."""
        try:
            expected = self._render(asked)
        except TemplateError:
            return True
        text = ""
        for kinds, case, part in self._steps(asked):
            if kinds not in self.gaps:
                return True
            text += self.gaps[kinds].get(case, next(iter(self.gaps[kinds].values()))) + part
        slots = self._slots(asked)
        return re.sub(f"{SYSTEM}|{TOOLS}", lambda mark: slots.get(mark[0], ""), text) == expected

    def _learn_styles(self) -> None:
        asked = _conversation("ucrau" if self.with_tools else "uau", ' "{}"\n', True, 2 if self.with_tools else 0)
        # Mistral's leaves the system prompt out after a tool's result, so this ends with the user.
        text = self._render(asked)
        parts = [("system", asked.messages[0]["content"]), *(("tools", tool) for tool in asked.tools)]
        for kind, value in [*parts, *((kind, value) for kind, value, _ in _parts(asked) if kind != "name")]:
            self.styles[kind] = next((name for name, style in STYLES.items() if style(value) in text), "text")
        if asked.tools:
            first, second = map(STYLES[self.styles["tools"]], asked.tools)
            self.between_tools = text.partition(first)[2].partition(second)[0]

    def _learn_gaps(self, asked: Conversation) -> None:
        text = self._render(asked)
        for mark, written in self._slots(asked).items():
            text = text.replace(written, mark)
        found = []
        for kinds, case, part in self._steps(asked):
            gap, text = text.split(part, 1) if part else (text, "")
            found.append((kinds, case, gap))
        for kinds, case, gap in found:
            self.gaps.setdefault(kinds, {}).setdefault(case, gap)

    def _steps(self, asked: Conversation) -> Iterator[tuple[tuple[str, str], Case, str]]:
        """Each part as it is written, with what decides the text before it."""
        previous, has_system = START, asked.messages[0]["role"] == "system"
        for kind, value, is_last in _parts(asked):
            yield (previous, kind), Case(has_system, bool(asked.tools), is_last), STYLES[self.styles[kind]](value)
            previous = kind
        yield (previous, END), Case(has_system, bool(asked.tools), True), ""

    def _slots(self, asked: Conversation) -> dict[str, str]:
        slots = {}
        if asked.messages[0]["role"] == "system":
            slots[SYSTEM] = STYLES[self.styles["system"]](asked.messages[0]["content"])
        if asked.tools:
            slots[TOOLS] = self.between_tools.join(map(STYLES[self.styles["tools"]], asked.tools))
        return slots

    def _conversations(
        self, chats: tuple[str, ...], with_calls: tuple[str, ...], form: str, tools: int = 1
    ) -> Iterator[Conversation]:
        shapes, counts = ((*chats, *with_calls), (0, tools)) if self.with_tools else (chats, (0,))
        for shape, has_system, count in itertools.product(shapes, (False, True), counts):
            yield _conversation(shape, form, has_system, count)

    def _render(self, asked: Conversation) -> str:
        return self.renderer.render(asked.messages, asked.tools, prompt=True)


def _parts(asked: Conversation) -> Iterator[tuple[str, Any, bool]]:
    """Each one's kind and value, and whether it is of the last message."""
    for message in asked.messages:
        is_last = message is asked.messages[-1]
        if message["role"] != "system" and message["content"]:
            yield message["role"], message["content"], is_last
        for call in message.get("tool_calls", ()):
            yield "name", call["function"]["name"], is_last
            yield "arguments", call["function"]["arguments"], is_last


def _conversation(shape: str, form: str, has_system: bool, tools: int) -> Conversation:
    """No two marks are alike, nor like those of a conversation with another form."""
    marks = map(str, itertools.count(739182047000 + 100 * len(form)))
    messages: list[Message] = [{"role": "system", "content": form.format(next(marks))}] if has_system else []
    for letter in shape:
        role = {"u": "user", "r": "tool"}.get(letter, "assistant")
        messages.append({"role": role, "content": "" if letter in "cd" else form.format(next(marks))})
        for _ in range({"c": 1, "d": 2, "t": 1}.get(letter, 0)):
            call = {"name": f"f{next(marks)}", "arguments": {"key": next(marks), "limit": [1, 2]}}
            messages[-1].setdefault("tool_calls", []).append({"type": "function", "function": call})
    function: Any = TOOL["function"]
    return Conversation(messages, [TOOL | {"function": function | {"name": f"f{next(marks)}"}} for _ in range(tools)])
