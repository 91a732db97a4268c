"""One answer as the model meets it at inference: the generation prompt before it, and what it must say after that."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tunerhub.errors import RowError
from tunerhub.preprocessors.adapting import reasoning_as_text
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.renderer import MARK, MARKED_ANSWER, Renderer, TemplateError, shared_length

_THINK = re.compile(r"</?think>")


class Span(NamedTuple):
    start: int
    end: int


class Turn(NamedTuple):
    head: str
    """The conversation up to the answer's first trained character."""
    said: str
    """The answer, with its terminator."""
    pieces: list[str]
    """The parts of `said` that came from the data."""


class Turns:
    def __init__(self, renderer: Renderer, conversation: Conversation) -> None:
        self.renderer, self.habits = renderer, renderer.habits
        self.messages, self.tools = conversation.messages, conversation.tools
        self.whole = self._render(self.messages)

    def at(self, index: int) -> Turn:
        message = self.messages[index]
        return self._turn(index, message, self.whole if index == len(self.messages) - 1 else None)

    def without_loss(self, index: int, turn: Turn) -> list[Span]:
        """The stretches of `said` that belong to a text or a call with a weight of 0. The terminator is the last's."""
        message = self.messages[index]
        calls = message.get("tool_calls", ())
        weights = [message.get("text_weight", 1), *(call.get("weight", 1) for call in calls)]
        if all(weights):
            return []
        starts = [self._start_of_call(index, number, turn) for number in range(len(calls))]
        parts = list(map(Span, [0, *starts], [*starts, len(turn.said)]))
        expected = [turn.pieces, *([call["function"]["name"]] for call in calls)]
        for part, pieces in zip(parts, expected, strict=True):
            if not all(piece in turn.said[part.start : part.end] for piece in pieces):
                raise TemplateError(
                    f"only a part of message {index + 1} has loss, but the chat template does not write its text and "
                    "its calls one after another"
                )
        return [part for part, weight in zip(parts, weights, strict=True) if not weight]

    def _start_of_call(self, index: int, number: int, turn: Turn) -> int:
        shorter = {key: value for key, value in self.messages[index].items() if key != "tool_calls"}
        if number:
            shorter["tool_calls"] = self.messages[index]["tool_calls"][:number]
        return shared_length(self._turn(index, shorter).said.removesuffix(self.habits.terminator), turn.said)

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        return self.renderer.render(messages, self.tools, prompt)

    def _turn(self, index: int, message: Message, through: str | None = None) -> Turn:
        """What the template writes for a message as the last one. `through` is that render, if it is at hand."""
        before, closing = self.messages[:index], self.habits.closing
        through = through or self._render([*before, message])
        body = through.removesuffix(closing) if through.endswith(closing) else through.rstrip()
        prompt = self._render(before, prompt=True) if before else None
        if prompt is not None and body.startswith(prompt):
            head, said = prompt, body[len(prompt) :]
        else:
            head, said = self._apart(before, body, prompt)
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if any(said.count(name) < names.count(name) for name in names):
            raise TemplateError(f"the chat template leaves out a tool call of message {index + 1}")
        pieces = list(_pieces(message))
        if any(piece not in said for piece in pieces) and self._drops_text(before, message):
            said = self._restored(index, message, said)
        if prompt is not None and not body.startswith(prompt + said):
            said = _continuing(prompt, said, index)
        return Turn(head, said, [piece for piece in pieces if piece in said])

    def _apart(self, before: list[Message], body: str, prompt: str | None) -> tuple[str, str]:
        """For an answer that the template writes after another text than its generation prompt.

        Mistral's writes the system prompt and the tools only while it waits for an answer, and DeepSeek-R1's <think>.
        """
        opening = self._render([*before, MARKED_ANSWER]).partition(MARK)[0]
        start = shared_length(opening, body)
        if prompt is None:
            return body[:start], body[start:]
        block = opening.rfind("<think>", max(0, len(opening) - len("<think>\n\n</think>\n\n")))
        if block >= 0 and not prompt.startswith(opening):
            return prompt, body[min(start, block) :]
        return prompt, (self.habits.lead if start == len(opening) else "") + body[start:]

    def _drops_text(self, before: list[Message], message: Message) -> bool:
        """Whether text that is not in a render was dropped, rather than respelt."""
        marked = {**message, "content": _mark_pieces(message["content"])}
        if "reasoning_content" in message:
            marked["reasoning_content"] = MARK
        return self._render([*before, marked]).count(MARK) < len(list(_pieces(marked)))

    def _restored(self, index: int, message: Message, said: str) -> str:
        """DeepSeek-R1's template strips reasoning even from the last answer, and Llama's from one with a call."""
        reasoning, found, answer = message["content"].rpartition("</think>")
        if index and "tool_calls" not in message and (found or "reasoning_content" in message):
            return self.habits.lead + reasoning_as_text(message)["content"] + self.habits.terminator
        if index and all(piece in said for piece in _pieces({"content": answer})):
            if found:
                return reasoning_as_text({**message, "content": f"{reasoning}{found}\n\n{said}"})["content"]
            return reasoning_as_text({**message, "content": said})["content"]
        raise TemplateError(f"the chat template leaves out some of the text of the answer in message {index + 1}")


def _continuing(prompt: str, said: str, index: int) -> str:
    """An answer as it must go on from a generation prompt that opens a block of reasoning, or closes an empty one."""
    opened = prompt.rstrip()
    if opened.endswith("<think>"):
        if "</think>" not in said:
            return f"</think>\n\n{said.lstrip()}"
        return said.lstrip().removeprefix("<think>").lstrip("\n")
    if opened.endswith("</think>") and "</think>" in said:
        reasoning, _, answer = said.partition("</think>")
        if _THINK.sub("", reasoning).strip():
            raise RowError(
                f"message {index + 1} has reasoning, but the template's generation prompt rules that out. Turn it on "
                "in preprocessor.template_kwargs, such as with enable_thinking=true"
            )
        return answer.lstrip("\n")
    return said


def _pieces(message: Message) -> Iterator[str]:
    """The stretches of an answer's text that a template should write unchanged."""
    for text in (message.get("reasoning_content", ""), *_THINK.split(message["content"])):
        if text.strip():
            yield text.strip()


def _mark_pieces(content: str) -> str:
    parts = re.split(f"({_THINK.pattern})", content)
    return "".join(part if _THINK.fullmatch(part) or not part.strip() else MARK for part in parts)
