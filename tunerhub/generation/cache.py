"""Keys and values by token, so that sequences with the same beginning hold it, and compute it, once."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

ROOT = -1
# So many tokens that no sequence uses stay for one that may come, such as a chat's next turn, before the cache grows.
KEPT_TOKENS = 8192


class PrefixCache:
    """A tree of tokens. Each has a place, which is its row in every layer's keys and values."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._places: dict[tuple[int, int], int] = {}
        """By the place of the token before, and the token."""
        self._entries: list[tuple[int, int]] = []
        self._users: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Longest unused first. A token is always before the one that it follows, so none outlives its prefix."""
        self._states: list[Tensor] = []
        self._token_bytes = 0

    @property
    def used(self) -> int:
        return len(self._users) - len(self._idle)

    @property
    def most_tokens(self) -> int:
        """No bound until a pass has shown what a token takes."""
        return self.most_bytes // max(self._token_bytes, 1)

    def take_prefix(self, tokens: Sequence[int]) -> list[int]:
        """The places of as many of the first tokens as it has. They stay until they are released."""
        places, place = [], ROOT
        for token in tokens:
            if (place, token) not in self._places:
                break
            place = self._places[place, token]
            self._users[place] += 1
            self._idle.pop(place, None)
            places.append(place)
        return places

    def add(self, before: int, token: int) -> int:
        """A place for a token whose keys and values the next pass computes."""
        is_full = len(self._users) >= self.most_tokens
        if len(self._idle) > KEPT_TOKENS or (self._idle and is_full):
            place, _ = self._idle.popitem(last=False)
            if self._places.get(self._entries[place]) == place:
                del self._places[self._entries[place]]
            self._entries[place], self._users[place] = (before, token), 1
        else:
            place = len(self._users)
            self._entries.append((before, token))
            self._users.append(1)
        self._places[before, token] = place
        return place

    def release(self, places: Sequence[int]) -> None:
        """Those of one sequence, in order."""
        for place in reversed(places):
            self._users[place] -= 1
            if not self._users[place]:
                self._idle[place] = None

    def write(self, number: int, places: Tensor, states: Tensor) -> Tensor:
        """Store rows in the `number`th tensor of a pass, which is a layer's keys or its values. Returns all of it."""
        if number == len(self._states):
            self._states.append(states.new_empty((0, *states.shape[1:])))
            self._token_bytes += states[0].nbytes
        stored = self._states[number]
        if len(stored) < len(self._users):
            rows = max(len(self._users), min(len(stored) * 3 // 2, self.most_tokens))
            self._states[number] = torch.empty((rows, *stored.shape[1:]), dtype=stored.dtype, device=stored.device)
            self._states[number][: len(stored)] = stored
        return self._states[number].index_copy_(0, places, states)
