"""Places in a text file that reading can start from again."""

from collections import deque
from typing import IO


class MarkedText:
    """A file that is read in blocks, and can say where any character of the latest ones is."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._characters = 0
        self._blocks: deque[tuple[int, int]] = deque()
        """For each, how many characters came before it, and what `tell` said there."""

    def read(self, size: int) -> str:
        self._blocks.append((self._characters, self._file.tell()))
        text = self._file.read(size)
        self._characters += len(text)
        return text

    def mark(self, unused: int) -> tuple[int, int]:
        """For `go_to`: the place before the last `unused` characters that were read. It may only move forward."""
        wanted = self._characters - unused
        while len(self._blocks) > 1 and self._blocks[1][0] <= wanted:
            self._blocks.popleft()
        before, cookie = self._blocks[0]
        return cookie, wanted - before

    def go_to(self, cookie: int, characters: int) -> None:
        """Before any reading."""
        self._file.seek(cookie)
        self.read(characters)
