"""A stream's first rows, from which a run is planned and its validation rows are taken. No seed changes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from tunerhub.config.schema import DatasetOptions, Settings
from tunerhub.data import readers, splits
from tunerhub.data.rows import Row
from tunerhub.data.sources import Opened, adapted
from tunerhub.data.stats import DataStats
from tunerhub.data.store import Examples
from tunerhub.data.stream.corpus import Corpus, open_corpus
from tunerhub.data.stream.position import Bookmark
from tunerhub.data.stream.reader import Reader
from tunerhub.errors import UserError
from tunerhub.preprocessors import placeholders
from tunerhub.preprocessors.encoding import DataEncoder, EncodedRow
from tunerhub.preprocessors.stream import portions
from tunerhub.preprocessors.stream.portions import PORTION_ROWS, HeldOut

_FEWEST_ROWS = 8
# For a `val_size` that is a share, the sample grows until that share is so many rows, or it has so many portions.
_ROWS_TO_VALIDATE_ON, _MOST_PORTIONS = 200, 8


@dataclass(frozen=True)
class Stream:
    """What goes with the sample of a corpus that is streamed."""

    corpus: Corpus
    held_out: HeldOut
    sampled_rows: int
    val_stats: DataStats
    """Of `dataset.val`."""


def draw(
    settings: Settings, encoder: DataEncoder, read_val: Callable[[DataStats], Examples | None], stats: DataStats
) -> tuple[Examples, Examples | None, Stream]:
    """The sample's training examples, and the validation examples."""
    options, length = settings.dataset, encoder.preprocessor.length
    columns = encoder.preprocessor.columns()
    open_side = partial(open_corpus, columns=columns, hub=settings.hub, limit=options.limit, retries=options.retries)
    corpus = open_side(options.train, "train")
    may_hold_splits = any(readers.suffix(Path(label)) == ".json" for label in corpus.labels)
    if options.val == options.train and not may_hold_splits and open_side(options.val, "val").labels == corpus.labels:
        options, read_val = _without_val(options, stats), lambda _: None  # Or all of the corpus would be encoded.
    rows = [row for index in range(len(corpus.sources)) for row in _first_rows(corpus, index, options, encoder, stats)]
    sampled_rows = stats.rows
    stats.check_dropped("train", options.max_dropped)
    if not rows:
        why = f": {stats.losses()}" if stats.lost else ""
        raise UserError(
            f"dataset.train: none of the first {stats.rows:,} rows gave an example with a token to train on{why}."
        )

    val_stats = DataStats()
    sample, val = portions.stored(rows), read_val(val_stats)
    if val is not None and sample.among(val).all():  # Keeping those out of training might leave nothing.
        options, val, val_stats = _without_val(options, stats), None, DataStats()
    named = val
    unweighted = [source.model_copy(update={"weight": 1.0}) for source in corpus.sources]
    train, val = splits.Unsplit(sample, val, unweighted, options).divide(val_stats)
    stats.add(val_stats)
    held_out = _held_out(train, val, named)
    train = portions.to_train_on(held_out.removed_from(rows, DataStats()), length)
    # Later rows may have other system prompts, so none becomes the saved template's default.
    stats.system_prompts = set()
    return replace(train, bound=length), val, Stream(corpus, held_out, sampled_rows, val_stats)


def _without_val(options: DatasetOptions, stats: DataStats) -> DatasetOptions:
    if not options.val_fallback:
        raise UserError(
            "dataset.val has the rows of dataset.train, and a stream never trains on its validation rows. Remove "
            "dataset.val, and hold some rows out with dataset.val_size."
        )
    stats.count("note", "dataset.val has only training rows, so dataset.val_fallback holds some out.", "", 0)
    return options.model_copy(update={"val": [], "val_size": options.val_fallback})


def _first_rows(
    corpus: Corpus, index: int, options: DatasetOptions, encoder: DataEncoder, stats: DataStats
) -> list[EncodedRow]:
    """Of a source, from several of its files."""
    source, sources = corpus.sources[index], len(corpus.sources)
    reader = Reader(corpus, [index], seed=[0])
    bookmark = Bookmark()
    kinds: dict[str, str] = {}
    found: list[EncodedRow] = []
    rounds = 0
    while not bookmark.passes:
        rows, read_stats, bookmark = reader.read(bookmark, max(_FEWEST_ROWS, PORTION_ROWS // sources))
        if not rounds:
            _check_source(corpus, index, [row for _, row in rows])
        renamed = placeholders.watched((adapted(row, source) for _, row in rows), encoder, stats)
        screened = encoder.screened(((index, row) for row in renamed), stats, kinds)
        more, encoding_stats = portions.encoded(encoder, list(screened))
        found += more
        stats.add(read_stats)
        stats.add(encoding_stats)
        rounds += 1
        units = sum(len(row.examples) if row.divisible else 1 for row in found)
        held = [(options.val_size, units * sources), (source.val_size, units)]
        if all(_is_enough(size, among, rounds) for size, among in held):
            break
    return found


def _check_source(corpus: Corpus, index: int, rows: Sequence[Row]) -> None:
    """That it has rows, and the columns that it renames."""
    for _ in Opened(corpus.sources[index], lambda: iter(rows), None).rows():
        pass


def _is_enough(val_size: float, units: int, rounds: int) -> bool:
    if val_size >= 1:
        return units >= 2 * val_size
    return rounds >= _MOST_PORTIONS or (units * val_size >= _ROWS_TO_VALIDATE_ON if val_size else units > 0)


def _held_out(train: Examples, val: Examples | None, named: Examples | None) -> HeldOut:
    """A row that was held out keeps all with its prompt from training. A `named` one keeps only its equals."""
    if val is None:
        return HeldOut()
    val = val.select(~val.among(train))  # If there are any, the user is following the fit to them.
    is_named = np.zeros(len(val), bool) if named is None else val.were_split_from(named)
    prompts = val.records["prompt"][~is_named | val.are_unanswered]
    prompts = np.setdiff1d(prompts, train.records["prompt"])  # A prompt that every row has tells none apart.
    return HeldOut(frozenset(val.records["digest"].tolist()), frozenset(prompts.tolist()))
