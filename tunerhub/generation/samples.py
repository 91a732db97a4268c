"""What a sampler is asked for, and how far it has got with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tunerhub.data.images import Image

End = Literal["stop", "length", "cancelled", "error"]


class Prompt(NamedTuple):
    ids: Sequence[int]
    decoder: Sequence[int] = ()
    """For an encoder-decoder, what the decoder is given. `ids` then go to the encoder."""
    images: Sequence[Image] = ()

    @property
    def continued(self) -> Sequence[int]:
        return self.decoder or self.ids


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0


@dataclass(eq=False)
class Sample:
    """One answer to one prompt."""

    prompt: Prompt
    decoding: Decoding
    seed: Sequence[int] | None = None
    """Whole numbers, such as a run's seed and a row's number. With None, each sample is a new draw."""
    listener: Callable[["Sample"], None] | None = None
    """Called after each token and after a failure, in the sampler's thread. At the last call `end` is set."""
    ids: list[int] = field(default_factory=list, init=False)
    """The new tokens, up to and with the stop token."""
    log_probs: list[float] | None = field(default=None, init=False)
    """Those with which each token was drawn, where another program drew them."""
    end: End | None = field(default=None, init=False)
    error: str | None = field(default=None, init=False)
    room: int = field(default=0, init=False)
    """How many new tokens it may have, within the model's positions. The sampler sets it."""

    @property
    def tokens(self) -> list[int]:
        """All that the next token follows."""
        return [*self.prompt.continued, *self.ids]

    @property
    def answer_ids(self) -> list[int]:
        """The new tokens without the stop token."""
        return self.ids[:-1] if self.end == "stop" else self.ids[:]

    def append(self, token: int, is_stop: bool) -> None:
        self.ids.append(token)
        if is_stop:
            self.end = "stop"
        elif len(self.ids) >= self.room:
            self.end = "length"
        self._tell()

    def fail(self, error: str) -> None:
        if not self.end:
            self.error, self.end = error, "error"
            self._tell()

    def cancel(self) -> None:
        """Any thread may call it, and so may the listener, which is not told. It leaves at the sampler's next token."""
        self.end = self.end or "cancelled"

    def _tell(self) -> None:
        if self.listener:
            self.listener(self)
