"""Encoding some of a stream's rows, without those that are for validation."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tunerhub.data import store
from tunerhub.data.examples import Example
from tunerhub.data.stats import DataStats
from tunerhub.data.store import Examples
from tunerhub.data.store_files import Writer
from tunerhub.distributed import ranks, sharing
from tunerhub.errors import RunError, UserError
from tunerhub.preprocessors.encoding import DataEncoder, EncodedRow, joined, write_rows
from tunerhub.preprocessors.long_text import windows
from tunerhub.preprocessors.row_stream import Sourced

PORTION_ROWS = 1024
_HELD_OUT = "kept out of training, since the validation data has it"
_CHARACTERS_AS_SLOW_AS_A_ROW = 1000


@dataclass(frozen=True)
class HeldOut:
    """Examples are known by their content, so a copy anywhere in the corpus stays out too."""

    digests: frozenset[int] = frozenset()
    prompts: frozenset[int] = frozenset()

    def has(self, example: Example) -> bool:
        return bool(self.digests) and (example.digest() in self.digests or example.prompt_digest() in self.prompts)

    def removed_from(self, rows: Iterable[EncodedRow], stats: DataStats) -> Iterator[EncodedRow]:
        for row in rows:
            kept = [example for example in row.examples if not self.has(example)]
            if len(kept) < len(row.examples):
                stats.count("removed", _HELD_OUT, row.place)
            if len(kept) == len(row.examples) or (kept and row.divisible):
                yield row._replace(examples=kept)


def encoded(encoder: DataEncoder, rows: list[Sourced]) -> tuple[list[EncodedRow], DataStats]:
    """Documents that are to be joined come in windows, which are the same whichever neighbours they get."""
    found, stats, _ = encoder.encode_batch(rows)
    length = encoder.preprocessor.length
    cut = [row._replace(examples=[part for whole in row.examples for part in _cut(whole, length)]) for row in found]
    return cut, stats


def _cut(example: Example, length: int) -> list[Example]:
    if not example.joinable or len(example) <= length:
        return [example]
    return [Example(example.input_ids[part], example.labels[part], True) for part in windows(len(example), length)]


def stored(rows: Iterable[EncodedRow]) -> Examples:
    def fill(writer: Writer) -> DataStats:
        write_rows(rows, writer)
        return DataStats()

    return store.write_unkept(fill)[0]


def to_train_on(rows: Iterable[EncodedRow], length: int) -> Examples:
    rows = list(rows)
    if any(row.examples[0].joinable for row in rows):
        rows.sort(key=lambda row: row.source)  # No window holds two sources.
    return stored(joined(iter(rows), length))


def encode_together(encoder: DataEncoder, rows: list[Sourced], held_out: HeldOut) -> tuple[Examples, DataStats]:
    """Each rank encodes its share of the rows, and all get what one process would."""

    def encode_own() -> tuple[list[EncodedRow], DataStats]:
        with faults_as_run_errors():
            return encoded(encoder, _own_share(rows))

    found: list[EncodedRow] = []
    stats = DataStats(rows=len(rows))
    for share, its_stats in sharing.on_each(encode_own, names_rank=False):
        found += share
        stats.add(its_stats)
    return to_train_on(held_out.removed_from(found, stats), encoder.preprocessor.length), stats


@contextmanager
def faults_as_run_errors() -> Iterator[None]:
    """An odd row may trip a plugin up hours into a run. All ranks hear of a `RunError`, and save before they end."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        raise RunError(f"preparing the stream's rows failed.\n{traceback.format_exc()}") from error


def _own_share(rows: Sequence[Sourced]) -> list[Sourced]:
    """A run of neighbours, so that the first bad row is the first that any rank finds."""
    work = np.array([row.size + _CHARACTERS_AS_SLOW_AS_A_ROW for _, row in rows], np.int64)
    owners = (work.cumsum() - work) * ranks.size() // max(1, work.sum())
    return [row for row, owner in zip(rows, owners, strict=True) if owner == ranks.rank()]
