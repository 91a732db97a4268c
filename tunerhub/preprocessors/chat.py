"""The preprocessor of conversations, which joins a `ChatEncoder` to a run's audit, cache and saved tokenizer."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from tunerhub.component import Mark
from tunerhub.data.examples import Example
from tunerhub.data.rows import column_key
from tunerhub.data.stats import DataStats
from tunerhub.errors import RowError
from tunerhub.preprocessors import adapting, image_chats, questions, reading, samples, shapes, unshown
from tunerhub.preprocessors.base import Preprocessor, RowPrompt, Tools
from tunerhub.preprocessors.calls import read_tools
from tunerhub.preprocessors.conversations import NO_TEMPLATE, ChatEncoder
from tunerhub.preprocessors.image_chats import ImageEncoder
from tunerhub.preprocessors.keys import IMAGES
from tunerhub.preprocessors.labelling import SOME_WORD
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.prelude import Template
from tunerhub.preprocessors.row_options import RowOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ONE_SYSTEM_PROMPT = (
    "all rows have the same system prompt, so it is saved in the result's chat template, for prompts that have none "
    "(preprocessor.system saves another)"
)


class _ColumnOptions(RowOptions, Preprocessor.Options):
    src_txt: Annotated[str | None, Mark.VERBATIM] = None
    """The prompt's column, or a format string over the columns, where it can't be recognised."""
    tgt_txt: Annotated[str | None, Mark.VERBATIM] = None
    """The same for the answer."""
    max_pixels: Annotated[Annotated[int, Field(ge=256)] | None, Mark.IN_BUNDLE] = None
    """A larger image is scaled down to this many pixels, and mostly takes fewer tokens; null is the model's own."""


class Chat(Preprocessor):
    """Conversations and prompt/answer rows, in the model's chat template."""

    cacheable = True

    class Options(ChatEncoder.Options, _ColumnOptions):
        pass

    options: Options

    def prepare(self, tokenizer: "PreTrainedTokenizerBase", length: int, added: Collection[int] = ()) -> None:
        super().prepare(tokenizer, length, added)
        self.chat_encoder = ChatEncoder(
            tokenizer, self.options, added=added, named_tokens=self.named_tokens, base_stop_ids=self.base_stop_ids
        )
        self.control_tokens = self.chat_encoder.control_tokens
        self._saved_steps = set(self.chat_encoder.steps)
        self._audit = ""
        tokenizer.chat_template = self.chat_encoder.template()

    def read(self, row: dict[str, Any]) -> Conversation:
        """`read_conversation`, with the run's options."""
        options = self.options
        return reading.read(row, options.src_txt, options.tgt_txt, options, options.train_on)

    def encode(self, row: dict[str, Any]) -> list[Example]:
        conversation = self.read(row)
        self._report_unshown_images(row, conversation)
        return self.record(self.encoder_for(conversation).encode(conversation))

    def encoder_for(self, conversation: Conversation) -> ChatEncoder:
        return self._image_encoder if conversation.images else self.chat_encoder

    @cached_property
    def _image_encoder(self) -> ImageEncoder:
        if self.processor is None:
            raise RowError("the row has images, but the model reads only text. Choose an image-text model")
        return ImageEncoder(self.chat_encoder, self, self.processor)

    def _report_unshown_images(self, row: dict[str, Any], conversation: Conversation) -> None:
        if self.processor and not (conversation.images or set(IMAGES) & set(map(column_key, self.options.ignore))):
            named = [*shapes.columns_in(self.options.src_txt), *shapes.columns_in(self.options.tgt_txt)]
            found = unshown.findings(row, conversation, named, self.image_reader.start)
            self.findings.update(("warning", finding) for finding in found)

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        options = self.options
        asked = questions.read(row, options.src_txt, options.tgt_txt, options, options.train_on)
        self._report_unshown_images(row, asked.conversation)
        prompt = self._write_prompt(asked.conversation)
        return replace(prompt, unused=asked.unused, answers=asked.answers, is_answered=asked.is_answered)

    def _write_prompt(self, conversation: Conversation) -> RowPrompt:
        prompt = self.encoder_for(conversation).prompt_of(conversation)
        self.findings.update(finding for finding in prompt.findings if finding[0] == "warning")  # For predict too.
        return prompt

    def prompt_with_images(self, messages: list[Message], tools: Tools = ()) -> RowPrompt:
        return self._image_encoder.prompt_of(Conversation(messages, read_tools(tools)))

    @property
    def converses(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def prompt_ids(self, messages: list[Message], tools: Tools = ()) -> list[int]:
        return self.chat_encoder.prompt_ids(Conversation(messages, read_tools(tools)))

    def answer_ends(self) -> set[int]:
        turns = [{"role": role, "content": SOME_WORD} for role in ("user", "assistant") * 2]
        return self.chat_encoder.encode(Conversation(turns), "assistant").stop_ids

    def answer_text(self, ids: list[int]) -> str:
        return self.chat_encoder.answer_text(ids)

    def columns(self) -> frozenset[str]:
        return shapes.known_columns(self.options.src_txt, self.options.tgt_txt)

    def cache_key(self) -> object:
        return super().cache_key(), self.chat_encoder.renderer.sources  # The date is in those templates that write it.

    def finish(self, stats: DataStats) -> None:
        """The saved template keeps only the steps that some row needed, so most runs save it unchanged."""
        if self.options.system is None and stats.rows > 1 and len(stats.system_prompts) == 1:
            [system] = stats.system_prompts
            if system:  # The model has never been asked without it.
                self.chat_encoder.adopt_system_prompt(system)
                stats.count("note", _ONE_SYSTEM_PROMPT, first="", rows=0)
        audit = "\n".join(finding.message for finding in stats.findings)
        self._saved_steps = self.chat_encoder.steps_needed(audit)
        self._audit = audit
        self.has_images = image_chats.NOTE in audit
        is_chat_model = not self.chat_encoder.has_fallback or NO_TEMPLATE in audit or self.has_images
        self.tokenizer.chat_template = self._saved_template() if is_chat_model else None

    def _saved_template(self) -> Template:
        vars(self).pop("_image_encoder", None)  # It has the steps that `chat_encoder` had when it was made.
        template = self.chat_encoder.template(self._saved_steps)
        return self._image_encoder.saved_template(template, self._audit) if self.has_images else template

    def adopt_end_token(self, index: int) -> None:
        if self.tokenizer.chat_template:
            self.chat_encoder.keep_end_token()
            self.tokenizer.chat_template = self._saved_template()
        super().adopt_end_token(index)

    def sample_prompts(self) -> dict[str, list[int]]:
        """The prompts that training writes for those of `samples.KINDS` that the saved template must write too."""
        prompts = {}
        for kind, sample in samples.KINDS.items():
            if adapting.steps_used(sample, self.chat_encoder.steps) <= self._saved_steps:
                with suppress(RowError):
                    prompts[kind] = self.chat_encoder.prompt_ids(sample)
        return prompts
