"""The preprocessor of conversations, which joins a `ChatEncoder` to a run's audit, cache and saved tokenizer."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from tunerhub.component import Mark
from tunerhub.data.examples import Example
from tunerhub.data.stats import DataStats
from tunerhub.errors import RowError
from tunerhub.preprocessors import adapting, questions, samples, shapes
from tunerhub.preprocessors.base import Preprocessor, RowPrompt, Tools
from tunerhub.preprocessors.calls import read_tools
from tunerhub.preprocessors.conversations import NO_TEMPLATE, ChatEncoder, read_conversation
from tunerhub.preprocessors.labelling import SOME_WORD
from tunerhub.preprocessors.messages import Conversation, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ONE_SYSTEM_PROMPT = (
    "all rows have the same system prompt, so it is saved in the result's chat template, for prompts that have none "
    "(preprocessor.system saves another)"
)


class _RowOptions(Preprocessor.Options):
    src_txt: Annotated[str | None, Mark.VERBATIM] = None
    """The prompt's column, or a format string over the columns, where it can't be recognised."""
    tgt_txt: Annotated[str | None, Mark.VERBATIM] = None
    """The same for the answer."""


class Chat(Preprocessor):
    """Conversations and prompt/answer rows, in the model's chat template."""

    cacheable = True

    class Options(ChatEncoder.Options, _RowOptions):
        pass

    options: Options

    def prepare(self, tokenizer: "PreTrainedTokenizerBase", length: int, added: Collection[int] = ()) -> None:
        super().prepare(tokenizer, length, added)
        self.chat_encoder = ChatEncoder(
            tokenizer, self.options, added=added, named_tokens=self.named_tokens, base_stop_ids=self.base_stop_ids
        )
        self.control_tokens = self.chat_encoder.control_tokens
        self._saved_steps = set(self.chat_encoder.steps)
        tokenizer.chat_template = self.chat_encoder.template()

    def read(self, row: dict[str, Any]) -> Conversation:
        """`read_conversation`, with the run's options."""
        options = self.options
        return read_conversation(row, options.src_txt, options.tgt_txt, options.ignore, options.train_on)

    def encode(self, row: dict[str, Any]) -> list[Example]:
        return self.record(self.chat_encoder.encode(self.read(row)))

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        options = self.options
        asked = questions.read(row, options.src_txt, options.tgt_txt, options.ignore, options.train_on)
        prompt = self._write_prompt(asked.conversation)
        return replace(prompt, unused=asked.unused, answers=asked.answers, is_answered=asked.is_answered)

    def _write_prompt(self, conversation: Conversation) -> RowPrompt:
        return self.chat_encoder.prompt_of(conversation)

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
        is_chat_model = not self.chat_encoder.has_fallback or NO_TEMPLATE in audit
        self.tokenizer.chat_template = self.chat_encoder.template(self._saved_steps) if is_chat_model else None

    def adopt_end_token(self, index: int) -> None:
        if self.tokenizer.chat_template:
            self.chat_encoder.keep_end_token()
            self.tokenizer.chat_template = self.chat_encoder.template(self._saved_steps)
        super().adopt_end_token(index)

    def sample_prompts(self) -> dict[str, list[int]]:
        """The prompts that training writes for those of `samples.KINDS` that the saved template must write too."""
        prompts = {}
        for kind, sample in samples.KINDS.items():
            if adapting.steps_used(sample, self.chat_encoder.steps) <= self._saved_steps:
                with suppress(RowError):
                    prompts[kind] = self.chat_encoder.prompt_ids(sample)
        return prompts
