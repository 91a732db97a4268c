"""The preprocessor of classifiers."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from tunerhub.component import Mark
from tunerhub.data.examples import Example
from tunerhub.data.rows import column_key
from tunerhub.data.stats import DataStats
from tunerhub.errors import RowError
from tunerhub.preprocessors import accounting, cells, keys, labelled_rows, pairs, shapes
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.pooling import Subject
from tunerhub.preprocessors.whole_texts import WholeTexts


class Labelled(WholeTexts):
    """A text, a pair of texts or a chat, and its label, for classify. src_txt is the text, and tgt_txt the label."""

    class Options(Chat.Options):
        pair_txt: Annotated[str | None, Mark.VERBATIM] = None
        """The second text's column, or a format string over the columns, where it can't be recognised."""
        label_separator: Annotated[str | None, Mark.VERBATIM] = None
        """What stands between a cell's labels, such as `;`. A list needs none."""
        label_columns: Annotated[list[str], Mark.VERBATIM] = Field(default_factory=list)
        """Labels that each have a column, with 1 where the label applies and else 0."""

    options: Options

    def columns(self) -> frozenset[str]:
        named = [*shapes.columns_in(self.options.pair_txt), *map(column_key, self.options.label_columns)]
        return super().columns().union(labelled_rows.KNOWN, named)

    def encode(self, row: dict[str, Any]) -> list[Example]:
        columns, reading = self._recognise(row)
        name = labelled_rows.in_words(reading.texts)
        label: str | list[str]
        if self.options.label_columns:
            label = labelled_rows.ticked(columns, self.options.label_columns)
            name += " and a column for each label"
        else:
            label = labelled_rows.label_of(columns, reading, self.options.label_separator)
            name += f" and its label ({reading.label})"
        if len(self.layouts) < 2:
            self.layouts.add(json.dumps({"texts": reading.texts, "label": reading.label}))
        are_named = bool(self.options.src_txt)
        self.findings |= accounting.findings(name, columns, reading.used, labelled_rows.KIND, self.options, are_named)
        if not isinstance(reading.subject, Conversation):
            self._note_tokens(reading.subject)
        example = self.subject(reading.subject).example
        return [Example.of(example.sequences, example.extras | {"label": label})]

    def finish(self, stats: DataStats) -> None:
        super().finish(stats)
        if len(stats.layouts) == 1:
            self.layout = json.loads(min(stats.layouts))

    def prompt_of(self, row: dict[str, Any]) -> Subject:
        columns, reading = self._recognise(row)
        # A column that is only taken for the label, for want of another, may be one that the user meant to be read.
        labels = {self.options.tgt_txt, (self.layout or {}).get("label"), *labelled_rows.KNOWN}
        used = reading.used if reading.label in labels else set(reading.used) - {reading.label}
        subject = self.subject(reading.subject)
        unused = accounting.left_out(columns, used, labelled_rows.KIND, are_named=True)
        return Subject.of(subject.example, unused, subject.is_cut)

    @cached_property
    def _separates_pairs(self) -> bool:
        alone = self.tokenizer.num_special_tokens_to_add(pair=False)
        return bool(self.tokenizer.num_special_tokens_to_add(pair=True) > alone)

    def _recognise(self, row: dict[str, Any]) -> tuple[cells.Columns, labelled_rows.Reading]:
        named = (self.options.src_txt, self.options.pair_txt, self.options.tgt_txt)
        with keys.accounting(self.options) as account:
            columns = shapes.read_row(row, *named)
            aside = list(map(column_key, self.options.label_columns))
            rest = columns.without(aside)
            reading = labelled_rows.recognise(rest, *self._as_in_training(rest, named))
        self.findings.update(account.findings())
        self._check_layout(reading)
        if aside:  # No other column is the label then.
            reading = reading._replace(label=None, used=[*(set(reading.used) - {reading.label}), *aside])
        return columns, reading

    def _as_in_training(self, row: cells.Columns, named: pairs.Named) -> pairs.Named:
        """What the user has not named is in the columns of training, if the row has them."""
        source, pair, target = named
        names = {*row, *row.nulls}
        if self.layout and not (source or pair) and self.layout["texts"] and names >= set(self.layout["texts"]):
            source, pair = [*self.layout["texts"], None][:2]
        if self.layout and not target and self.layout["label"] in names:
            target = self.layout["label"]
        return source, pair, target

    def _check_layout(self, reading: labelled_rows.Reading) -> None:
        if not self.layout or self.options.src_txt or reading.texts == self.layout["texts"]:
            return
        trained_on, given = labelled_rows.in_words(self.layout["texts"]), labelled_rows.in_words(reading.texts)
        if len(reading.texts) != len(self.layout["texts"]):
            raise RowError(
                f"the row is read as {given}, but the model was trained on {trained_on}. Rename the columns, "
                "or name them in preprocessor.src_txt and pair_txt"
            )
        self.report("warning", f"the model was trained on {trained_on}, and is now given {given}")

    def _note_tokens(self, texts: Sequence[str]) -> None:
        for token in filter(None, map(self.control_tokens.first_in, texts)):
            self.report("note", f"the text holds {token}, which the tokenizer reads as its special token")
        if len(texts) == 2 and not self._separates_pairs:
            self.report(
                "warning",
                "this tokenizer puts nothing between a pair's texts. To mark where the second starts, join them in "
                "preprocessor.src_txt, as in '{premise} | {hypothesis}'",
            )
