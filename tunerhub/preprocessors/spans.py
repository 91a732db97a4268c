"""Finding the answers in a rendered conversation, for any template.

An answer is trained inside the whole conversation if it stands there complete, right after its own generation prompt.
Otherwise it gets a text of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tunerhub.errors import RowError
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.renderer import MARK, Renderer, TemplateError
from tunerhub.preprocessors.turns import Span, Turn, Turns

# Some templates open only the last answer with boilerplate, such as an empty reasoning block.
_MOST_BOILERPLATE = 64
_WINDOW = 8
"""How many answers of a long conversation are looked for at a time."""


class Answer(NamedTuple):
    """Where an answer is in a text."""

    span: Span
    without_loss: list[Span]

    def moved(self, by: int) -> "Answer":
        span, *others = (Span(start + by, end + by) for start, end in (self.span, *self.without_loss))
        return Answer(span, others)


class Passage(NamedTuple):
    """The text of one example, and its trained answers."""

    text: str
    answers: list[Answer]


def passages(renderer: Renderer, conversation: Conversation, trained: Sequence[int]) -> list[Passage]:
    """As few passages as hold each of the trained messages once. The first is the longest."""
    turns = Turns(renderer, conversation)
    last = turns.at(trained[-1])
    _check_context(turns, trained[-1], last.head)
    if len(trained) > 2 * _WINDOW:
        located = _by_windows(turns)
        if located and located[trained[-1]] == _find(turns, trained[-1], last, turns.whole):
            return [Passage(turns.whole, [located[index] for index in trained])]
    left = {index: turns.at(index) for index in trained[:-1]} | {trained[-1]: last}
    result, text = [], turns.whole
    while left:
        found = {index: answer for index, turn in left.items() if (answer := _find(turns, index, turn, text))}
        if found:
            result.append(Passage(text, list(found.values())))
            left = {index: turn for index, turn in left.items() if index not in found}
        if left:
            latest = left[max(left)]
            text = latest.head + latest.said + renderer.habits.closing
    return result


def _find(turns: Turns, index: int, turn: Turn, text: str) -> Answer | None:
    head, said = turn.head, turn.said
    if not text.startswith(head):
        return None
    first_piece = min(map(said.find, turn.pieces), default=len(said) - len(turns.habits.terminator))
    for skipped in range(max(0, min(first_piece, _MOST_BOILERPLATE)) + 1):
        if text.startswith(said[skipped:], len(head)) and (said[skipped:] or not skipped):
            parts = [Span(max(skipped, start), max(skipped, end)) for start, end in turns.without_loss(index, turn)]
            return Answer(Span(skipped, len(said)), parts).moved(len(head) - skipped)
    return None


def _by_windows(turns: Turns) -> dict[int, Answer] | None:
    """Every answer's place in the whole text, without rendering all that comes before each, which is quadratic.

    A few answers at a time are found in a short conversation: the opening messages, and those around these answers. Its
    text must then be the whole's, from where the answer before them ended. None if it is not.
    """
    messages = turns.messages
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    located: dict[int, Answer] = {}
    for at in range(0, len(answers) - 1, _WINDOW):
        # The first was the last of the window before. The answer after them keeps these from being written as a last.
        indices, following = answers[at : at + _WINDOW + 1], answers[at + _WINDOW + 1 : at + _WINDOW + 2]
        short = messages[: answers[0]] + messages[indices[0] : following[0] + 1 if following else None]
        try:
            window = Turns(turns.renderer, Conversation(short, turns.tools))
            places = [index - indices[0] + answers[0] for index in indices]
            found = list(filter(None, (_find(window, place, window.at(place), window.whole) for place in places)))
        except RowError:
            return None
        if len(found) < len(indices):
            return None
        start, reached = (found[0].span.end, located[indices[0]].span.end) if located else (0, 0)
        if not turns.whole.startswith(window.whole[start : found[-1].span.end], reached):
            return None
        for index, answer in zip(indices, found, strict=True):
            located.setdefault(index, answer.moved(reached - start))
    return located


def _check_context(turns: Turns, last: int, head: str) -> None:
    """Refuse a conversation of which the template silently leaves out a message."""
    messages, reached = turns.messages[:last], 0
    unseen: list[int] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and not unseen:
            reached = head.find(message["content"].strip(), reached)
        if message["role"] != "assistant" and reached < 0:
            unseen.append(index)
    if not unseen:
        return
    marks = {index: f"{MARK}{index:07}" for index in unseen}  # The text may only be respelt, or moved.
    marked = [message | {"content": marks.get(index, message["content"])} for index, message in enumerate(messages)]
    asked = max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=last)
    # Mistral's writes the system prompt after a question, and no longer once a tool has answered: at inference too.
    prompts = [turns.renderer.render(marked[:end], turns.tools, prompt=True) for end in {asked, last}]
    shown = {MARK + piece[:7] for prompt in prompts for piece in prompt.split(MARK)}
    for index, mark in marks.items():
        if mark not in shown and messages[index]["content"].strip():
            role = messages[index]["role"]
            raise TemplateError(f"the chat template leaves out message {index + 1}, whose role is {role}")
