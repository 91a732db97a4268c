"""Conversations, in the model's chat template, with loss on the assistant's turns."""

import datetime
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from tunerhub.component import Mark, MaybePath
from tunerhub.data.examples import Example
from tunerhub.data.tally import Tally
from tunerhub.errors import RowError
from tunerhub.preprocessors import cells, shapes, templates
from tunerhub.preprocessors.adapting import Adapter
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.labelling import Labeller
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.renderer import Renderer
from tunerhub.preprocessors.spans import Passage, Spans

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NO_TEMPLATE = f"the model has no chat template, so the built-in {templates.FALLBACK!r} is used and saved"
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
        train_on: Annotated[Literal["assistant", "last", "all"], Mark.IN_BUNDLE] = "assistant"
        """Which tokens have loss: every answer, the last one, or the whole conversation."""
        date: Literal["auto"] | datetime.date = "auto"
        """The date for templates that write one. auto is the day the run starts, and is saved as that day."""

    options: Options

    def prepare(self, tokenizer: "PreTrainedTokenizerBase", length: int, added: Collection[int] = ()) -> None:
        super().prepare(tokenizer, length, added)
        self._has_fallback = self.options.chat_template is None and not tokenizer.chat_template
        tokenizer.chat_template = templates.choose(self.options.chat_template, tokenizer)
        date = datetime.date.today() if self.options.date == "auto" else self.options.date
        self._renderer = Renderer(tokenizer, self.options.template_kwargs, date)
        self._adapter = Adapter(self._renderer, lambda message: self.report("note", message))

    def columns(self) -> frozenset[str]:
        return shapes.KNOWN.union(shapes.columns_in(self.options.src_txt), shapes.columns_in(self.options.tgt_txt))

    def cache_key(self) -> object:
        return super().cache_key(), self._renderer.sources  # The date is in those templates that write it.

    def finish(self, tally: Tally) -> None:
        if self._has_fallback and not any(finding.message == _NO_TEMPLATE for finding in tally.findings):
            self.tokenizer.chat_template = None  # No row was a conversation, so the result is no chat model.

    def encode(self, row: dict[str, Any]) -> list[Example]:
        columns = cells.by_key(row)
        shape = shapes.recognise(columns, self.options.src_txt, self.options.tgt_txt)
        self.report_shape(shape.name, columns, shape.used)
        return self._examples(shape.conversation, self.options.train_on == "all")

    def _examples(self, given: Conversation, everything: bool) -> list[Example]:
        conversation = Conversation(self._with_system(given.messages), given.tools)
        self._audit(conversation.messages)
        passages = self._first_that_works(conversation)
        self._audit_template(len(passages))
        examples = [self._labeller.label(passage, everything and not at) for at, passage in enumerate(passages)]
        return examples[::-1]

    @property
    def converses(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        conversation = self._adapter.adapt(Conversation(self._with_system(messages)))
        prompt = self._renderer.render(conversation.messages, prompt=True)
        return self.tokenizer.encode(prompt, add_special_tokens=False)

    def answer_text(self, ids: list[int]) -> str:
        """Without the white space that the template opens every answer with."""
        text, lead = super().answer_text(ids), self._renderer.habits.lead
        return text.removeprefix(lead) if lead.isspace() else text

    @cached_property
    def _labeller(self) -> Labeller:
        return Labeller(self.tokenizer, bool(self._renderer.habits.terminator), self.stop_ids)

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if not messages:
            raise RowError("the conversation is empty")
        if self.options.system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.options.system}, *messages]

    def _first_that_works(self, conversation: Conversation) -> list[Passage]:
        found, refusals = set(self.findings), []
        for adapted in self._adapter.versions(conversation):
            try:
                return self._passages(adapted)
            except RowError as refusal:
                self.findings = set(found)
                refusals.append(refusal)
        raise refusals[0]

    def _passages(self, conversation: Conversation) -> list[Passage]:
        answers = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        if not answers:
            raise RowError("the conversation has no assistant message")
        trained = [index for index in answers if conversation.messages[index].get("weight", 1)]
        if not trained:
            return []
        return Spans(self._renderer, conversation).passages(
            trained[-1:] if self.options.train_on == "last" else trained
        )

    def _audit(self, messages: list[Message]) -> None:
        for message in messages:
            self.audit_text(message["content"])
            if message["role"] in ("user", "assistant") and not (message["content"].strip() or "tool_calls" in message):
                self.report("warning", f"a message of the {message['role']} is empty")

    def _audit_template(self, examples: int) -> None:
        terminator = self._renderer.habits.terminator
        if self._has_fallback:
            self.report("note", _NO_TEMPLATE)
        if examples > 1:
            self.report("note", "the template would drop or move earlier text, so the row became several examples")
        if not terminator:
            self.report("note", f"the template does not end answers, so {self.tokenizer.eos_token} is trained there")
        elif not self._renderer.control.search(terminator):
            self.report(
                "warning",
                f"answers end with {terminator.strip()}, which is not one token, so the model won't stop on it. "
                "Name it in preprocessor.plugins.special_tokens.add",
            )
