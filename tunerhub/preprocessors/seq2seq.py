"""A source for the encoder and a target for the decoder."""

import re
from collections.abc import Collection
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import Field

from tunerhub.component import Mark
from tunerhub.data.examples import IGNORE, Example
from tunerhub.errors import RowError, UserError
from tunerhub.preprocessors import accounting, cells, pictures, questions, reading, shapes, variables
from tunerhub.preprocessors.adapting import reasoning_as_text
from tunerhub.preprocessors.base import Limit, Preprocessor, RowPrompt, Tools
from tunerhub.preprocessors.labelling import end_id
from tunerhub.preprocessors.long_text import refuse_long
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.row_options import RowOptions
from tunerhub.preprocessors.templates import added_around
from tunerhub.preprocessors.tokenized import integers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Affix = Annotated[str | None, Mark.VERBATIM, Mark.IN_BUNDLE]
_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask")
_LOOKS_LIKE_A_TOKEN = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


class _Edge(NamedTuple):
    """What stands on one side of a text."""

    ids: list[int]
    text: str
    """The words next to the text, which are encoded together with it."""


class Seq2Seq(Preprocessor):
    """Prompt and answer for an encoder-decoder. An affix's tokens replace those that the tokenizer adds there."""

    cacheable = True

    class Options(RowOptions, Preprocessor.Options):
        src_txt: Annotated[str | None, Mark.VERBATIM] = None
        """The source's column, or a format string over the columns, where it can't be recognised."""
        tgt_txt: Annotated[str | None, Mark.VERBATIM] = None
        """The same for the target."""
        system: Annotated[str | None, Mark.VERBATIM, Mark.IN_BUNDLE] = None
        """The system prompt for rows without one. It opens the source."""
        source_prefix: Affix = None
        """Tokens or words before the source. Anything written as <this> or [this] must be a token."""
        source_suffix: Affix = None
        """The same after the source. A cut source keeps it."""
        decoder_prefix: Affix = None
        """What the decoder is given after its start token. It has no loss."""
        target_length: Annotated[Literal["auto"] | Annotated[int, Field(ge=1)], Mark.IN_BUNDLE] = "auto"
        """The most tokens that the decoder reads, its start and prefix included; auto is sequence_length."""

    options: Options

    def prepare(self, tokenizer: "PreTrainedTokenizerBase", length: int, added: Collection[int] = ()) -> None:
        super().prepare(tokenizer, length, added)
        options = self.options
        start = _start_id(self.model_config)
        self.target_length = length if options.target_length == "auto" else options.target_length
        before, after = added_around(self._ids("a"), tokenizer("a")["input_ids"])
        self._prefix = self._edge("source_prefix", before)
        self._suffix = self._edge("source_suffix", after)
        before, after = added_around(self._target_ids("a"), tokenizer(text_target="a")["input_ids"])
        given = self._edge("decoder_prefix", [])
        self.decoder_start = [start, *given.ids, *self._ids(given.text)]
        if before[:1] == [start]:
            before = before[1:]
        self._opening = [] if given.ids else before
        self._closing = after or [end_id(tokenizer)]
        if len(self._prefix.ids) + len(self._suffix.ids) + len(self._ids(self._suffix.text)) >= length:
            raise UserError(f"preprocessor.sequence_length = {length} leaves no room between the source's affixes.")
        if len(self.decoder_start) > self.target_length:
            raise UserError(f"preprocessor.target_length = {self.target_length} is shorter than the decoder's prefix.")

    def columns(self) -> frozenset[str]:
        return shapes.known_columns(self.options.src_txt, self.options.tgt_txt)

    def cache_key(self) -> object:
        return super().cache_key(), self.decoder_start

    def limit_passed(self, example: Example) -> Limit | None:
        limits = (
            Limit("sequence_length", self.length, len(example.encoder_ids)),
            Limit("target_length", self.target_length, len(example.input_ids) - 1),
        )
        return next((limit for limit in limits if limit.found > limit.most), None)

    def encode(self, row: dict[str, Any]) -> list[Example]:
        options = self.options
        columns = cells.by_key(row)
        if "input_ids" in columns and not (options.src_txt or options.tgt_txt):
            return [self._tokenized(columns)]
        conversation = reading.read(row, options.src_txt, options.tgt_txt, options)
        self.findings |= conversation.findings
        messages = self._checked(conversation)
        trained = conversation.trained_answers()
        if self.tokenizer.chat_template and not (options.source_prefix or options.source_suffix):
            self.report("note", "the chat template is not used; its markers may go in source_prefix and source_suffix")
        self.stop_ids.add(end_id(self.tokenizer))
        return [self._answer_example(messages[:index], messages[index]["content"]) for index in trained]

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        options = self.options
        columns = cells.by_key(row)
        if "input_ids" in columns and not (options.src_txt or options.tgt_txt):
            unused = accounting.left_out(columns, _TOKEN_COLUMNS, "token ids", are_named=True)
            return RowPrompt(self._source_ids(columns), unused=unused)
        asked = questions.read(row, options.src_txt, options.tgt_txt, options)
        conversation = asked.conversation
        return RowPrompt(self.prompt_ids(self._checked(conversation)), conversation.messages, unused=asked.unused)

    def _checked(self, conversation: Conversation) -> list[Message]:
        conversation.refuse_images("an encoder-decoder")
        refuse_long(conversation.messages)
        messages = [reasoning_as_text(message) for message in conversation.messages]
        if conversation.tools or any("tool_calls" in message for message in messages):
            raise RowError("the row uses tools, which a source and a target have no place for")
        if any("text_weights" in message for message in messages):
            raise RowError("only a part of an answer has loss, but all of a target has")
        self.findings.update(variables.unread(conversation.template_kwargs))
        for message in messages:
            self._audit(message)
        return messages

    def _audit(self, message: Message) -> None:
        """Other special tokens than those that frame a text are an encoder-decoder's own, such as T5's sentinels."""
        self.control_tokens.refuse_framing(message["content"].removesuffix(self.tokenizer.eos_token or ""))
        if message["role"] != "system" and not message["content"].strip():
            self.report("incomplete", "a target is empty" if message["role"] == "assistant" else "a source is empty")

    @property
    def converses(self) -> bool:
        return True

    def prompt_ids(self, messages: list[Message], tools: Tools = ()) -> list[int]:
        """The encoder's input for the next answer, written as in training."""
        if tools:
            raise RowError("the prompt has tools, which a source has no place for")
        prefix, suffix = self._prefix, self._suffix
        text = prefix.text + self._source_text(messages)
        body = self._ids(text + suffix.text)
        room = self.length - len(prefix.ids) - len(suffix.ids)
        if len(body) > room and self.options.overflow == "cut":
            self.report("incomplete", f"the source is cut to {self.length} tokens")
            tail = self._ids(suffix.text)
            body = self._ids(text)[: room - len(tail)] + tail
        ids = [*prefix.ids, *body, *suffix.ids]
        if not ids:
            raise RowError("the source is empty")
        return ids

    def _source_text(self, messages: list[Message]) -> str:
        """One question stands bare. Earlier turns make it a transcript."""
        if self.options.system is not None and not any(message["role"] == "system" for message in messages[:1]):
            messages = [{"role": "system", "content": self.options.system}, *messages]
        if self.options.empty_system == "omit":
            messages = [message for message in messages if message["role"] != "system" or message["content"]]
        is_transcript = any(message["role"] == "assistant" for message in messages)
        paragraphs = []
        for message in messages:
            speaker = f"{message['role'].capitalize()}: " if is_transcript and message["role"] != "system" else ""
            paragraphs.append(speaker + message["content"])
        return "\n\n".join(paragraphs)

    def _answer_example(self, context: list[Message], answer: str) -> Example:
        target = self._target_ids(answer)
        closing = [] if target[-len(self._closing) :] == self._closing else self._closing
        return self._example(self.prompt_ids(context), [*self._opening, *target, *closing])

    def _tokenized(self, columns: cells.Columns) -> Example:
        source = self._source_ids(columns)
        self.findings |= accounting.findings("pre-tokenized", columns, _TOKEN_COLUMNS, "token ids", self.options)
        if "labels" not in columns:
            raise RowError("the row has `input_ids` for the encoder, but no `labels` for the decoder")
        labels = integers(columns, "labels").tolist()
        while labels[-1:] == [IGNORE]:
            labels.pop()
        if not all(0 <= index < len(self.tokenizer) for index in labels):
            raise self._wrong_ids()
        return self._example(source, labels)

    def _source_ids(self, columns: cells.Columns) -> list[int]:
        pictures.refuse_media(columns, "token ids")
        source = integers(columns, "input_ids")
        if "attention_mask" in columns:
            source = source[integers(columns, "attention_mask", len(source)) != 0]
        ids = source.tolist()
        if not ids or not all(0 <= index < len(self.tokenizer) for index in ids):
            raise self._wrong_ids()
        if len(ids) > self.length and self.options.overflow == "cut":
            self.report("incomplete", f"the source is cut to {self.length} tokens")
            ids = ids[: self.length]
        return ids

    def _wrong_ids(self) -> RowError:
        return RowError(f"`input_ids` and `labels` must hold ids from 0 to {len(self.tokenizer) - 1}")

    def _example(self, source: list[int], target: list[int]) -> Example:
        room = self.target_length + 1 - len(self.decoder_start)  # The last target is predicted, and never read.
        if len(target) > room and self.options.overflow == "cut":
            self.report("incomplete", f"the target is cut to {self.target_length} tokens, so it has no end token")
            target = target[:room]
        start = list(self.decoder_start)
        return Example(start + target, [IGNORE] * len(start) + target, encoder_ids=source)

    def _edge(self, option: str, usual_ids: list[int]) -> _Edge:
        vocabulary = self.tokenizer.get_vocab()
        added = sorted((token for token in self.tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        a_token = "|".join([*map(re.escape, added), _LOOKS_LIKE_A_TOKEN])
        parts = re.split(f"({a_token})", getattr(self.options, option) or "")  # Words and tokens take turns.
        lacking = next((token for token in parts[1::2] if token not in vocabulary), None)
        if lacking:
            raise UserError(
                f"preprocessor.{option} has {lacking!r}, which is not one of the tokenizer's tokens. Add it in "
                "preprocessor.plugins.special_tokens.add, or if it is text, put it in a format string in src_txt."
            )
        pieces = [[vocabulary[part]] if index % 2 else self._ids(part) for index, part in enumerate(parts)]
        beside_text = 0 if option == "source_suffix" else -1
        del pieces[beside_text]
        return _Edge(list(chain.from_iterable(pieces)) or usual_ids, parts[beside_text])

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False) if text else []

    def _target_ids(self, text: str) -> list[int]:
        return self.tokenizer(text_target=text, add_special_tokens=False, verbose=False)["input_ids"]


def _start_id(config: Any) -> int:
    if not config.is_encoder_decoder:
        raise UserError("preprocessor.type = 'seq2seq' is for encoder-decoders, but the model is a causal one.")
    start = getattr(config, "decoder_start_token_id", None)
    if start is None:  # T5Gemma has no start token of its own, and begins with its decoder's BOS.
        start = getattr(getattr(config, "decoder", None), "bos_token_id", None)
    if start is None:
        raise UserError("the model names no start token. Set model.config_overrides.decoder_start_token_id.")
    return start
