"""A conversation to a prompt or to labelled sequences."""

import datetime
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from tunerhub.component import Mark, MaybePath
from tunerhub.data.examples import Example
from tunerhub.data.stats import Level
from tunerhub.errors import RowError, UserError
from tunerhub.preprocessors import adapting, cells, no_system, pictures, prelude, spans, templates, variables
from tunerhub.preprocessors.base import Encoded, RowPrompt
from tunerhub.preprocessors.control import ControlTokens
from tunerhub.preprocessors.labelling import Labeller
from tunerhub.preprocessors.long_text import refuse_long
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.passages import Passage
from tunerhub.preprocessors.reading import TrainOn
from tunerhub.preprocessors.renderer import QUESTION, Renderer, TemplateError
from tunerhub.preprocessors.row_options import SystemOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NO_TEMPLATE = f"the model has no chat template, so the built-in {templates.FALLBACK!r} is used and saved"
_AS_TEXT = "With preprocessor.tool_format=text, the whole run's tools and calls are written as text, which may fit it"
_KEPT_RENDERERS = 64


class ChatEncoder:
    """Writes conversations in a chat template. It leaves the tokenizer as it is, and remembers no conversation."""

    takes_images = False

    class Options(SystemOptions):
        system: Annotated[str | None, Mark.VERBATIM, Mark.IN_BUNDLE] = None
        """The system prompt for rows without one."""
        chat_template: Annotated[str | None, Mark.VERBATIM, MaybePath((".jinja", ".j2", ".txt"))] = None
        """A built-in name (plain, chatml or human_assistant), a .jinja file or the text; null is the model's own."""
        template_kwargs: Annotated[dict[str, Any], AfterValidator(variables.checked), Mark.VERBATIM, Mark.IN_BUNDLE] = (
            Field(default_factory=dict)
        )
        """Variables for the template, such as enable_thinking. A row's `chat_template_kwargs` win over them."""
        tool_format: Annotated[Literal["auto", "text"], Mark.IN_BUNDLE] = "auto"
        """How tools and calls are written. auto is the template's own way, and text where it has none."""
        train_on: Annotated[TrainOn, Mark.IN_BUNDLE] = "assistant"
        """Which tokens have loss: every answer, the last one, or the whole conversation."""
        empty_reasoning: Annotated[Literal["train", "skip"], Mark.IN_BUNDLE] = "train"
        """skip takes the loss off an empty <think> block that opens an answer, so the model goes on reasoning."""
        date: Literal["auto"] | datetime.date = "auto"
        """The date for templates that write one. auto is the day the run starts, and is saved as that day."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        options: Options | None = None,
        *,
        added: Collection[int] = (),
        named_tokens: Collection[str] = (),
        base_stop_ids: Sequence[int] = (),
        template: prelude.Template | None = None,
    ) -> None:
        """`template` takes the place of the options'. The other keywords mean what they do in `Preprocessor`."""
        self.tokenizer = tokenizer
        self.options = options = options or self.Options()
        self.date = datetime.date.today() if options.date == "auto" else options.date
        self.has_fallback = options.chat_template is None and not tokenizer.chat_template
        self._base_stop_ids = base_stop_ids

        inherited, self._template = prelude.split(template or templates.choose(options.chat_template, tokenizer))
        self._given_steps = inherited | prelude.variables(options.template_kwargs)
        if options.system is not None:
            self._given_steps["default_system"] = prelude.default_system(options.system)
        as_given = self._as_given()
        if adapting.takes_only_parts(as_given):
            self._given_steps |= prelude.around_texts(takes_only_parts=True)
            as_given = self._as_given()
        for_no_system = self._for_no_system() if options.empty_system == "omit" else {}
        self.steps = adapting.needed_steps(as_given, options.tool_format == "text") | for_no_system | self._given_steps
        """The prelude with which the template takes conversations of every kind."""
        self.renderer = Renderer(tokenizer, self.template(), self.date)
        self._renderers: dict[str, Renderer] = {}
        self.control_tokens = ControlTokens(tokenizer, added, named_tokens, self.renderer.sources[0])

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The tokens that ask for the next answer, with the conversation's tools, written as in training."""
        if not conversation.messages:
            raise RowError("the conversation is empty")
        text = self._renderer_for(conversation).render(self._messages(conversation), conversation.tools, prompt=True)
        return self.tokenizer.encode(self.opening + text, add_special_tokens=False)

    def prompt_of(self, conversation: Conversation) -> RowPrompt:
        """As `prompt_ids`, but it refuses what `encode` would, and ends at the token where an answer's loss starts."""
        self._check_texts(conversation)
        renderer = self._renderer_for(conversation)
        text = spans.next_prompt(renderer, Conversation(self._messages(conversation), conversation.tools))
        findings = list(self._template_findings(conversation))
        prompt = self._prompt(self.opening + text, renderer.habits.lead)
        return replace(prompt, messages=conversation.messages, tools=conversation.tools, findings=findings)

    def encode(self, conversation: Conversation, train_on: TrainOn | None = None) -> Encoded:
        """One example, or several if the template moves earlier text. `train_on` overrides the option."""
        train_on = train_on or self.options.train_on
        encoded = self.inspect(conversation)
        passages = self._passages(conversation, only_last=train_on == "last")
        if self.options.empty_reasoning == "skip":
            passages = [passage.without_empty_reasoning() for passage in passages]
        if not passages:
            encoded.system_prompt = None
        encoded.findings.update(("note", note) for note in self._notes(len(passages)))
        for passage in reversed(passages):
            everything = train_on == "all" and passage is passages[0]
            example, stop_ids = self._label(passage.behind(self.opening), everything)
            encoded.examples.append(example)
            encoded.stop_ids |= stop_ids
        return encoded

    def text(self, conversation: Conversation) -> str:
        """The whole conversation, as `apply_chat_template` writes it."""
        return self._renderer_for(conversation).render(self._messages(conversation), conversation.tools)

    def inspect(self, conversation: Conversation) -> Encoded:
        """Refuses and finds what `encode` would, but makes no example."""
        if not conversation.messages:
            raise RowError("the conversation is empty")
        self._check_texts(conversation)
        encoded = Encoded([], set(conversation.findings), system_prompt=_system_prompt(conversation))
        encoded.findings.update(("incomplete", gap) for gap in _gaps(conversation.messages))
        encoded.findings.update(self._template_findings(conversation))
        return encoded

    def answer_text(self, ids: list[int]) -> str:
        """What the model generated, without the white space that the template opens every answer with."""
        text = self.control_tokens.decode(ids)
        lead = self.renderer.habits.lead
        return text.removeprefix(lead) if lead.isspace() else text

    def template(self, steps: Collection[str] | None = None) -> prelude.Template:
        """The template to save, behind its prelude. Given `steps`, it has only those and what the options ask for."""
        kept = self.steps if steps is None else [*steps, *self._given_steps]
        return prelude.join({name: self.steps[name] for name in kept}, self._template)

    def steps_needed(self, audit: str) -> set[str]:
        """The steps for rows like those whose findings are in the text `audit`."""
        needed = {name for name, note in adapting.NOTES.items() if note in audit}
        if "calls_as_text" in needed:
            needed.add("tools_as_text")  # Whoever asks for a call offers tools.
        if "default_system" in self._given_steps or ("tools_as_text" in needed and "tools_as_text" in self.steps):
            needed.add("system_as_user")
        return needed.intersection(self.steps).union(self._given_steps)

    def keep_end_token(self) -> None:
        """Have the template go on writing today's `eos_token` once the tokenizer has another."""
        if "eos_token" in str(self._template) and self.tokenizer.eos_token:
            self._add_steps(prelude.variables({"eos_token": self.tokenizer.eos_token}) | self._given_steps)

    def adopt_system_prompt(self, text: str) -> None:
        """Have the template write it from now on, where a conversation has none."""
        self._add_steps({"default_system": prelude.default_system(text)})

    @cached_property
    def opening(self) -> str:
        """The start token, if the template leaves it to the model's processor, as those that take only parts do."""
        takes_only_parts = "takes_only_parts = true" in self.steps.get("text_as_parts", "")
        return self._unwritten_start() if takes_only_parts else ""

    def _unwritten_start(self) -> str:
        start = self.tokenizer.bos_token
        is_added = start and self.tokenizer.bos_token_id in templates.start_ids(self.tokenizer)
        return start if is_added and not self.renderer.render([QUESTION], prompt=True).startswith(start) else ""

    def _as_given(self) -> Renderer:
        return Renderer(self.tokenizer, prelude.join(self._given_steps, self._template), self.date)

    def _for_no_system(self) -> prelude.Prelude:
        """Found anew, since an inherited one may be for another template. It is always saved if that one was."""
        inherited = [self._given_steps.pop(name) for name in no_system.STEPS if name in self._given_steps]
        others = {name: text for name, text in self._given_steps.items() if name != "default_system"}
        step = no_system.step(Renderer(self.tokenizer, prelude.join(others, self._template), self.date))
        if inherited or self.options.system == "":
            self._given_steps |= step
        return step

    def _renderer_for(self, conversation: Conversation) -> Renderer:
        """Rows mostly share their variables, and finding a template's habits takes several renders."""
        given = conversation.template_kwargs
        if not given:
            return self.renderer
        key = cells.as_json(given)
        if key not in self._renderers:
            if len(self._renderers) == _KEPT_RENDERERS:
                self._renderers.clear()
            self._renderers[key] = variables.renderer_with(given, self.renderer)
        return self._renderers[key]

    def _prompt(self, text: str, lead: str) -> RowPrompt:
        ids, opening = self._labeller.before_answer(text, lead)
        return RowPrompt(ids, opening=opening)

    def _label(self, passage: Passage, everything: bool) -> tuple[Example, set[int]]:
        return self._labeller.label(passage, everything)

    def _add_steps(self, steps: prelude.Prelude) -> None:
        self._given_steps |= steps
        self.steps |= steps
        self._renderers.clear()
        self.renderer = Renderer(self.tokenizer, self.template(), self.date)

    @cached_property
    def _labeller(self) -> Labeller:
        terminator = self.renderer.habits.terminator
        if terminator and not self.renderer.control.search(terminator):
            raise UserError(
                f"the chat template ends answers with {terminator.strip()}, which is not a token of the tokenizer, "
                "so the model could not stop on it. Add the template's markers in "
                "preprocessor.plugins.special_tokens.add, or set preprocessor.chat_template=plain."
            )
        return Labeller(self.tokenizer, bool(terminator), self._base_stop_ids)

    def _messages(self, conversation: Conversation) -> list[Message]:
        if not self.takes_images:
            conversation.refuse_images("this preprocessor")
        return [adapting.with_plain_arguments(message, self.steps) for message in conversation.messages]

    def _passages(self, conversation: Conversation, only_last: bool) -> list[Passage]:
        messages = self._messages(conversation)
        trained = conversation.trained_answers()
        if not trained:
            return []
        if only_last:
            trained = trained[-1:]
        renderer = self._renderer_for(conversation)
        try:
            return spans.passages(renderer, Conversation(messages, conversation.tools), trained)
        except TemplateError as error:
            if (conversation.tools or adapting.has_calls(conversation)) and self.options.tool_format != "text":
                raise RowError(f"{error}. {_AS_TEXT}") from error
            raise

    def _check_texts(self, conversation: Conversation) -> None:
        messages = list(map(pictures.without_images, conversation.messages))
        refuse_long(messages)
        for beside in filter(None, (conversation.tools, conversation.template_kwargs)):
            self.control_tokens.refuse(cells.as_json(beside))
        for message in messages:
            self.control_tokens.refuse(message["content"])
            other_values = [value for key, value in message.items() if key not in ("role", "content")]
            if other_values:
                self.control_tokens.refuse(cells.as_json(other_values))

    def _template_findings(self, conversation: Conversation) -> Iterator[tuple[Level, str]]:
        """The saved template is made to suit the rows by the notes."""
        for name in adapting.steps_used(conversation, self.steps):
            yield "note", adapting.NOTES[name]
        has_system = conversation.messages[0]["role"] == "system"
        is_empty = (_system_prompt(conversation) if has_system else self.options.system) == ""
        if is_empty and self.options.empty_system == "omit" and self.steps.keys().isdisjoint(no_system.STEPS):
            yield "warning", no_system.STAYS
        if self.has_fallback:
            yield "note", NO_TEMPLATE
        yield from variables.unread(conversation.template_kwargs, self.renderer.sources[bool(conversation.tools)])

    def _notes(self, examples: int) -> Iterator[str]:
        if examples > 1:
            yield "the template would drop or move earlier text, so the row became several examples"
        if not self.renderer.habits.terminator:
            yield f"the template does not end answers, so {self.tokenizer.eos_token} is trained there"


def _system_prompt(conversation: Conversation) -> str:
    first = conversation.messages[0]
    return first["content"] if first["role"] == "system" else ""


def _gaps(messages: list[Message]) -> Iterator[str]:
    for message in messages:
        is_empty = not (message["content"].strip() or "tool_calls" in message)
        if is_empty and message["role"] in ("user", "assistant") and message.get("weight", 1):
            yield f"a message of the {message['role']} is empty"
