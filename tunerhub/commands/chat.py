"""Talking to a model."""

from collections.abc import Callable, Sequence

from tunerhub import console
from tunerhub.build.saved_model import SavedModel, inherited_preprocessor
from tunerhub.commands import provenance
from tunerhub.config.layers import Layer
from tunerhub.errors import UserError
from tunerhub.generation import replies
from tunerhub.generation.samples import Decoding
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors.messages import Message


class ChatSession:
    def __init__(self, name: str, given: Sequence[Layer], decoding: Decoding, seed: int | None = None) -> None:
        with quiet_libraries():
            self.saved = SavedModel(name, [*inherited_preprocessor(name, given, whole=False), *given])
            self.preprocessor = self.saved.prompter()
            self.sampler = self.saved.sampler(self.saved.load())
        self.decoding, self.seed = decoding, seed
        self._turns = 0
        self.messages: list[Message] = []
        self.remarks: list[str] = []
        """What the user should know about the last turn."""
        if not self.preprocessor.converses:
            console.note("the model has no chat template or was trained on plain text, so it continues what you write.")
        form = provenance.prompt_format(self.saved)
        if form:
            console.note(f"the model was trained on prompts of the form {form!r}. Write yours so too.")

    def ask(self, text: str, show: Callable[[str], None] | None = None) -> str:
        """A turn that fails or is interrupted leaves the conversation as it was."""
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise UserError("the prompt is not valid text in this terminal's encoding.")
        asked = [*self.messages, {"role": "user", "content": text}]
        self.preprocessor.findings = set()
        self._turns += 1
        seed = None if self.seed is None else (self.seed, self._turns)
        with quiet_libraries():
            reply = replies.reply(self.sampler, self.preprocessor, asked, self.decoding, seed, show)
        self.messages = [*asked, {"role": "assistant", "content": reply.text}]
        findings = sorted(self.preprocessor.findings)
        self.remarks = [message for level, message in findings if level in ("warning", "incomplete")]
        if not reply.finished:
            self.remarks.append("the answer had not ended at --max-new-tokens, or at the model's own limit")
        return reply.text
