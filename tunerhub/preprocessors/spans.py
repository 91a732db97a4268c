"""Finding the assistant's turns in a rendered conversation, for any template.

A turn is what the template writes for it as the last message, after its generation prompt. It is trained inside the
whole conversation if it stands there too, complete and after the same context. Otherwise it gets a text of its own.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tunerhub.errors import RowError
from tunerhub.preprocessors.adapting import reasoning_as_text
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.renderer import MARK, MARKED_ANSWER, Renderer, shared_length

# Some templates open only the last answer with boilerplate, such as an empty reasoning block.
_MOST_BOILERPLATE = 64
_THINK = re.compile(r"</?think>")


class Span(NamedTuple):
    start: int
    end: int


class Passage(NamedTuple):
    """The text of one example, and its trained characters."""

    text: str
    spans: list[Span]


class _Turn(NamedTuple):
    head: str
    """The conversation up to the turn's first trained character."""
    said: str
    """The trained text, with its terminator."""
    pieces: list[str]
    """The parts of `said` that came from the data."""


class Spans:
    """The passages of one conversation."""

    def __init__(self, renderer: Renderer, conversation: Conversation) -> None:
        self.renderer, self.habits = renderer, renderer.habits
        self.messages, self.tools = conversation.messages, conversation.tools
        self.whole = renderer.render(self.messages, self.tools)

    def passages(self, trained: Sequence[int]) -> list[Passage]:
        """As few passages as hold each of the trained turns once. The first is the longest."""
        turns = {index: self._turn(index) for index in trained}
        self._check_context(trained[-1], turns[trained[-1]].head)
        passages, text = [], self.whole
        while turns:
            found = {index: span for index, turn in turns.items() if (span := self._find(turn, text))}
            if found:
                passages.append(Passage(text, list(found.values())))
                turns = {index: turn for index, turn in turns.items() if index not in found}
            if turns:
                last = turns[max(turns)]
                text = last.head + last.said + self.habits.closing
        return passages

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        return self.renderer.render(messages, self.tools, prompt)

    def _turn(self, index: int) -> _Turn:
        before, message = self.messages[:index], self.messages[index]
        through = self.whole if index == len(self.messages) - 1 else self._render([*before, message])
        closing = self.habits.closing
        body = through.removesuffix(closing) if through.endswith(closing) else through.rstrip()
        prompt = self._render(before, prompt=True) if before else None
        if prompt is not None and body.startswith(prompt):
            head, said = prompt, body[len(prompt) :]
        else:
            opening = self._render([*before, MARKED_ANSWER]).partition(MARK)[0]
            head = body[: shared_length(opening, body)]
            said = body[len(head) :]
            if prompt is not None and not _same_context(prompt, head):
                # Mistral writes the system prompt and the tools only while it waits for an answer.
                head, said = prompt, (self.habits.lead if head == opening else "") + said
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(said.count(name) < names.count(name) for name in names):
            raise RowError(f"the chat template leaves out a tool call of message {index + 1}")
        pieces = list(_pieces(message))
        if lost := [piece for piece in pieces if piece not in said and piece not in head[-len(piece) - 32 :]]:
            return self._restore(index, _Turn(head, said, [piece for piece in pieces if piece not in lost]), prompt)
        return _Turn(head, said, [piece for piece in pieces if piece in said])

    def _restore(self, index: int, turn: _Turn, prompt: str | None) -> _Turn:
        """Some of a turn's text is not in its render: the template either respells it or drops it."""
        message = self.messages[index]
        marked = {**message, "content": _mark_pieces(message["content"])}
        if "reasoning_content" in message:
            marked["reasoning_content"] = MARK
        expected = len(list(_pieces(marked)))
        if self._render([*self.messages[:index], marked]).count(MARK) >= expected:
            return turn
        # DeepSeek-R1 strips reasoning even from the last answer, although its generation prompt opens the block.
        if prompt is not None and all(piece in turn.said for piece in _pieces({"content": message["content"]})):
            said = reasoning_as_text({**message, "content": turn.said})["content"]
        elif prompt is not None and "tool_calls" not in message:
            said = self.habits.lead + reasoning_as_text(message)["content"] + self.habits.terminator
        else:
            raise RowError(f"the chat template leaves out some of the text of the answer in message {index + 1}")
        if prompt.rstrip().endswith("<think>"):
            said = said.lstrip().removeprefix("<think>").lstrip("\n")
        return _Turn(prompt, said, list(_pieces(message)))

    def _find(self, turn: _Turn, text: str) -> Span | None:
        head, said = turn.head, turn.said
        if text.startswith(head) and text.startswith(said, len(head)):
            return Span(len(head), len(head) + len(said))
        # The header of an earlier turn may lack the end of the generation prompt, and its text the boilerplate.
        agreed = shared_length(head, text)
        earliest = agreed if agreed == len(head) else max(0, len(head) - self.habits.header_length)
        first_piece = min((said.find(piece) for piece in turn.pieces), default=len(said) - len(self.habits.terminator))
        for skipped in range(min(first_piece, _MOST_BOILERPLATE) + 1):
            kept = said[skipped:]
            if kept and (start := text.rfind(kept, earliest, agreed + len(kept))) >= 0:
                return Span(start, start + len(kept))
        return None

    def _check_context(self, last: int, head: str) -> None:
        """Refuse a conversation of which the template silently leaves out a message."""
        for index, message in enumerate(self.messages[:last]):
            if message["role"] == "assistant" or message["content"].strip() in head:
                continue
            marked = [*self.messages[:index], {**message, "content": MARK}, *self.messages[index + 1 : last]]
            if not self.renderer.shows(MARK, marked, self.tools):
                raise RowError(f"the chat template leaves out message {index + 1}, whose role is {message['role']}")


def _pieces(message: Message) -> Iterator[str]:
    """The stretches of an answer's text that a template should write unchanged."""
    for text in (message.get("reasoning_content", ""), *_THINK.split(message["content"])):
        if text.strip():
            yield text.strip()


def _mark_pieces(content: str) -> str:
    parts = re.split(f"({_THINK.pattern})", content)
    return "".join(part if _THINK.fullmatch(part) or not part.strip() else MARK for part in parts)


def _same_context(prompt: str, head: str) -> bool:
    """Whether two renders differ only in white space and in how far into the turn they reach."""
    first, second = "".join(prompt.split()), "".join(head.split())
    return first.startswith(second) or second.startswith(first)
