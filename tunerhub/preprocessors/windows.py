"""Splitting long runs of tokens into windows."""

from itertools import pairwise

import numpy as np

from tunerhub.data.examples import Example


def windows(size: int, length: int) -> list[slice]:
    starts = list(range(0, size, length))
    if len(starts) > 1 and starts[-1] == size - 1:
        starts[-1] -= 1  # A window's first token has no loss, and the last token is EOS, which must have.
    return [slice(start, end) for start, end in pairwise([*starts, size])]


class Joiner:
    """Joins examples as they come, and hands back full windows."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.waiting: list[Example] = []
        self.size = 0

    def add(self, example: Example) -> list[Example]:
        self.waiting.append(example)
        self.size += len(example)
        full = max(0, self.size - 2) // self.length * self.length  # At least two tokens wait for the last window.
        return self._take([slice(at, at + self.length) for at in range(0, full, self.length)])

    def flush(self) -> list[Example]:
        return self._take(windows(self.size, self.length))

    def _take(self, parts: list[slice]) -> list[Example]:
        if not parts:
            return []
        ids = np.concatenate([example.input_ids for example in self.waiting])
        labels = np.concatenate([example.labels for example in self.waiting])
        rest = Example(ids[parts[-1].stop :], labels[parts[-1].stop :], joinable=True)
        self.waiting, self.size = [rest], len(rest)
        return [Example(ids[part], labels[part]) for part in parts]
