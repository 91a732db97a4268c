"""Encoding all the rows of one side of the data, in batches, on every core."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from tunerhub import console
from tunerhub.data.examples import Example
from tunerhub.data.rows import Place, Row, check_limits
from tunerhub.data.sources import Opened
from tunerhub.data.stats import LOSSES, DataStats
from tunerhub.data.store import Writer
from tunerhub.errors import RowError, UserError
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.base import Preprocessor, PreprocessorPlugin
from tunerhub.preprocessors.uniform import Sourced, of_one_kind
from tunerhub.preprocessors.windows import Joiner
from tunerhub.preprocessors.workers import map_in_order

BATCH_ROWS = 256


@dataclass
class _Encoded:
    stats: DataStats
    rows: list[tuple[int, Place, bool, list[Example]]]
    """For each row that gave examples: its source, its place, whether it is divisible, and the examples."""


class Encoder:
    def __init__(self, preprocessor: Preprocessor, plugins: dict[str, PreprocessorPlugin], skip_bad: bool) -> None:
        self.preprocessor, self.plugins, self.skip_bad = preprocessor, plugins, skip_bad
        self.control = set(preprocessor.tokenizer.get_added_vocab().values())
        tokenizer = preprocessor.tokenizer
        others = (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id)
        self.unknown = None if tokenizer.unk_token_id in others else tokenizer.unk_token_id

    def write(self, sources: Sequence[Opened], writer: Writer) -> DataStats:
        stats, joiner = DataStats(), Joiner(self.preprocessor.length)
        rows = self._read(sources, stats)
        for name, plugin in self.plugins.items():
            if type(plugin).edit_rows is not PreprocessorPlugin.edit_rows:
                rows = _through(name, plugin, rows, stats)
        rows = of_one_kind(map(self._without_ignored, rows), self.preprocessor.kind_of)
        batches = iter(lambda: list(islice(rows, BATCH_ROWS)), [])
        unit, joining = 0, (Place("", 0), -1)
        with console.counting("encoding rows") as show:
            for encoded in map_in_order(self._encode_batch, batches):
                stats.add(encoded.stats)
                show(stats.rows)
                for source, place, divisible, examples in encoded.rows:
                    if examples[0].joinable:
                        for window in joiner.flush() if source != joining[1] else ():
                            writer.add(window, *joining, unit := unit + 1)
                        examples = [window for example in examples for window in joiner.add(example)]
                        divisible, joining = True, (place, source)
                    for number, example in enumerate(examples):
                        writer.add(example, place, source, unit := unit + (divisible or not number))
        for window in joiner.flush():
            writer.add(window, *joining, unit := unit + 1)
        return stats

    def _read(self, sources: Sequence[Opened], stats: DataStats) -> Iterator[Sourced]:
        for index, source in enumerate(sources):
            for row in source.rows():
                check_limits(row.data, row.place)
                if row.problem or not all(map(is_blank, row.data.values())):
                    stats.rows += 1
                    yield index, row
            for level, message in source.findings:
                stats.count(level, message, first="", rows=0)

    def _without_ignored(self, sourced: Sourced) -> Sourced:
        source, row = sourced
        return source, row._replace(data=cells.without(row.data, self.preprocessor.options.ignore))

    def _encode_batch(self, batch: list[Sourced]) -> _Encoded:
        result = _Encoded(DataStats(), [])
        for source, row in batch:
            self.preprocessor.findings = set()
            try:
                examples = self._encode_row(row)
            except RowError as error:
                if not self.skip_bad:
                    end = "" if str(error).endswith("?") else "."
                    raise UserError(f"{row.place}: {error}{end} (dataset.bad_rows=skip skips such rows.)") from None
                result.stats.count("dropped", "bad row", f"{row.place}: {error}")
                result.stats.lost += 1
                continue
            kept = [fitted for example in examples if (fitted := self._fit_sides(example, row.place)) is not None]
            if kept:
                result.rows.append((source, row.place, row.divisible, kept))
            self._report_losses(examples, kept)
            for level, message in sorted(self.preprocessor.findings):
                result.stats.count(level, message, row.place)
            result.stats.lost += any(level in LOSSES for level, _ in self.preprocessor.findings)
        if kept_examples := [example for *_, examples in result.rows for example in examples]:
            arrays = [(example.encoder_ids, example.input_ids, example.labels) for example in kept_examples]
            ids = np.unique(np.concatenate(list(chain.from_iterable(arrays))))
            result.stats.control_ids = self.control.intersection(ids.tolist())
            result.stats.highest_id = int(ids[-1])
        result.stats.stop_ids = set(self.preprocessor.stop_ids)
        return result

    def _report_losses(self, examples: list[Example], kept: list[Example]) -> None:
        report = self.preprocessor.report
        if self.unknown is not None and any(map(self._has_unknown_token, kept)):
            report("incomplete", "the tokenizer can't spell some of the text, which special_tokens.words could add")
        if len(kept) < len(examples) or not kept:
            sides = [side for example in examples for side in example.sides]
            limit = next(filter(None, map(self.preprocessor.limit_passed, sides)), None)
            reason = f"longer than {limit.most} tokens" if limit else "no token with loss"
            if kept:
                report("incomplete", f"a part is lost: {reason}")
            else:
                report("dropped", reason)

    def _has_unknown_token(self, example: Example) -> bool:
        return self.unknown in example.input_ids or self.unknown in example.encoder_ids

    def _encode_row(self, row: Row) -> list[Example]:
        if row.problem:
            raise RowError(row.problem)
        try:
            examples = self.preprocessor.encode(row.data)
        except (TypeError, UnicodeError):
            try:
                json.dumps(row.data, ensure_ascii=False, default=str).encode()
            except UnicodeEncodeError as error:
                raise RowError(f"the text has half of a character, {error.object[error.start]!a}") from None
            raise
        for plugin in self.plugins.values():
            examples = [self._edited(example, plugin) for example in examples]
        return examples

    def _edited(self, example: Example, plugin: PreprocessorPlugin) -> Example:
        edited = _whole([plugin.edit_example(side, self.preprocessor) for side in example.sides])
        edited.extras = example.extras | edited.extras  # A plugin need not know of the extras to keep them.
        return edited

    def _fit_sides(self, example: Example, place: Place) -> Example | None:
        given = example.sides
        kept = [fitted for side in given if (fitted := self._fit(side, place)) is not None]
        if len(kept) < len(given):
            return None
        if len(kept) == 2 and kept[0].digest() == kept[1].digest():
            when = "" if given[0].digest() == given[1].digest() else " after cutting"
            self.preprocessor.report("incomplete", f"chosen and rejected are equal{when}, so there is no preference")
        return _whole(kept)

    def _fit(self, example: Example, place: Place) -> Example | None:
        if limit := self.preprocessor.limit_passed(example):
            length, overflow = limit.most, self.preprocessor.options.overflow
            if overflow == "error":
                raise UserError(
                    f"{place}: the example has {limit.found} tokens, but preprocessor.{limit.option} is {length}. "
                    "Raise that, or set preprocessor.overflow to cut or drop."
                )
            room = max(0, length - len(example.encoder_ids))
            ids, labels = example.input_ids[:room], example.labels[:room]
            cut = Example(ids, labels, encoder_ids=example.encoder_ids, extras=example.extras)
            if overflow == "drop" or not cut.targets:
                return None
            if cut.targets < example.targets:
                self.preprocessor.report("incomplete", f"cut to {length} tokens, so an answer or its end is lost")
            else:
                self.preprocessor.report("note", f"cut to {length} tokens, after the last one with loss")
            return cut
        return example if example.targets else None


def _whole(sides: list[Example]) -> Example:
    return Example.pair(sides[0], sides[1]) if len(sides) > 1 else sides[0]


def is_blank(value: object) -> bool:
    """Spreadsheets and data frames leave rows with nothing in them, which are not rows of data."""
    return cells.is_null(value) or (isinstance(value, str) and not value)


def _through(name: str, plugin: PreprocessorPlugin, rows: Iterator[Sourced], stats: DataStats) -> Iterator[Sourced]:
    """A plugin sees plain dicts. What it yields takes the place of the row that it saw last."""
    unread: list[Sourced] = []
    last: Sourced = (0, Row(Place(name, 0), {}))
    seen, given, first_gap = 0, 0, None

    def feed() -> Iterator[dict[str, Any]]:
        nonlocal last, seen, first_gap
        for sourced in rows:
            if sourced[1].problem:
                unread.append(sourced)
                continue
            last, seen = sourced, seen + 1
            yield sourced[1].data
            if first_gap is None and given < seen:
                first_gap = sourced[1].place

    for data in plugin.edit_rows(feed()):
        yield from unread
        unread.clear()
        given += 1
        yield last[0], last[1]._replace(data=data)
    yield from unread
    if given < seen:
        stats.count("removed", f"removed by {name}", first_gap or last[1].place, seen - given)
