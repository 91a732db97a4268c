"""Rows that are already token ids."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tunerhub.data.examples import IGNORE, Example, last_answer
from tunerhub.errors import RowError, brief
from tunerhub.preprocessors import accounting, cells, keys, pictures
from tunerhub.preprocessors.base import Encoded, Preprocessor, RowPrompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
COLUMNS = frozenset(("input_ids", "labels", "attention_mask", "seq_len", *_MASKS))


class Tokenized(Preprocessor):
    """`input_ids`, with `labels`, a mask of the trained tokens, or the prompt's length in `seq_len`."""

    cacheable = True

    def columns(self) -> frozenset[str]:
        return COLUMNS

    def encode(self, row: dict[str, Any]) -> list[Example]:
        return self.record(self._encoder.encode(row))

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        return self._encoder.prompt_of(row)

    @cached_property
    def _encoder(self) -> "TokenEncoder":
        return TokenEncoder(self.tokenizer, self.options)


class TokenEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", options: Preprocessor.Options) -> None:
        self._options = options
        self._control = set(tokenizer.get_added_vocab().values())
        self._size = len(tokenizer)

    def encode(self, row: dict[str, Any]) -> Encoded:
        columns = cells.by_key(row)
        ids, labels = self._read(columns)
        findings = accounting.findings("pre-tokenized", columns, COLUMNS, "token ids", self._options)
        trained = labels[labels != IGNORE]
        encoded = Encoded([Example(ids, labels)], findings)
        if len(trained) and trained[-1] not in self._control:
            encoded.findings.add(("note", "the last trained token is not an end token"))
        return encoded

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        """The ids before the last run with loss. Where all have loss or none has, all of them."""
        columns = cells.by_key({name: value for name, value in row.items() if not keys.is_empty(value)})
        ids, labels = self._read(columns)
        start, end = last_answer(labels)
        unused = accounting.left_out(columns, COLUMNS, "token ids", are_named=True)
        return RowPrompt(ids[: start or end].tolist(), unused=unused, is_document=start == 0)

    def _read(self, columns: cells.Columns) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The ids and their labels."""
        pictures.refuse_media(columns, "token ids")
        if "input_ids" not in columns:
            raise RowError(f"none of the columns {', '.join(columns)} is `input_ids`")
        ids = integers(columns, "input_ids")
        labels = integers(columns, "labels", len(ids)) if "labels" in columns else ids.copy()
        for mask in columns.keys() & set(_MASKS):
            labels[integers(columns, mask, len(ids)) == 0] = IGNORE
        if "seq_len" in columns and "labels" not in columns:
            if not str(columns["seq_len"]).isdecimal():
                raise RowError(f"seq_len must be the prompt's length, but is {brief(columns['seq_len'], 40)}")
            labels[: int(columns["seq_len"])] = IGNORE
        if "attention_mask" in columns:
            real = integers(columns, "attention_mask", len(ids)) != 0
            ids, labels = ids[real], labels[real]
        trained = labels[labels != IGNORE]
        for name, tokens in (("input_ids", ids), ("labels", trained)):
            wrong = tokens[(tokens < 0) | (tokens >= self._size)]
            if len(wrong):
                raise RowError(f"{name} holds {wrong[0]}, but the tokenizer's ids are 0 to {self._size - 1}")
        return ids, labels


def integers(columns: dict[str, Any], name: str, length: int | None = None) -> NDArray[np.int64]:
    values = cells.items(columns[name], name)
    if not all(isinstance(value, int | np.integer) and abs(int(value)) < 2**31 for value in values):
        raise RowError(f"{name} must be a list of integers, but is {brief(values, 60)}")
    if length is not None and len(values) != length:
        raise RowError(f"{name} has {len(values)} items, but input_ids has {length}")
    return np.array(values, np.int64)
