"""Rows as whole texts, for a head that scores them. Any preprocessor writes the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tunerhub.data.examples import Example, TokenSequence, first_answer, pooled
from tunerhub.errors import RowError
from tunerhub.models import parts
from tunerhub.preprocessors import prompts
from tunerhub.preprocessors.base import Preprocessor, PreprocessorPlugin, RowPrompt
from tunerhub.preprocessors.encoding import DataEncoder, refuse_half_characters


@dataclass(frozen=True)
class Subject(RowPrompt):
    """What a row gives a classifier to score, without any label that it holds."""

    example: Example = field(kw_only=True)
    is_cut: bool = False

    @classmethod
    def of(cls, example: Example, unused: Sequence[str] = (), is_cut: bool = False) -> "Subject":
        return cls(example.input_ids.tolist(), unused=unused, example=example, is_cut=is_cut)


class PooledEncoder(DataEncoder):
    unknown_text = "warning"  # The model will meet such texts in use too, and needs no token for them to judge them.

    def __init__(self, preprocessor: Preprocessor, plugins: dict[str, PreprocessorPlugin], skip_bad: bool) -> None:
        super().__init__(preprocessor, plugins, skip_bad)
        self._reads_last_token = not parts.is_encoder(preprocessor.model_config)

    def finished(self, example: Example) -> Example:
        edited = super().finished(example)
        return Example.of(map(self._pooled, edited.sequences), edited.extras)

    def subject(self, row: dict[str, Any]) -> Subject:
        """Raises `RowError`. A preprocessor that gives no `Subject` of its own needs the row's label all the same."""
        preprocessor = self.preprocessor
        row = prompts.edited_row(self, row)
        try:
            found = preprocessor.prompt_of(row) if prompts.knows_its_prompts(type(preprocessor)) else None
            if not isinstance(found, Subject):
                found = Subject.of(_only(preprocessor.encode(row)))
        except (TypeError, UnicodeError):
            refuse_half_characters(row)
            raise
        return self.ready(found)

    def ready(self, subject: Subject) -> Subject:
        """As training would have it."""
        example = self.finished(subject.example)
        for limit in filter(None, map(self.preprocessor.limit_passed, example.sides)):
            raise RowError(f"the text has {limit.found:,} tokens, but preprocessor.{limit.option} is {limit.most:,}")
        return replace(subject, ids=example.input_ids.tolist(), example=example)

    def _pooled(self, sequence: TokenSequence) -> TokenSequence:
        ids = sequence.input_ids
        if self._reads_last_token:  # transformers reads the last one that isn't the padding id, which may be EOS.
            others = np.flatnonzero(ids != self.preprocessor.tokenizer.pad_token_id)
            ids = ids[: others.max(initial=-1) + 1]
        if not len(ids):
            raise RowError("the text has no token but padding")
        start = first_answer(sequence.labels)
        return pooled(ids, start if start > 1 else 0)


def _only(examples: list[Example]) -> Example:
    if len(examples) != 1:
        raise RowError(f"the preprocessor makes {len(examples)} examples of the row, but a prediction is of one")
    return examples[0]
