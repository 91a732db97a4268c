"""Plain text, with loss on every token."""

from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any

from tunerhub.component import Mark
from tunerhub.data.examples import IGNORE, Example
from tunerhub.errors import RowError
from tunerhub.preprocessors import accounting, cells, documents, pictures, shapes, templates, variables
from tunerhub.preprocessors.base import Encoded, Preprocessor, RowPrompt, Tools
from tunerhub.preprocessors.control import ControlTokens
from tunerhub.preprocessors.labelling import SOME_WORD, end_id, without_space
from tunerhub.preprocessors.long_text import in_pieces, windows
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.renderer import shared_length
from tunerhub.preprocessors.row_options import RowOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Text(Preprocessor):
    """Documents. Each ends with one EOS, and a long one is split into windows."""

    cacheable = True

    class Options(RowOptions, Preprocessor.Options):
        src_txt: Annotated[str | None, Mark.VERBATIM] = None
        """The text's column, or a format string over the columns, where it can't be recognised."""
        tgt_txt: Annotated[str | None, Mark.VERBATIM] = None
        """Text that follows src_txt directly. When it is set, only its tokens have loss."""
        concatenate: Annotated[bool, Mark.IN_BUNDLE] = False
        """Join the documents into full windows, for continued pre-training. They then attend to one another."""

    options: Options

    @cached_property
    def _encoder(self) -> "TextEncoder":
        return TextEncoder(self.tokenizer, self.control_tokens, self.options)

    def columns(self) -> frozenset[str]:
        return shapes.known_columns(self.options.src_txt, self.options.tgt_txt)

    def encode(self, row: dict[str, Any]) -> list[Example]:
        return self.record(self._encoder.encode(row, self.length, self.reserved))

    def prompt_ids(self, messages: list[Message], tools: Tools = ()) -> list[int]:
        return self._encoder.prompt_ids(messages, tools)

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        return self._encoder.prompt_of(row)


class TextEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", control: ControlTokens, options: Text.Options) -> None:
        self.tokenizer = tokenizer
        self.control = control
        self.options = options
        self._start = templates.start_ids(tokenizer)

    def encode(self, row: dict[str, Any], length: int, reserved: int) -> Encoded:
        """A document's windows have `length` tokens once plugins have added the `reserved` ones."""
        columns = cells.by_key(row)
        if self._is_conversation(columns):
            document = documents.read(row, self.options)
            encoded = self._document(document.text, length, reserved)
            return replace(encoded, findings=encoded.findings | document.findings)
        source, target = self._source(columns), self.options.tgt_txt
        used = shapes.columns_in(source) + shapes.columns_in(target)
        are_named = bool(self.options.src_txt or target)
        kind: accounting.Kind = "a conversation" if target else "a document"
        findings = accounting.findings("text", columns, used, kind, self.options, are_named)
        text = cells.text(shapes.fill(source, columns, "src_txt"), source)
        if target:
            encoded = self._completion(text, cells.text(shapes.fill(target, columns, "tgt_txt"), target))
        else:
            encoded = self._document(text, length, reserved)
        encoded.findings |= findings
        if shapes.is_unfilled(source, columns):
            encoded.findings.add(("incomplete", shapes.UNFILLED))
        return encoded

    def encode_pair(self, chosen: str, rejected: str) -> Encoded:
        """An example for each side, with loss on every token. Both spell control tokens out, or neither does."""
        mentioned = self._mentioned_token(chosen) or self._mentioned_token(rejected)
        sides = [Example(self._ended_ids(text, bool(mentioned))) for text in (chosen, rejected)]
        return self._encoded(sides, mentioned)

    def prompt_ids(self, messages: list[Message], tools: Tools) -> list[int]:
        if tools:
            raise RowError("the prompt has tools, which plain text has no place for")
        return self._ids(messages[-1]["content"], literal=False)

    def opening_ids(self, text: str) -> list[int]:
        """A text as the start of a document, in which a control token that is only mentioned stays text."""
        return self._ids(text, literal=bool(self._mentioned_token(text)))

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        """All that comes before `tgt_txt`. Without that, the whole document."""
        columns = cells.by_key(row)
        if self._is_conversation(columns):
            opening = documents.opening(row, self.options)
            return replace(self._to_continue(opening.text, opening.is_document), unused=opening.unused)
        source, target = self._source(columns), self.options.tgt_txt
        used = shapes.columns_in(source) + shapes.columns_in(target)
        are_named = bool(self.options.src_txt or target)
        unused = accounting.left_out(columns, used, "a conversation" if target else "a document", are_named)
        if shapes.is_unfilled(source, columns):
            raise RowError(shapes.UNFILLED)
        text = cells.text(shapes.fill(source, columns, "src_txt"), source)
        return replace(self._to_continue(text, is_document=not target), unused=unused)

    def bare_question(self, conversation: Conversation, system: str | None) -> RowPrompt:
        """For a model with no chat template."""
        messages = conversation.messages
        if self.options.empty_system == "omit" and messages[0] == {"role": "system", "content": ""}:
            messages, system = messages[1:], None
        if system or conversation.tools or len(messages) > 1:
            raise RowError(
                "the prompt has more than one message, or tools, but the model has no chat template to write them "
                "in. Name one in preprocessor.chat_template"
            )
        prompt = self._to_continue(messages[0]["content"], is_document=True)
        return replace(prompt, messages=messages, findings=list(variables.unread(conversation.template_kwargs)))

    def _to_continue(self, text: str, is_document: bool) -> RowPrompt:
        if not text.strip():
            raise RowError("the prompt is empty")
        literal = bool(self._mentioned_token(text + SOME_WORD))
        ids, opening = self._ids(text, literal), ""
        if text[-1].isspace():
            shared = shared_length(ids, self._ids(text + SOME_WORD, literal))
            ids, opening = without_space(self.tokenizer, ids, ids[:shared])
        return RowPrompt(ids, is_document=is_document, opening=opening)

    def _is_conversation(self, columns: cells.Columns) -> bool:
        return not (self.options.src_txt or self.options.tgt_txt) and documents.is_conversation(columns)

    def _source(self, columns: cells.Columns) -> str:
        pictures.refuse_media(columns, "plain text")
        source = self.options.src_txt or cells.first_of(shapes.TEXTS, columns)
        if source is None:
            raise RowError(f"none of the columns {', '.join(columns)} is `text`. Name one in preprocessor.src_txt")
        return source

    def _document(self, text: str, length: int, reserved: int) -> Encoded:
        if not text.strip():
            return Encoded([])
        mentioned = self._mentioned_token(text)
        ids = self._ended_ids(text, bool(mentioned))
        room = max(2, length - reserved)
        if self.options.concatenate or len(ids) <= room or self.options.overflow != "cut":
            return self._encoded([Example(ids, joinable=self.options.concatenate)], mentioned)
        encoded = self._encoded([Example(ids[window]) for window in windows(len(ids), room)], mentioned)
        encoded.findings.add(("note", f"split into windows of {length} tokens"))
        return encoded

    def _completion(self, prompt: str, answer: str) -> Encoded:
        """Encoded as one text, so a token that merges across the join counts as the answer's."""
        mentioned = self._mentioned_token(prompt + answer)
        ids = self._ended_ids(prompt + answer, bool(mentioned))
        example = Example(ids)
        example.labels[: shared_length(self._ids(prompt, bool(mentioned)), ids)] = IGNORE
        encoded = self._encoded([example], mentioned)
        if not answer.strip():
            encoded.findings.add(("incomplete", "the answer is empty"))
        return encoded

    def _encoded(self, examples: list[Example], mentioned: str | None) -> Encoded:
        encoded = Encoded(examples, stop_ids={end_id(self.tokenizer)})
        if mentioned:
            note = f"{mentioned} inside a document stays text, unless special_tokens.add names it"
            encoded.findings.add(("note", note))
        return encoded

    def _mentioned_token(self, text: str) -> str | None:
        """The first control token of a text that only mentions them, and was not written with them for this model."""
        end = self.tokenizer.eos_token or ""
        token = self.control.first_in(text.rstrip().removesuffix(end))
        if token is None:
            return None
        separates_documents = token == end and f"\n{end}\n" in text
        is_in_format = self.control.first_in(f"{self.options.src_txt} {self.options.tgt_txt}")
        return None if separates_documents or is_in_format or self.control.opens(text) else token

    def _ids(self, text: str, literal: bool) -> list[int]:
        encode = partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
        ids = in_pieces(text, self.control.spell if literal else encode)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _ended_ids(self, text: str, literal: bool) -> list[int]:
        end = end_id(self.tokenizer)
        if text.rstrip().endswith(self.tokenizer.eos_token):
            text = text.rstrip().removesuffix(self.tokenizer.eos_token if literal else "")
        ids = self._ids(text, literal)
        return ids if ids[-1:] == [end] else [*ids, end]
