"""Plain text, with loss on every token."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from tunerhub.component import Mark
from tunerhub.data.examples import IGNORE, Example
from tunerhub.errors import RowError
from tunerhub.preprocessors import cells, shapes, templates
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.labelling import end_id
from tunerhub.preprocessors.long_text import in_pieces
from tunerhub.preprocessors.renderer import shared_length
from tunerhub.preprocessors.windows import windows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Text(Preprocessor):
    """Documents. Each ends with one EOS, and a long one is split into windows."""

    cacheable = True

    class Options(Preprocessor.Options):
        src_txt: Annotated[str | None, Mark.VERBATIM] = None
        """The text's column, or a format string over the columns, where it can't be recognised."""
        tgt_txt: Annotated[str | None, Mark.VERBATIM] = None
        """Text that follows src_txt directly. When it is set, only its tokens have loss."""
        concatenate: Annotated[bool, Mark.IN_BUNDLE] = False
        """Join the documents into full windows, for continued pre-training. They then attend to one another."""

    options: Options

    def prepare(self, tokenizer: "PreTrainedTokenizerBase", length: int, added: Collection[int] = ()) -> None:
        super().prepare(tokenizer, length, added)
        self._start = templates.start_ids(tokenizer)

    def columns(self) -> frozenset[str]:
        return shapes.KNOWN.union(shapes.columns_in(self.options.src_txt), shapes.columns_in(self.options.tgt_txt))

    def encode(self, row: dict[str, Any]) -> list[Example]:
        columns = cells.by_key(row)
        shapes.refuse_media(columns)
        source = self.options.src_txt or next((column for column in shapes.TEXTS if column in columns), None)
        if source is None:
            raise RowError(f"none of the columns {', '.join(columns)} is `text`. Name one in preprocessor.src_txt")
        used = shapes.columns_in(source) + shapes.columns_in(self.options.tgt_txt)
        self.account_for("text", columns, used, "a conversation" if self.options.tgt_txt else "a document")
        text = cells.text(shapes.fill(source, columns, "src_txt"), source)
        if self.options.tgt_txt:
            answer = cells.text(shapes.fill(self.options.tgt_txt, columns, "tgt_txt"), self.options.tgt_txt)
            if not answer.strip():
                self.report("incomplete", "the answer is empty")
            return [self._completion(text, answer)]
        if not text.strip():
            return []
        ids = self._document(text, self._is_literal(text))
        if self.options.concatenate:
            return [Example(ids, joinable=True)]
        room = max(2, self.length - self.reserved)
        if len(ids) <= room or self.options.overflow != "cut":
            return [Example(ids)]
        self.report("note", f"split into windows of {self.length} tokens")
        return [Example(ids[window]) for window in windows(len(ids), room)]

    def prompt_ids(self, messages: list[dict[str, Any]]) -> list[int]:
        return self._ids(messages[-1]["content"])

    def _is_literal(self, text: str) -> bool:
        """Whether a text only mentions control tokens, and was not written with them for this model."""
        control, end = self._control_tokens, self.tokenizer.eos_token or ""
        token = control.first_in(text.rstrip().removesuffix(end))
        formats = f"{self.options.src_txt} {self.options.tgt_txt}"
        separated = token == end and f"\n{end}\n" in text
        if token is None or separated or control.opens(text) or control.first_in(formats):
            return False
        self.report("note", f"{token} inside a document stays text, unless special_tokens.add names it")
        return True

    def _ids(self, text: str, literal: bool = False) -> list[int]:
        encode = partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
        ids = in_pieces(text, self._control_tokens.spell if literal else encode)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _document(self, text: str, literal: bool) -> list[int]:
        end = end_id(self.tokenizer)
        self.stop_ids.add(end)
        if text.rstrip().endswith(self.tokenizer.eos_token):
            text = text.rstrip().removesuffix(self.tokenizer.eos_token if literal else "")
        ids = self._ids(text, literal)
        return ids if ids[-1:] == [end] else [*ids, end]

    def _completion(self, prompt: str, answer: str) -> Example:
        """Encoded as one text, so a token that merges across the join counts as the answer's."""
        literal = self._is_literal(prompt + answer)
        example = Example(self._document(prompt + answer, literal))
        example.labels[: shared_length(self._ids(prompt, literal), example.input_ids.tolist())] = IGNORE
        return example
