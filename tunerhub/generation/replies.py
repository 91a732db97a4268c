"""A sample as a reply, whole or piece by piece."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tunerhub.errors import RunError
from tunerhub.generation.reading import Part, ReplyReader
from tunerhub.generation.sampler import Sampler
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.preprocessors.base import Preprocessor, Tools
from tunerhub.preprocessors.calls import Call
from tunerhub.preprocessors.messages import Conversation, Message

# Decoding all of an answer for each token would be quadratic. Past so many tokens, the last quarter is kept.
_WINDOW = 64


class Reply(NamedTuple):
    content: str
    reasoning: str
    tool_calls: list[Call]
    """As in training rows: the arguments are an object, and there are no ids."""

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Reply":
        values: dict[str, list[Any]] = {"content": [], "reasoning": [], "call": []}
        for part in parts:
            values[part.kind].append(part.value)
        return cls("".join(values["content"]), "".join(values["reasoning"]), values["call"])

    def as_message(self) -> Message:
        others = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in others.items() if value}


def read_reply(preprocessor: Preprocessor, sample: Sample, tools: Tools = ()) -> Reply:
    """What an ended sample says. A call that is malformed, or of none of the tools, stays in the content."""
    reader = ReplyReader(preprocessor, sample.prompt.continued, tools)
    return Reply.of(reader.feed(preprocessor.answer_text(sample.answer_ids), is_last=True))


class TextStream:
    def __init__(self, preprocessor: Preprocessor, begun: Sequence[int] = (), continues: bool = False) -> None:
        """`begun` are the answer's tokens that the prompt has. A text that `continues` one keeps its first space."""
        self._decode = preprocessor.answer_text
        before = preprocessor.tokenizer.encode("a", add_special_tokens=False) if continues else []
        self._window = [*before, *begun]
        self._shown = len(self._decode(before))
        self._read = 0

    def new_text(self, sample: Sample) -> str:
        """What the sample has gained since the last call, less what its next token may yet change."""
        length = len(sample.ids) - 1 if sample.end == "stop" else len(sample.ids)
        self._window += sample.ids[self._read : length]
        self._read = length
        text = self._decode(self._window)
        # The next may complete a character, make the tokenizer tidy a space away, or end the template's white space.
        certain = text if sample.end else text.rstrip("\ufffd '")
        piece = certain[self._shown :] if sample.end or certain.strip() else ""
        self._shown += len(piece)
        if len(self._window) > _WINDOW and self._shown == len(text):
            kept = self._window[-_WINDOW // 4 :]
            tail = self._decode(kept)
            if tail.strip() and text.endswith(tail):  # Or the cut is inside a character.
                self._window, self._shown = kept, len(tail)
        return piece


class Answer(NamedTuple):
    text: str
    """All that the model wrote."""
    finished: bool
    """False if a limit on length ended it."""
    reply: Reply


def reply(
    sampler: Sampler,
    preprocessor: Preprocessor,
    messages: list[Message],
    decoding: Decoding,
    seed: tuple[int, ...] | None = None,
    show: Callable[[Part], None] | None = None,
    tools: Tools = (),
) -> Answer:
    """The next answer, asked with the template and system prompt of training. `show` gets it part by part."""
    prompt = _prompt(preprocessor, messages, tools)
    sampler.check(prompt)
    stream, reader = TextStream(preprocessor), ReplyReader(preprocessor, prompt.continued, tools)

    def listen(sample: Sample) -> None:
        if show and not sample.error:
            for part in reader.feed(stream.new_text(sample), is_last=bool(sample.end)):
                show(part)

    [sample] = sampler.as_completed([Sample(prompt, decoding, seed, listen)])
    if sample.error:
        raise RunError(sample.error)
    text = preprocessor.answer_text(sample.answer_ids)
    return Answer(text, sample.end == "stop", read_reply(preprocessor, sample, tools))


def _prompt(preprocessor: Preprocessor, messages: list[Message], tools: Tools) -> Prompt:
    if Conversation(messages).images:
        asked = preprocessor.prompt_with_images(messages, tools)
        return Prompt(asked.ids, (), asked.images)
    # A plugin's `prompt_ids` need not take tools.
    ids = preprocessor.prompt_ids(messages, tools) if tools else preprocessor.prompt_ids(messages)
    return Prompt(ids, preprocessor.decoder_start)
