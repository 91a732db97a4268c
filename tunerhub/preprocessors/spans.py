"""Finding the answers in a rendered conversation, for any template.

An answer is trained inside the whole conversation if it stands there complete, right after its own generation prompt.
Otherwise it gets a text of its own.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from tunerhub.errors import RowError
from tunerhub.preprocessors.adapting import reasoning_as_text
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.passages import Answer, Passage, Span
from tunerhub.preprocessors.renderer import MARK, MARKED_ANSWER, OTHER_MARK, Renderer, TemplateError, shared_length

# Some templates open only the last answer with boilerplate, such as an empty reasoning block.
_MOST_BOILERPLATE = 64
_WINDOW = 8
"""How many answers of a long conversation are looked for at a time."""
_THINK = re.compile(r"</?think>")


class Turn(NamedTuple):
    """One answer as the model meets it at inference."""

    prompt: str
    """The conversation up to the answer's first trained character."""
    answer: str
    """What the model must say after that, with the terminator."""
    pieces: list[str]
    """The parts of `answer` that came from the data."""


def passages(renderer: Renderer, conversation: Conversation, trained: Sequence[int]) -> list[Passage]:
    """As few passages as hold each of the trained messages once. The first is the longest."""
    turns = Turns(renderer, conversation)
    last = turns.turn(trained[-1])
    _check_context(turns, trained[-1], last.prompt)
    if len(trained) > 2 * _WINDOW:
        located = _by_windows(turns)
        if located and located[trained[-1]] == _find(turns, trained[-1], last, turns.whole):
            return [Passage(turns.whole, [located[index] for index in trained])]
    waiting = {index: turns.turn(index) for index in trained[:-1]} | {trained[-1]: last}
    result = []
    text = turns.whole
    while True:
        answers = {index: answer for index, turn in waiting.items() if (answer := _find(turns, index, turn, text))}
        if answers:
            result.append(Passage(text, list(answers.values())))
        waiting = {index: turn for index, turn in waiting.items() if index not in answers}
        if not waiting:
            return result
        latest = waiting[max(waiting)]
        text = latest.prompt + latest.answer + renderer.habits.closing


def next_prompt(renderer: Renderer, conversation: Conversation) -> str:
    """The text that `passages` would put before one more answer."""
    turns = Turns(renderer, conversation)
    prompt = turns.render(turns.messages, prompt=True)
    _check_context(turns, len(turns.messages), prompt)
    return prompt


class Turns:
    """What a template writes for each answer of one conversation."""

    def __init__(self, renderer: Renderer, conversation: Conversation) -> None:
        self.renderer = renderer
        self.habits = renderer.habits
        self.messages, self.tools = conversation.messages, conversation.tools

    @cached_property
    def whole(self) -> str:
        return self.render(self.messages)

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        return self.renderer.render(messages, self.tools, prompt)

    def turn(self, index: int) -> Turn:
        return self._as_last(index, self.messages[index], self.whole if index == len(self.messages) - 1 else None)

    def without_loss(self, index: int, turn: Turn) -> list[Span]:
        """The stretches of an answer that belong to a text or a call of weight 0. The terminator is the last's."""
        message = self.messages[index]
        calls = message.get("tool_calls", ())
        weights = [message.get("text_weight", 1), *(call.get("weight", 1) for call in calls)]
        if all(weights) and "text_weights" not in message:
            return []
        starts = [self._start_of_call(index, number, turn) for number in range(len(calls))]
        parts = list(map(Span, [0, *starts], [*starts, len(turn.answer)]))
        expected = [turn.pieces, *([call["function"]["name"]] for call in calls)]
        for part, pieces in zip(parts, expected, strict=True):
            if not all(piece in turn.answer[part.start : part.end] for piece in pieces):
                raise TemplateError(
                    f"only a part of message {index + 1} has loss, but the chat template does not write its text and "
                    "its calls one after another"
                )
        whole_parts = [part for part, weight in zip(parts, weights, strict=True) if not weight]
        text_end = starts[0] if starts else len(turn.answer.removesuffix(self.habits.terminator))
        return self._text_without_loss(index, turn, text_end) + whole_parts

    def _text_without_loss(self, index: int, turn: Turn, text_end: int) -> list[Span]:
        """Of an answer that was joined from several. It still learns to end, whichever of them comes last."""
        stretches = self.messages[index].get("text_weights")
        if not stretches:
            return []
        starts = [0, *(self._place_of(index, offset, turn) for offset, _ in stretches[1:])]
        spans = []
        for start, end, (_, weight) in zip(starts, [*starts[1:], text_end], stretches, strict=True):
            # A tokenizer joins a space to the next word, which would lose its loss with it.
            opens_word = end < text_end and turn.answer[start:end].endswith(" ")
            if not weight and start < end - opens_word:
                spans.append(Span(start, end - opens_word))
        return spans

    def _place_of(self, index: int, offset: int, turn: Turn) -> int:
        """Where a place in a message's content is in its answer, of which a template may respell the white space."""
        message = self.messages[index]
        content = message["content"][:offset] + OTHER_MARK + message["content"][offset:]
        before, mark, after = self._as_last(index, message | {"content": content}).answer.partition(OTHER_MARK)
        if not mark or "".join((before + after).split()) != "".join(turn.answer.split()):
            raise TemplateError(f"only a part of message {index + 1} has loss, but the chat template rewrites it")
        return shared_length(before, turn.answer)

    def _start_of_call(self, index: int, number: int, turn: Turn) -> int:
        shorter = {key: value for key, value in self.messages[index].items() if key != "tool_calls"}
        if number:
            shorter["tool_calls"] = self.messages[index]["tool_calls"][:number]
        return shared_length(self._as_last(index, shorter).answer.removesuffix(self.habits.terminator), turn.answer)

    def _as_last(self, index: int, message: Message, rendered: str | None = None) -> Turn:
        """What the template writes for a message as the last one. `rendered` is that text, if it is at hand."""
        before = self.messages[:index]
        rendered = rendered or self.render([*before, message])
        closing = self.habits.closing
        body = rendered.removesuffix(closing) if rendered.endswith(closing) else rendered.rstrip()
        prompt = self.render(before, prompt=True) if before else None
        head, answer = self._split(before, body, prompt)
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(answer.count(name) < names.count(name) for name in names):
            raise TemplateError(f"the chat template leaves out a tool call of message {index + 1}")
        pieces = list(_pieces(message))
        if any(piece not in answer for piece in pieces) and self._drops_text(before, message):
            answer = self._restored(index, message, answer)
        if prompt is not None and not body.startswith(prompt + answer):
            answer = _continuing(prompt, answer, index)
        return Turn(head, answer, [piece for piece in pieces if piece in answer])

    def _split(self, before: list[Message], body: str, prompt: str | None) -> tuple[str, str]:
        """What comes before the answer in `body` at inference, and the answer."""
        if prompt is not None and body.startswith(prompt):
            return prompt, body[len(prompt) :]
        # Mistral's writes the system prompt and the tools only while it waits for an answer, and DeepSeek-R1's <think>.
        opening = self.render([*before, MARKED_ANSWER]).partition(MARK)[0]
        start = shared_length(opening, body)
        if prompt is None:
            return body[:start], body[start:]
        block = opening.rfind("<think>", max(0, len(opening) - len("<think>\n\n</think>\n\n")))
        if block >= 0 and not prompt.startswith(opening):
            return prompt, body[min(start, block) :]
        lead = self.habits.lead if start == len(opening) else ""
        return prompt, lead + body[start:]

    def _drops_text(self, before: list[Message], message: Message) -> bool:
        """Whether text that is not in a render was dropped, rather than respelt."""
        parts = re.split(f"({_THINK.pattern})", message["content"])
        content = "".join(part if _THINK.fullmatch(part) or not part.strip() else MARK for part in parts)
        marked = {**message, "content": content}
        if "reasoning_content" in message:
            marked["reasoning_content"] = MARK
        return self.render([*before, marked]).count(MARK) < len(list(_pieces(marked)))

    def _restored(self, index: int, message: Message, written: str) -> str:
        """DeepSeek-R1's template strips reasoning even from the last answer, and Llama's from one with a call."""
        reasoning, end_tag, text = message["content"].rpartition("</think>")
        if index and "tool_calls" not in message and (end_tag or "reasoning_content" in message):
            return self.habits.lead + reasoning_as_text(message)["content"] + self.habits.terminator
        if index and all(piece in written for piece in _pieces({"content": text})):
            content = f"{reasoning}{end_tag}\n\n{written}" if end_tag else written
            return reasoning_as_text({**message, "content": content})["content"]
        raise TemplateError(f"the chat template leaves out some of the text of the answer in message {index + 1}")


def _continuing(prompt: str, answer: str, index: int) -> str:
    """An answer as it must go on from a generation prompt that opens a block of reasoning, or closes an empty one."""
    opened = prompt.rstrip()
    if opened.endswith("<think>"):
        if "</think>" not in answer:
            return f"</think>\n\n{answer.lstrip()}"
        return answer.lstrip().removeprefix("<think>").lstrip("\n")
    if opened.endswith("</think>") and "</think>" in answer:
        reasoning, _, text = answer.partition("</think>")
        if _THINK.sub("", reasoning).strip():
            raise RowError(
                f"message {index + 1} has reasoning, but the template's generation prompt rules that out. Turn it on "
                "in preprocessor.template_kwargs or the row's chat_template_kwargs, such as with enable_thinking=true"
            )
        return text.lstrip("\n")
    return answer


def _pieces(message: Message) -> Iterator[str]:
    """The stretches of an answer's text that a template should write unchanged."""
    for text in (message.get("reasoning_content", ""), *_THINK.split(message["content"])):
        if text.strip():
            yield text.strip()


def _find(turns: Turns, index: int, turn: Turn, text: str) -> Answer | None:
    prompt, answer, pieces = turn
    if not text.startswith(prompt):
        return None
    first_piece = min(map(answer.find, pieces), default=len(answer) - len(turns.habits.terminator))
    for skipped in range(max(0, min(first_piece, _MOST_BOILERPLATE)) + 1):
        if text.startswith(answer[skipped:], len(prompt)) and (answer[skipped:] or not skipped):
            parts = [Span(max(skipped, start), max(skipped, end)) for start, end in turns.without_loss(index, turn)]
            return Answer(Span(skipped, len(answer)), parts).moved(len(prompt) - skipped)
    return None


def _by_windows(turns: Turns) -> dict[int, Answer] | None:
    """Every answer's place in the whole text, without rendering all that comes before each, which is quadratic.

    A few answers at a time are found in a short conversation: the opening messages, and those around these answers. Its
    text must then be the whole's, from where the answer before them ended. None if it is not.
    """
    messages = turns.messages
    all_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    opening = messages[: all_indices[0]]
    located: dict[int, Answer] = {}
    for first in range(0, len(all_indices) - 1, _WINDOW):
        # The first was the last of the window before. The answer after them keeps these from being written as a last.
        following = first + _WINDOW + 1
        indices = all_indices[first:following]
        end = all_indices[following] + 1 if following < len(all_indices) else None
        places = [index - indices[0] + len(opening) for index in indices]
        try:
            window = Turns(turns.renderer, Conversation(opening + messages[indices[0] : end], turns.tools))
            answers = list(filter(None, (_find(window, place, window.turn(place), window.whole) for place in places)))
        except RowError:
            return None
        if len(answers) < len(indices):
            return None
        start = answers[0].span.end if located else 0
        start_in_whole = located[indices[0]].span.end if located else 0
        if not turns.whole.startswith(window.whole[start : answers[-1].span.end], start_in_whole):
            return None
        for index, answer in zip(indices, answers, strict=True):
            located.setdefault(index, answer.moved(start_in_whole - start))
    return located


def _check_context(turns: Turns, last: int, prompt: str) -> None:
    """Refuse a conversation of which the template silently leaves out a message."""
    messages = turns.messages[:last]
    position = 0
    marks = {}  # A text that isn't in its place may only be respelt, or moved. A mark in its stead will tell.
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            continue
        if position >= 0:
            position = prompt.find(message["content"].strip(), position)
        if position < 0:
            marks[index] = f"{MARK}{index:07}"
    if not marks:
        return
    marked = [message | {"content": marks.get(index, message["content"])} for index, message in enumerate(messages)]
    asked = max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=last)
    # Mistral's writes the system prompt after a question, and no longer once a tool has answered: at inference too.
    texts = [turns.render(marked[:end], prompt=True) for end in {asked, last}]
    shown = {MARK + piece[:7] for text in texts for piece in text.split(MARK)}
    for index, mark in marks.items():
        if mark not in shown and messages[index]["content"].strip():
            role = messages[index]["role"]
            raise TemplateError(f"the chat template leaves out message {index + 1}, whose role is {role}")
