"""A source's `sample`. Its rows are counted and then read again, so none is held, and only those drawn are encoded."""

from collections.abc import Iterator
from itertools import chain, compress

import numpy as np

from tunerhub import console
from tunerhub.data.rows import Row
from tunerhub.data.shuffling import permutation
from tunerhub.data.sources import Opened
from tunerhub.preprocessors.encoding import is_blank


def drawn(opened: Opened, seed: int, side: str, index: int) -> tuple[Opened, float]:
    """A side's source with each row of its sample once, and how many times as large it must become to fill that."""
    wanted = opened.source.sample
    if wanted is None:
        return opened, 1.0
    total = _count(opened, wanted)
    if total <= wanted:
        return opened, wanted / max(1, total)
    return opened.giving(_some_rows(opened, total, wanted, seed, side, index)), 1.0


def drawn_with_repeats(opened: Opened, seed: int, side: str, index: int) -> Opened:
    """For rows that are used as they are read: whole copies of a smaller source, and then a random remainder."""
    wanted = opened.source.sample
    if wanted is None:
        return opened
    total = _count(opened, wanted)
    copies, rest = divmod(wanted, total) if total else (0, 0)
    whole = (row for _ in range(copies) for row in _filled_rows(opened))
    return opened.giving(chain(whole, _some_rows(opened, total, rest, seed, side, index) if rest else ()))


def _count(opened: Opened, wanted: int) -> int:
    """It also notes what the sample will make of them."""
    name, total = opened.source.name, 0
    with console.counting(f"counting the rows of {name}") as show:
        for total, _ in enumerate(_filled_rows(opened), 1):
            show(total)
    rows = "1 row" if total == 1 else f"{total:,} rows"
    if total > wanted:
        opened.findings.append(("note", f"{name} has {rows}, and its sample takes {wanted:,} at random"))
    elif total < wanted:
        opened.findings.append(("note", f"{name} has {rows}, and is repeated up to its sample of {wanted:,}"))
    return total


def _some_rows(opened: Opened, total: int, count: int, seed: int, side: str, index: int) -> Iterator[Row]:
    # With one seed for both sides, a file's sample in dataset.val would be a part of its sample in dataset.train.
    taken = permutation(total, [seed, int(side == "val"), index])[:count]
    is_taken = np.zeros(taken.max() + 1, bool)
    is_taken[taken] = True
    return compress(_filled_rows(opened), is_taken)


def _filled_rows(opened: Opened) -> Iterator[Row]:
    return (row for row in opened.rows() if row.problem or not all(map(is_blank, row.data.values())))
