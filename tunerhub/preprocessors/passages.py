"""The text of one example, and the stretches of it that have loss."""

import re
from typing import NamedTuple

_EMPTY_REASONING = re.compile(r"\s*(<think>\s*)?</think>\s*")  # The prompt may have opened the block.


class Span(NamedTuple):
    start: int
    end: int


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

    def behind(self, opening: str) -> "Passage":
        if not opening:
            return self
        return Passage(opening + self.text, [answer.moved(len(opening)) for answer in self.answers])

    def without_empty_reasoning(self) -> "Passage":
        """Its answers start after any block of reasoning that has nothing in it."""
        answers = []
        for (start, end), without_loss in self.answers:
            block = _EMPTY_REASONING.match(self.text, start, end)
            answers.append(Answer(Span(block.end() if block else start, end), without_loss))
        return Passage(self.text, answers)
