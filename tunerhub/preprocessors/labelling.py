"""A passage to an example: the text is encoded whole, and the tokens that touch a trained span get labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from tunerhub.data.examples import IGNORE, Example
from tunerhub.errors import UserError
from tunerhub.preprocessors.passages import Passage, Span
from tunerhub.preprocessors.renderer import shared_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SOME_WORD = "the"
"""Stands for an answer that is not known, where a prompt's last tokens depend on what follows them."""


class Labeller:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", terminated: bool, base_stop_ids: Sequence[int]) -> None:
        """`terminated` says whether the template ends its answers."""
        self.tokenizer = tokenizer
        self.terminated = terminated
        self.control = {index for token, index in tokenizer.get_added_vocab().items() if token.strip()}
        self.base_stop_ids = [index for index in base_stop_ids if index in self.control]

    def label(self, passage: Passage, everything: bool) -> tuple[Example, set[int]]:
        """The example, and the tokens that end its answers. With `everything`, every token has loss."""
        text, answers = passage
        if not self.terminated and not text[answers[-1].span.end :].strip():
            text = text[: answers[-1].span.end]
        skipped = [] if everything else [part for answer in answers for part in answer.without_loss]
        ids, ranges = self._encode(text, [answer.span for answer in answers] + skipped)
        labels = np.array(ids if everything else [IGNORE] * len(ids), np.int32)
        for start, end in ranges[: len(answers)]:
            labels[start:end] = ids[start:end]
        for start, end in ranges[len(answers) :]:
            labels[start:end] = IGNORE
        stop_ids = set()
        for answer, (_, end) in zip(answers, ranges, strict=False):
            if not everything and any(part.end == answer.span.end for part in answer.without_loss):
                continue
            stop, following = self._ending(ids, end)
            stop_ids.add(stop)
            if following is not None:
                if end == len(ids):
                    ids = [*ids, following]
                    labels = np.append(labels, np.int32(following))
                labels[end] = following
        return Example(ids, labels), stop_ids & self.control

    def before_answer(self, prompt: str, lead: str) -> tuple[list[int], str]:
        """The ids that `label` puts before an answer, and the white space of the prompt that they leave to it."""
        whole = self._ids(prompt)
        if not prompt[-1:].isspace():
            return whole, ""
        text = prompt + lead + SOME_WORD
        ids, [answer] = self._encode(text, [Span(len(prompt), len(text))])
        return without_space(self.tokenizer, whole, ids[: answer.start])

    def _ending(self, ids: list[int], end: int) -> tuple[int, int | None]:
        """The token that ends an answer, and the label just after an answer that the model would not stop at.

        The ids stay as the template wrote them.
        """
        if not self.terminated:
            # GLM's turns end at the next role's token. Where plain text follows instead, the label is EOS.
            stop = ids[end] if end < len(ids) and ids[end] in self.control else end_id(self.tokenizer)
            return stop, stop
        terminator = ids[end - 1]
        if terminator in self.control and self.base_stop_ids and terminator not in self.base_stop_ids:
            return terminator, self.base_stop_ids[0]
        return terminator, None

    def _encode(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """The ids, and the spans in tokens. A token that merges across a span's edge is inside it."""
        if not self.tokenizer.is_fast:
            ids = self._ids(text)
            starts = [shared_length(ids, self._ids(text[: span.start])) for span in spans]
            ends = [min(len(ids), len(self._ids(text[: span.end]))) for span in spans]
            return ids, list(map(Span, starts, ends))
        encoded = self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)
        ids = encoded["input_ids"]
        offsets = encoded.encodings[0].offsets
        ranges = []
        for span in spans:
            start = bisect_right(offsets, span.start, key=itemgetter(1))
            if start < len(ids) and ids[start] in self.control and offsets[start][0] < span.start:
                start += 1  # A role's token may swallow the white space that an answer starts with.
            end = len(ids) if span.end == len(text) else bisect_left(offsets, span.end, key=itemgetter(0))
            ranges.append(Span(start, max(start, end)))
        return ids, ranges

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def without_space(tokenizer: "PreTrainedTokenizerBase", whole: list[int], kept: list[int]) -> tuple[list[int], str]:
    """`kept` and the text that it lacks, if that is only white space. Otherwise the `whole` prompt."""
    if kept == whole:
        return whole, ""
    text, start = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (whole, kept))
    rest = text.removeprefix(start)
    return (whole, "") if rest.strip() or not kept else (kept, rest)


def end_id(tokenizer: "PreTrainedTokenizerBase") -> int:
    if tokenizer.eos_token_id is None:
        raise UserError("the tokenizer has no end token. Name one in preprocessor.plugins.special_tokens.eos_token.")
    return tokenizer.eos_token_id
