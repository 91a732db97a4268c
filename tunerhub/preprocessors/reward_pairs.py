"""The preprocessor of reward models."""

from dataclasses import replace
from typing import Any

import numpy as np

from tunerhub.data.examples import Example, pooled
from tunerhub.data.packing import common_prefix
from tunerhub.errors import RowError
from tunerhub.preprocessors import accounting, cells, keys, pairs, shapes
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.pooling import Subject
from tunerhub.preprocessors.preference import Preference
from tunerhub.preprocessors.whole_texts import WholeTexts

_NO_ANSWER = "the row has no answer for the reward model to score"


class RewardPairs(WholeTexts):
    """Pairs of answers, for a reward model. Each side is its whole conversation."""

    class Options(Preference.Options):
        pass

    options: Options

    def columns(self) -> frozenset[str]:
        return super().columns().union(pairs.CHOSEN, pairs.REJECTED, shapes.columns_in(self.options.rejected_txt))

    def encode(self, row: dict[str, Any]) -> list[Example]:
        columns, pair = pairs.read(row, self._named, self.options, self.findings)
        self.findings |= accounting.findings(pair.name, columns, pair.used, "a pair", self.options, any(self._named))
        return [self._pair(pair).example]

    def prompt_of(self, row: dict[str, Any]) -> Subject:
        """Of a pair, or of a row with one answer."""
        source, target, rejected = self._named
        columns = shapes.read_row(row, *self._named)
        if pairs.has_rejected(columns, rejected):
            _, pair = pairs.read(row, self._named, self.options, self.findings)
            subject, used = self._pair(pair), pair.used
        elif not (source or target) and shapes.is_text(columns):
            used = [str(cells.first_of(shapes.TEXTS, columns))]
            subject = self.subject([cells.text(columns[used[0]], used[0])])
        else:
            if not target and columns.keys().isdisjoint((*shapes.MESSAGES, *shapes.ANSWERS, "chosen")):
                raise RowError(
                    f"{_NO_ANSWER}. If it is in one of {', '.join(columns)}, name that in preprocessor.tgt_txt"
                )
            with keys.accounting(self.options):
                conversation, _, used = shapes.recognise(columns, source, target)
            if not conversation.messages or conversation.messages[-1]["role"] != "assistant":
                raise RowError(_NO_ANSWER)
            subject = self.subject(conversation)
        return Subject.of(subject.example, accounting.left_out(columns, used, "a pair", True), subject.is_cut)

    @property
    def _named(self) -> pairs.Named:
        return self.options.src_txt, self.options.tgt_txt, self.options.rejected_txt

    def _pair(self, pair: pairs.Pair) -> Subject:
        sides = [self.subject([side] if isinstance(side, str) else side) for side in (pair.chosen, pair.rejected)]
        chosen, rejected = (side.example.input_ids for side in sides)
        start = common_prefix(chosen, rejected)
        if isinstance(pair.chosen, Conversation):  # The sides may also share the start of their answers.
            first_answer = min(pair.chosen.trained_answers(), default=-1)
            asked = replace(pair.chosen, messages=pair.chosen.messages[:first_answer])
            prompt = self.tokenizer.encode(self.chat_encoder.text(asked), add_special_tokens=False, verbose=False)
            start = common_prefix(chosen, np.array(prompt, np.int32))
        example = Example.of([pooled(chosen, start), pooled(rejected, start)])
        return Subject.of(example, is_cut=any(side.is_cut for side in sides))
