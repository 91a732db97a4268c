"""A sample as text, whole or piece by piece."""

from collections.abc import Callable
from typing import NamedTuple

from tunerhub.errors import RunError
from tunerhub.generation.sampler import Sampler
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.messages import Message


class Reply(NamedTuple):
    text: str
    finished: bool
    """False if a limit on length ended it."""


class TextStream:
    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        self._shown = 0

    def new_text(self, sample: Sample) -> str:
        """What the sample has gained since the last call, less what its next token may yet change."""
        text = self._preprocessor.answer_text(sample.answer_ids)
        if not sample.end:  # It may complete a character, or make the tokenizer tidy a space away.
            text = text.rstrip("\ufffd '")
        piece = text[self._shown :]
        self._shown += len(piece)
        return piece


def reply(
    sampler: Sampler,
    preprocessor: Preprocessor,
    messages: list[Message],
    decoding: Decoding,
    seed: tuple[int, ...] | None = None,
    show: Callable[[str], None] | None = None,
) -> Reply:
    """The next answer, asked with the template and system prompt of training. `show` gets it piece by piece."""
    prompt = Prompt(preprocessor.prompt_ids(messages), preprocessor.decoder_start)
    sampler.check(prompt)
    stream = TextStream(preprocessor)

    def listen(sample: Sample) -> None:
        piece = stream.new_text(sample)
        if show and piece:
            show(piece)

    [sample] = sampler.as_completed([Sample(prompt, decoding, seed, listen if show else None)])
    if sample.error:
        raise RunError(sample.error)
    return Reply(preprocessor.answer_text(sample.answer_ids), sample.end == "stop")
