"""Encoding all the rows of one side of the data, in batches, on every core."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tunerhub import console
from tunerhub.data import images
from tunerhub.data.examples import Example, sequences_of
from tunerhub.data.image_reader import Stamp
from tunerhub.data.rows import Place, Row, check_limits
from tunerhub.data.sources import Opened
from tunerhub.data.stats import LOSSES, DataStats, Level
from tunerhub.data.store_files import Writer
from tunerhub.errors import RowError, UserError
from tunerhub.preprocessors import cells, image_chats, row_stream
from tunerhub.preprocessors.base import Preprocessor, PreprocessorPlugin
from tunerhub.preprocessors.long_text import Joiner
from tunerhub.preprocessors.row_stream import Sourced
from tunerhub.preprocessors.workers import map_in_order


class EncodedRow(NamedTuple):
    source: int
    place: Place
    divisible: bool
    examples: list[Example]


class DataEncoder:
    unknown_text: ClassVar[Level] = "incomplete"
    """How grave it is that the tokenizer can't spell a text."""

    def __init__(self, preprocessor: Preprocessor, plugins: dict[str, PreprocessorPlugin], skip_bad: bool) -> None:
        self.preprocessor = preprocessor
        self.plugins = plugins
        self.skip_bad = skip_bad
        tokenizer = preprocessor.tokenizer
        self.control = set(tokenizer.get_added_vocab().values())
        others = (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id)
        self.unknown = None if tokenizer.unk_token_id in others else tokenizer.unk_token_id

    def write(self, sources: Sequence[Opened], writer: Writer) -> DataStats:
        stats = DataStats()
        with console.counting("encoding rows") as show:
            write_rows(joined(self._encode_rows(sources, stats, show, writer), self.preprocessor.length), writer)
        return stats

    def screened(
        self, rows: Iterator[Sourced], stats: DataStats, kinds: dict[str, str] | None = None
    ) -> Iterator[Sourced]:
        """The rows as they are to be encoded. They must come in their files' order. `kinds` is as in `of_one_kind`."""
        rows = _counted(rows, stats)
        for name, plugin in self.plugins.items():
            if type(plugin).edit_rows is not PreprocessorPlugin.edit_rows:
                rows = row_stream.edited(name, plugin, rows, stats)
        ignored = self.preprocessor.options.ignore
        rows = ((source, row._replace(data=cells.without(row.data, ignored))) for source, row in rows)
        return row_stream.of_one_kind(rows, self.preprocessor, kinds)

    def encode_row(self, row: Row) -> list[Example]:
        try:
            examples = self.preprocessor.encode(row.data)
        except (TypeError, UnicodeError):
            refuse_half_characters(row.data)
            raise
        has_lost_images = examples and not any(example.images for example in examples)
        if has_lost_images and ("note", image_chats.NOTE) in self.preprocessor.findings:
            name = type(self.preprocessor).__name__
            raise RowError(f"the preprocessor {name} keeps an image's tokens, but not the example's `images`")
        return list(map(self.finished, examples))

    def finished(self, example: Example) -> Example:
        """What the preprocessor made, once the plugins have edited it."""
        for plugin in self.plugins.values():
            example = self._edited(example, plugin)
        return example

    def is_usable(self, example: Example) -> bool:
        return example.targets > 0

    def _encode_rows(
        self, sources: Sequence[Opened], stats: DataStats, show: Callable[[int], None], writer: Writer
    ) -> Iterator[EncodedRow]:
        rows = self.screened(self._read(sources, stats), stats)
        batches = row_stream.batches(rows, row_stream.BATCH_ROWS, row_stream.BATCH_BYTES)
        for encoded, batch_stats, stamps in map_in_order(self.encode_batch, batches):
            writer.watch(stamps)
            stats.add(batch_stats)
            show(stats.rows)
            yield from encoded

    def _read(self, sources: Sequence[Opened], stats: DataStats) -> Iterator[Sourced]:
        for index, source in enumerate(sources):
            for row in source.rows():
                yield index, row._replace(size=check_limits(row.data, row.place))
            for level, message in source.findings:
                stats.count(level, message, first="", rows=0)

    def encode_batch(self, batch: list[Sourced]) -> tuple[list[EncodedRow], DataStats, list[Stamp]]:
        encoded = []
        stats = DataStats()
        reader = self.preprocessor.image_reader
        stamps: list[Stamp] = []
        for source, row in batch:
            self.preprocessor.findings = set()
            reader.begin_row(row.folder)
            try:
                if row.problem:
                    raise RowError(row.problem)
                examples = self.encode_row(row)
            except RowError as error:
                if not self.skip_bad:
                    end = "" if str(error).endswith("?") else "."
                    raise UserError(f"{row.place}: {error}{end} (dataset.bad_rows=skip skips such rows.)") from None
                stats.count("dropped", "bad row", f"{row.place}: {error}")
                stats.lost += 1
                continue
            finally:
                stamps += reader.stamps
            fitted = [self._fit_sides(example, row.place) for example in examples]
            kept = [example for example in fitted if example is not None]
            if kept:
                encoded.append(EncodedRow(source, row.place, row.divisible, kept))
            self._report_losses(examples, kept)
            for level, message in sorted(self.preprocessor.findings):
                stats.count(level, message, row.place)
            if any(level in LOSSES for level, _ in self.preprocessor.findings):
                stats.lost += 1
        if encoded:
            sequences = sequences_of(example for row in encoded for example in row.examples)
            arrays = [
                (part.encoder_ids, images.text_ids(part.input_ids, part.images), part.labels) for part in sequences
            ]
            ids = np.unique(np.concatenate(list(chain.from_iterable(arrays))))
            stats.control_ids = self.control.intersection(ids.tolist())
            stats.highest_id = int(ids[-1])
        stats.stop_ids = set(self.preprocessor.stop_ids)
        stats.system_prompts = set(self.preprocessor.system_prompts)
        stats.layouts = set(self.preprocessor.layouts)
        return encoded, stats, stamps

    def _report_losses(self, examples: list[Example], kept: list[Example]) -> None:
        report = self.preprocessor.report
        if self.unknown is not None and any(map(self._has_unknown_token, kept)):
            report(
                self.unknown_text, "the tokenizer can't spell some of the text, which special_tokens.words could add"
            )
        if len(kept) < len(examples) or not kept:
            sides = [side for example in examples for side in example.sides]
            limit = next(filter(None, map(self.preprocessor.limit_passed, sides)), None)
            reason = f"longer than {limit.most} tokens" if limit else "no token with loss"
            if limit and any(side.images for side in sides):
                reason += ", with images that preprocessor.max_pixels could make smaller"
            if kept:
                report("incomplete", f"a part is lost: {reason}")
            else:
                report("dropped", reason)

    def _has_unknown_token(self, example: Example) -> bool:
        return self.unknown in example.input_ids or self.unknown in example.encoder_ids

    def _edited(self, example: Example, plugin: PreprocessorPlugin) -> Example:
        edited = _whole([edit(side, plugin, self.preprocessor) for side in example.sides])
        edited.extras = example.extras | edited.extras  # A plugin need not know of the extras to keep them.
        return edited

    def _fit_sides(self, example: Example, place: Place) -> Example | None:
        sides = example.sides
        fitted = [self._fit(side, place) for side in sides]
        kept = [side for side in fitted if side is not None]
        if len(kept) < len(sides):
            return None
        if len(kept) == 2 and kept[0].digest() == kept[1].digest():
            when = "" if sides[0].digest() == sides[1].digest() else " after cutting"
            self.preprocessor.report("incomplete", f"chosen and rejected are equal{when}, so there is no preference")
        return _whole(kept)

    def _fit(self, example: Example, place: Place) -> Example | None:
        limit = self.preprocessor.limit_passed(example)
        if limit is None:
            return example if self.is_usable(example) else None
        overflow = self.preprocessor.options.overflow
        if overflow == "error":
            raise UserError(
                f"{place}: the example has {limit.found} tokens, but preprocessor.{limit.option} is {limit.most}. "
                "Raise that, or set preprocessor.overflow to cut or drop."
            )
        room = images.outside(example.images, max(0, limit.most - len(example.encoder_ids)))
        ids, labels = example.input_ids[:room], example.labels[:room]
        kept = images.before(example.images, room)
        cut = Example(ids, labels, encoder_ids=example.encoder_ids, extras=example.extras, images=kept)
        if overflow == "drop" or not cut.targets:
            return None
        if cut.targets < example.targets:
            self.preprocessor.report("incomplete", f"cut to {limit.most} tokens, so an answer or its end is lost")
        else:
            self.preprocessor.report("note", f"cut to {limit.most} tokens, after the last one with loss")
        return cut


def edit(example: Example, plugin: PreprocessorPlugin, preprocessor: Preprocessor) -> Example:
    """A plugin need not know of images: they are found again among the tokens that it gives."""
    given = example.images
    tokens = [example.input_ids[image.start : image.end].copy() for image in given]
    edited = plugin.edit_example(example, preprocessor)
    if not given:
        return edited
    found = images.located(given, tokens, edited.input_ids)
    return Example(edited.input_ids, edited.labels, extras=edited.extras, images=found)


def refuse_half_characters(row: dict[str, Any]) -> None:
    """A tokenizer fails on a lone surrogate with an error that doesn't say so."""
    try:
        json.dumps(row, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise RowError(f"the text has half of a character, {error.object[error.start]!a}") from None


def _whole(sides: list[Example]) -> Example:
    return reduce(Example.pair, sides)


def is_blank(value: object) -> bool:
    """Spreadsheets and data frames leave rows with nothing in them, which are not rows of data."""
    return cells.is_null(value) or (isinstance(value, str) and not value)


def _counted(rows: Iterator[Sourced], stats: DataStats) -> Iterator[Sourced]:
    for source, row in rows:
        if row.problem or not all(map(is_blank, row.data.values())):
            stats.rows += 1
            yield source, row


def write_rows(rows: Iterable[EncodedRow], writer: Writer) -> None:
    unit = 0  # A unit's examples stay together when validation data is held out.
    for row in rows:
        for number, example in enumerate(row.examples):
            if row.divisible or number == 0:
                unit += 1
            writer.add(example, row.place, row.source, unit)


def joined(rows: Iterator[EncodedRow], length: int) -> Iterator[EncodedRow]:
    """Joinable examples become full windows. No window holds two sources."""
    joiner = Joiner(length)
    last = EncodedRow(-1, Place("", 0), True, [])
    for row in rows:
        if not row.examples[0].joinable:
            yield row
            continue
        if row.source != last.source:
            yield last._replace(examples=joiner.flush())
        windows = [window for example in row.examples for window in joiner.add(example)]
        last = EncodedRow(row.source, row.place, True, windows)
        yield last
    yield last._replace(examples=joiner.flush())
