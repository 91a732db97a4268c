"""Keeping the loss out of ChatGLM-6B's prompt, where a token can see the one that it would have to predict."""

from typing import ClassVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from tunerhub import Example, Preprocessor, PreprocessorPlugin, RowError, UserError

_NO_LOSS = -100


class Prompt(PreprocessorPlugin):
    """For ChatGLM-6B: every example gets [gMASK]<sop> before its trained tokens, and no loss before that."""

    cacheable = True
    adds_tokens: ClassVar[int] = 2

    def edit_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        known = tokenizer.get_added_vocab()
        if not {"[gMASK]", "<sop>", "[MASK]"} <= known.keys():
            raise UserError("preprocessor.plugins.chatglm_prompt needs ChatGLM-6B's tokenizer, with [gMASK] and <sop>.")
        self._gmask, self._start, self._mask = known["[gMASK]"], known["<sop>"], known["[MASK]"]

    def edit_example(self, example: Example, preprocessor: Preprocessor) -> Example:
        if example.joinable:
            raise RowError("ChatGLM-6B can't take preprocessor.concatenate, since each window needs its own <sop>")
        ids, labels = example.input_ids, example.labels.copy()
        if self._start not in ids:
            return self._framed(example, preprocessor) if example.targets else example
        start = int(np.argmax(ids == self._start))
        if not np.isin(ids[:start], [self._gmask, self._mask]).any():
            raise RowError("there is no [gMASK] or [MASK] before the first <sop>")
        if (labels[:start] != _NO_LOSS).any():
            preprocessor.report(
                "note", "the model reads its prompt in both directions, so nothing before <sop> has loss"
            )
            labels[:start] = _NO_LOSS
        return Example(ids, labels)

    def _framed(self, example: Example, preprocessor: Preprocessor) -> Example:
        preprocessor.report("note", "[gMASK]<sop> is put before the first token with loss")
        ids, labels = example.input_ids, example.labels
        start = int(np.argmax(labels != _NO_LOSS))
        if ids[start - 1] in (self._gmask, self._mask):
            return Example(np.insert(ids, start, self._start), np.insert(labels, start, _NO_LOSS))
        if start == 1 and not getattr(preprocessor.options, "tgt_txt", None):
            start = 0  # A document has no prompt: its first token lacks loss only because nothing came before it.
        return Example(np.insert(ids, start, [self._gmask, self._start]), np.insert(labels, start, [_NO_LOSS] * 2))
