"""Talking to a model."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tunerhub import console
from tunerhub.build.saved_model import SavedModel, inherited_preprocessor
from tunerhub.commands import provenance
from tunerhub.config.layers import Layer
from tunerhub.errors import RowError, UserError
from tunerhub.generation import asking, replies
from tunerhub.generation.reading import Part
from tunerhub.generation.samples import Decoding
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import pictures
from tunerhub.preprocessors.base import Tools
from tunerhub.preprocessors.calls import Call, named_tools
from tunerhub.preprocessors.cells import Columns, as_json
from tunerhub.preprocessors.messages import Message
from tunerhub.preprocessors.renderer import QUESTION
from tunerhub.textfile import read_json

Show = Callable[[str], None]


def read_tools_file(path: Path) -> Tools:
    """A list of tools, or an object with one under `tools`, as a training row or a request has."""
    given = read_json(path, strict=True)
    try:
        tools = named_tools(given.get("tools", given) if isinstance(given, dict) else given)
    except RowError as error:
        raise UserError(f"{path}: {error}.") from error
    if not tools:
        raise UserError(f"{path} has no tools.")
    return tools


class ChatSession:
    def __init__(
        self,
        name: str,
        given: Sequence[Layer],
        decoding: Decoding,
        seed: int | None = None,
        tools: Tools = (),
        images: Sequence[str] = (),
    ) -> None:
        with quiet_libraries():
            self.saved = SavedModel(name, [*inherited_preprocessor(name, given, whole=False), *given])
            self.saved.require_generation("chat")
            self.preprocessor = self.saved.prompter()
            self.preprocessor.image_reader.begin_row(Path())
            self.images: list[str] = []
            """Those that go with the next question."""
            for image in images:
                self.attach(image)
            if tools:
                self.preprocessor.prompt_ids([QUESTION], tools)  # One that takes none says so before the weights load.
                asking.warn_of_unread_calls(self.preprocessor, name)
            self.sampler = self.saved.sampler(self.saved.load())
        self.decoding, self.seed, self.tools = decoding, seed, tools
        self._turns = 0
        self.messages: list[Message] = []
        self.open_calls: list[Call] = []
        """The last answer's calls that have no result yet."""
        self.remarks: list[str] = []
        """What the user should know about the last turn."""
        if not self.preprocessor.converses:
            console.note("the model has no chat template or was trained on plain text, so it continues what you write.")
        form = provenance.prompt_format(self.saved)
        if form:
            console.note(f"the model was trained on prompts of the form {form!r}. Write yours so too.")

    def reset(self) -> None:
        self.messages, self.open_calls, self.images = [], [], []

    def attach(self, image: str) -> None:
        if self.preprocessor.processor is None:
            raise UserError(f"{self.saved.name} reads only text, so it can't be shown {image}.")
        try:
            self.preprocessor.prompt_with_images([{"role": "user", "content": pictures.PLACEHOLDER, "images": [image]}])
        except RowError as error:
            raise UserError(f"{str(error).partition('. A relative path')[0]}.") from error
        self.images.append(image)

    def ask(self, text: str, show: Show | None = None) -> str | None:
        """The answer's content. While a call is open the text is its result, and only the last result is answered.

        A turn that fails or is interrupted leaves the conversation as it was.
        """
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise UserError("the prompt is not valid text in this terminal's encoding.")
        message: Message = {"role": "user", "content": text}
        if self.images:
            places = text.count(pictures.PLACEHOLDER)
            if places not in (0, len(self.images)):
                raise UserError(f"the text has {places} {pictures.PLACEHOLDER}, but you gave {len(self.images)}.")
            [message] = pictures.placed([message], Columns(images=self.images))
        if self.open_calls:
            message |= {"role": "tool", "name": self.open_calls[0]["function"]["name"]}
        if len(self.open_calls) > 1:
            self.messages, self.open_calls = [*self.messages, message], self.open_calls[1:]
            answer = None
        else:
            answer = self._answer([*self.messages, message], show)
        self.images = []
        return answer

    def _answer(self, asked: list[Message], show: Show | None) -> str:
        self.preprocessor.findings = set()
        self._turns += 1
        seed = None if self.seed is None else (self.seed, self._turns)
        transcript = _Transcript(show) if show else None
        with quiet_libraries():
            answer = replies.reply(self.sampler, self.preprocessor, asked, self.decoding, seed, transcript, self.tools)
        self.open_calls = answer.reply.tool_calls
        # Its own words stay as they are, unless only the template may write them.
        has_markers = any(marker in answer.text for marker in self.preprocessor.control_tokens.answer_markers)
        said = {"role": "assistant", "content": answer.text}
        self.messages = [*asked, answer.reply.as_message() if self.open_calls or has_markers else said]
        findings = sorted(self.preprocessor.findings)
        self.remarks = [message for level, message in findings if level in ("warning", "incomplete")]
        if not answer.finished:
            self.remarks.append("the answer had not ended at --max-new-tokens, or at the model's own limit")
        return answer.reply.content


class _Transcript:
    """Shows reasoning in <think> tags and each call on a line, whatever the model's own markers are."""

    def __init__(self, show: Show) -> None:
        self._show = show
        self._last: str | None = None

    def __call__(self, part: Part) -> None:
        if self._last == "reasoning" and part.kind != "reasoning":
            self._show("\n</think>\n\n")
        elif self._last and "call" in (self._last, part.kind):
            self._show("\n")
        if part.kind == "reasoning" and self._last != "reasoning":
            self._show("<think>\n")
        if part.kind == "call":
            function = part.value["function"]
            self._show(f"call: {function['name']}({as_json(function['arguments'])})")
        else:
            self._show(part.value)
        self._last = part.kind
