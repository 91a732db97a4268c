"""One answer of a request: its sample, and the parts that a client gets of it."""

from collections.abc import Iterator, Sequence

from tunerhub.generation.reading import Part, ReplyReader
from tunerhub.generation.replies import TextStream
from tunerhub.generation.samples import Sample


class Choice:
    def __init__(
        self,
        sample: Sample,
        stream: TextStream,
        reader: ReplyReader | None,
        stops: Sequence[str],
        single_call: bool = False,
    ) -> None:
        """With no reader, all of the text is content."""
        self.sample = sample
        self._stream, self._reader, self._stops, self._single_call = stream, reader, stops, single_call
        self._held = ""
        self._has_call = False
        self.finish_reason: str | None = None

    def read_on(self) -> list[Part]:
        """The parts that the sample's last token has made certain."""
        end = self.sample.end
        text = self._stream.new_text(self.sample)
        found = self._reader.feed(text, is_last=bool(end)) if self._reader else [Part("content", text)]
        parts: list[Part] = []
        for part in found:
            parts += self._passed(part)
            if self.finish_reason:
                self.sample.cancel()
                break
        if end and not self.finish_reason:
            parts.append(Part("content", self._held))
            self._finish(end)
        return [part for part in parts if part.value]

    def _passed(self, part: Part) -> Iterator[Part]:
        """Stop strings end the content alone. A line break in a call's markup or in reasoning must not end a reply."""
        if part.kind != "content":
            yield Part("content", self._held)
            yield part
            self._held = ""
            self._has_call |= part.kind == "call"
            if self._has_call and self._single_call:
                self._finish("stop")
            return
        text = self._held + part.value
        # That which is complete first wins, so that it doesn't matter how tokens cut the text.
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]
        cut = min(matches)[1] if matches else self._first_possible_stop(text)
        self._held = text[cut:]
        if matches:
            self._finish("stop")
        yield Part("content", text[:cut])

    def _first_possible_stop(self, text: str) -> int:
        starts = range(len(text))
        return next(
            (start for start in starts if any(stop.startswith(text[start:]) for stop in self._stops)), len(text)
        )

    def _finish(self, end: str) -> None:
        self.finish_reason = "tool_calls" if self._has_call and end == "stop" else end
