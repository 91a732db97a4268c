"""Conversations, in the model's chat template, with loss on the assistant's turns."""

import datetime
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from tunerhub.component import Mark, MaybePath
from tunerhub.data.examples import Example
from tunerhub.data.stats import DataStats
from tunerhub.errors import RowError, UserError
from tunerhub.preprocessors import adapting, cells, prelude, samples, shapes, spans, templates
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.labelling import Labeller
from tunerhub.preprocessors.long_text import refuse_long
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.renderer import Renderer, TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NO_TEMPLATE = f"the model has no chat template, so the built-in {templates.FALLBACK!r} is used and saved"
_AS_TEXT = "With preprocessor.tool_format=text, the whole run's tools and calls are written as text, which may fit it"
_NOT_FOR_TEMPLATES = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "sanitize_control_tokens", "return_assistant_tokens_mask"),
}


def _template_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    if reserved := arguments.keys() & _NOT_FOR_TEMPLATES:
        raise ValueError(f"may not set {min(reserved)}, which tunerhub passes to the template itself")
    return arguments


class Chat(Preprocessor):
    """Conversations and prompt/answer rows, in the model's chat template."""

    cacheable = True

    class Options(Preprocessor.Options):
        src_txt: Annotated[str | None, Mark.VERBATIM] = None
        """The prompt's column, or a format string over the columns, where it can't be recognised."""
        tgt_txt: Annotated[str | None, Mark.VERBATIM] = None
        """The same for the answer."""
        system: Annotated[str | None, Mark.VERBATIM, Mark.IN_BUNDLE] = None
        """The system prompt for rows without one."""
        chat_template: Annotated[str | None, Mark.VERBATIM, MaybePath((".jinja", ".j2", ".txt"))] = None
        """A built-in name (plain or chatml), a .jinja file or the text; null is the model's own."""
        template_kwargs: Annotated[
            dict[str, Any], AfterValidator(_template_arguments), Mark.VERBATIM, Mark.IN_BUNDLE
        ] = Field(default_factory=dict)
        """Variables for the template, such as enable_thinking."""
        tool_format: Annotated[Literal["auto", "text"], Mark.IN_BUNDLE] = "auto"
        """How tools and calls are written. auto is the template's own way, and text where it has none."""
        train_on: Annotated[Literal["assistant", "last", "all"], Mark.IN_BUNDLE] = "assistant"
        """Which tokens have loss: every answer, the last one, or the whole conversation."""
        date: Literal["auto"] | datetime.date = "auto"
        """The date for templates that write one. auto is the day the run starts, and is saved as that day."""

    options: Options

    def prepare(self, tokenizer: "PreTrainedTokenizerBase", length: int, added: Collection[int] = ()) -> None:
        super().prepare(tokenizer, length, added)
        self._has_fallback = self.options.chat_template is None and not tokenizer.chat_template
        self.date = datetime.date.today() if self.options.date == "auto" else self.options.date
        inherited, self._template = prelude.split(templates.choose(self.options.chat_template, tokenizer))
        self._given = inherited | prelude.variables(self.options.template_kwargs)
        if self.options.system is not None:
            self._given["default_system"] = prelude.default_system(self.options.system)
        needed = adapting.needed_steps(self._rendering(self._given), self.options.tool_format == "text")
        self._steps = needed | self._given
        self._renderer = self._rendering(self._steps)
        self._saved_steps = self._steps

    def _rendering(self, steps: prelude.Prelude) -> Renderer:
        self.tokenizer.chat_template = prelude.join(steps, self._template)
        return Renderer(self.tokenizer, self.date)

    def columns(self) -> frozenset[str]:
        return shapes.KNOWN.union(shapes.columns_in(self.options.src_txt), shapes.columns_in(self.options.tgt_txt))

    def cache_key(self) -> object:
        return super().cache_key(), self._renderer.sources  # The date is in those templates that write it.

    def finish(self, stats: DataStats) -> None:
        """The saved template keeps only the steps that some row needed, so most runs save it unchanged."""
        said = "\n".join(finding.message for finding in stats.findings)
        used = {name for name, note in adapting.NOTES.items() if note in said}
        if "calls_as_text" in used:
            used.add("tools_as_text")  # Whoever asks for a call offers tools.
        if "default_system" in self._given or ("tools_as_text" in used and "tools_as_text" in self._steps):
            used.add("system_as_user")
        self._saved_steps = {name: step for name, step in self._steps.items() if name in used or name in self._given}
        is_chat_model = not self._has_fallback or _NO_TEMPLATE in said
        self.tokenizer.chat_template = prelude.join(self._saved_steps, self._template) if is_chat_model else None

    def adopt_end_token(self, index: int) -> None:
        if self.tokenizer.chat_template and "eos_token" in str(self._template) and self.tokenizer.eos_token:
            earlier = prelude.variables({"eos_token": self.tokenizer.eos_token})  # The template goes on writing this.
            self._steps, self._saved_steps = earlier | self._steps, earlier | self._saved_steps
            self._renderer = self._rendering(self._steps)
            self.tokenizer.chat_template = prelude.join(self._saved_steps, self._template)
        super().adopt_end_token(index)

    def sample_prompts(self) -> dict[str, list[int]]:
        """The prompts that training writes for those of `samples.KINDS` that the saved template must write too."""
        prompts = {}
        for kind, sample in samples.KINDS.items():
            if adapting.steps_used(sample, self._steps) <= self._saved_steps.keys():
                with suppress(RowError):
                    prompts[kind] = self._prompt_ids(sample)
        return prompts

    def encode(self, row: dict[str, Any]) -> list[Example]:
        columns = shapes.read_row(row, self.options.src_txt, self.options.tgt_txt)
        shape = shapes.recognise(columns, self.options.src_txt, self.options.tgt_txt)
        self.account_for(shape.name, columns, shape.used, "a conversation")
        return self._examples(shape.conversation, self.options.train_on == "all")

    def _examples(self, given: Conversation, everything: bool) -> list[Example]:
        if not given.messages:
            raise RowError("the conversation is empty")
        refuse_long(given.messages)
        self._audit(given)
        for name in adapting.steps_used(given, self._steps):
            self.report("note", adapting.NOTES[name])
        try:
            passages = self._passages(self._as_rendered(given))
        except TemplateError as error:
            if (given.tools or adapting.has_calls(given)) and self.options.tool_format != "text":
                raise RowError(f"{error}. {_AS_TEXT}") from error
            raise
        self._audit_template(len(passages))
        examples = [self._labeller.label(passage, everything and not at) for at, passage in enumerate(passages)]
        return examples[::-1]

    @property
    def converses(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        if not messages:
            raise RowError("the conversation is empty")
        return self._prompt_ids(Conversation(messages))

    def _prompt_ids(self, given: Conversation) -> list[int]:
        conversation = self._as_rendered(given)
        prompt = self._renderer.render(conversation.messages, conversation.tools, prompt=True)
        return self.tokenizer.encode(prompt, add_special_tokens=False)

    def answer_text(self, ids: list[int]) -> str:
        """Without the white space that the template opens every answer with."""
        text, lead = super().answer_text(ids), self._renderer.habits.lead
        return text.removeprefix(lead) if lead.isspace() else text

    @cached_property
    def _labeller(self) -> Labeller:
        terminator = self._renderer.habits.terminator
        if terminator and not self._renderer.control.search(terminator):
            raise UserError(
                f"the chat template ends answers with {terminator.strip()}, which is not a token of the tokenizer, "
                "so the model could not stop on it. Add the template's markers in "
                "preprocessor.plugins.special_tokens.add, or set preprocessor.chat_template=plain."
            )
        return Labeller(self.tokenizer, bool(terminator), self.stop_ids, self.base_stop_ids)

    def _as_rendered(self, given: Conversation) -> Conversation:
        messages = [adapting.with_plain_arguments(message, self._steps) for message in given.messages]
        return Conversation(messages, given.tools)

    def _passages(self, conversation: Conversation) -> list[spans.Passage]:
        answers = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        if not answers:
            raise RowError("the conversation has no assistant message")
        trained = [index for index in answers if conversation.messages[index].get("weight", 1)]
        if not trained:
            return []
        trained = trained[-1:] if self.options.train_on == "last" else trained
        return spans.passages(self._renderer, conversation, trained)

    def _audit(self, conversation: Conversation) -> None:
        self.audit_text(cells.as_json(conversation.tools))
        for message in conversation.messages:
            self.audit_text(message["content"])
            self.audit_text(cells.as_json([value for key, value in message.items() if key not in ("role", "content")]))
            is_empty = not (message["content"].strip() or "tool_calls" in message)
            if is_empty and message["role"] in ("user", "assistant") and message.get("weight", 1):
                self.report("incomplete", f"a message of the {message['role']} is empty")

    def _audit_template(self, examples: int) -> None:
        if self._has_fallback:
            self.report("note", _NO_TEMPLATE)
        if examples > 1:
            self.report("note", "the template would drop or move earlier text, so the row became several examples")
        if not self._renderer.habits.terminator:
            self.report("note", f"the template does not end answers, so {self.tokenizer.eos_token} is trained there")
