"""A passage to an example: the text is encoded whole, and the tokens that touch a trained span get labels."""

from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from tunerhub.data.examples import IGNORE, Example
from tunerhub.errors import UserError
from tunerhub.preprocessors.renderer import shared_length
from tunerhub.preprocessors.spans import Passage, Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Labeller:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", terminated: bool, stop_ids: set[int]) -> None:
        """`terminated` says whether the template ends its answers. The tokens that end them go in `stop_ids`."""
        self.tokenizer, self.terminated, self.stop_ids = tokenizer, terminated, stop_ids
        self.control = {index for token, index in tokenizer.get_added_vocab().items() if token.strip()}

    def label(self, passage: Passage, everything: bool = False) -> Example:
        text, spans = passage
        if not self.terminated and not text[spans[-1].end :].strip():
            text = text[: spans[-1].end]
        ids, ranges = self._encode(text, spans)
        if not self.terminated and ranges[-1].end == len(ids):
            ids.append(end_id(self.tokenizer))
        tokens = np.array(ids, np.int32)
        labels = tokens.copy() if everything else np.full(len(ids), IGNORE, np.int32)
        for start, end in ranges:
            labels[start:end] = tokens[start:end]
            if not self.terminated:
                # GLM's turns end at the next role's token. Where plain text follows instead, the ids stay as the
                # template wrote them, and the label there is EOS, so that every turn teaches the model to stop.
                labels[end] = ids[end] if ids[end] in self.control else end_id(self.tokenizer)
            if (last := int(labels[end - self.terminated])) in self.control:
                self.stop_ids.add(last)
        return Example(tokens, labels)

    def _encode(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """The ids, and the spans in tokens. A token that merges across a span's edge is inside it."""
        if not self.tokenizer.is_fast:
            ids = self._ids(text)
            starts = [shared_length(ids, self._ids(text[: span.start])) for span in spans]
            ends = [min(len(ids), len(self._ids(text[: span.end]))) for span in spans]
            return ids, list(map(Span, starts, ends))
        encoded = self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)
        ids, offsets, ranges = encoded["input_ids"], encoded.encodings[0].offsets, []
        for span in spans:
            start = bisect_right(offsets, span.start, key=itemgetter(1))
            # A role's token may swallow the white space that an answer starts with.
            start += start < len(ids) and ids[start] in self.control and offsets[start][0] < span.start
            end = len(ids) if span.end == len(text) else bisect_left(offsets, span.end, key=itemgetter(0))
            ranges.append(Span(start, max(start, end)))
        return ids, ranges

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def end_id(tokenizer: "PreTrainedTokenizerBase") -> int:
    if tokenizer.eos_token_id is None:
        raise UserError("the tokenizer has no end token. Name one in preprocessor.plugins.special_tokens.eos_token.")
    return tokenizer.eos_token_id
