"""The preprocessors of classifiers and reward models. Their tokens are those of transformers' own pipeline."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from tunerhub.component import Mark
from tunerhub.data.examples import TOKEN_TYPES, Example, pooled
from tunerhub.data.packing import common_prefix
from tunerhub.data.rows import column_key
from tunerhub.data.stats import DataStats, Level
from tunerhub.errors import RowError
from tunerhub.models import parts
from tunerhub.preprocessors import accounting, cells, keys, labelled_rows, pairs, shapes
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.pipeline import UNLIMITED
from tunerhub.preprocessors.pooling import Subject
from tunerhub.preprocessors.preference import Preference

_NO_ANSWER = "the row has no answer for the reward model to score"


class WholeTexts(Chat):
    """Writes a text, a pair of texts or a chat as one sequence."""

    @cached_property
    def _is_for_encoder(self) -> bool:
        return parts.is_encoder(self.model_config)

    def subject(self, given: Conversation | Sequence[str], checks: bool = True) -> Subject:
        """With `checks`, a chat is refused for what no row may hold, and is counted in the audit."""
        if not isinstance(given, Conversation):
            return self._tokenized(given, add_special_tokens=True, if_cut="warning")
        if self._is_for_encoder and self.chat_encoder.has_fallback:
            return self.subject(_as_texts(given))
        if checks:
            self.record(self.chat_encoder.inspect(given))
        # A decoder's template writes any start token itself.
        return self._tokenized([self.chat_encoder.text(given)], self._is_for_encoder, if_cut="incomplete")

    def cache_key(self) -> object:
        return super().cache_key(), self._is_for_encoder, self.tokenizer.truncation_side

    def finish(self, stats: DataStats) -> None:
        super().finish(stats)
        if self.length < UNLIMITED:  # So that `truncation=True` cuts a text where training did.
            self.tokenizer.model_max_length = self.length

    def _tokenized(self, texts: Sequence[str], add_special_tokens: bool, if_cut: Level) -> Subject:
        arguments = {"add_special_tokens": add_special_tokens, "verbose": False}
        encoded = self.tokenizer(*texts, **arguments)
        room = self.length - self.reserved
        is_cut = len(encoded["input_ids"]) > room and self.options.overflow == "cut"
        if is_cut:
            encoded = self.tokenizer(*texts, truncation=True, max_length=room, **arguments)
            if self.tokenizer.is_fast:  # Or the saved tokenizer would cut every text.
                self.tokenizer.backend_tokenizer.no_truncation()
            self.report(if_cut, f"cut to {self.length} tokens, so the model reads only a part of the text")
        if not encoded["input_ids"]:
            raise RowError("the text has no tokens")
        types = np.array(encoded.get(TOKEN_TYPES, ()), np.int8)
        extras = {TOKEN_TYPES: types} if types.any() else {}
        return Subject.of(Example.of([pooled(encoded["input_ids"])], extras), is_cut=is_cut)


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
        label: str | list[str]
        if self.options.label_columns:
            label = labelled_rows.ticked(columns, self.options.label_columns)
            name = f"{reading.name} and a column for each label"
        else:
            label = labelled_rows.label_of(columns, reading, self.options.label_separator)
            name = f"{reading.name} and its label ({reading.label})"
        if len(self.layouts) < 2:
            self.layouts.add(json.dumps({"form": reading.form, "texts": reading.texts, "label": reading.label}))
        self.report("shape", accounting.shape(name, columns, reading.used, labelled_rows.KIND, self._names_text))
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

    @property
    def _names_text(self) -> bool:
        return bool(self.options.src_txt)

    @cached_property
    def _separates_pairs(self) -> bool:
        alone = self.tokenizer.num_special_tokens_to_add(pair=False)
        return bool(self.tokenizer.num_special_tokens_to_add(pair=True) > alone)

    def _recognise(self, row: dict[str, Any]) -> tuple[cells.Columns, labelled_rows.Reading]:
        named = (self.options.src_txt, self.options.pair_txt, self.options.tgt_txt)
        with keys.accounting(self.options.ignore) as account:
            columns = shapes.read_row(row, *named)
            aside = list(map(column_key, self.options.label_columns))
            rest = cells.by_key(cells.without(dict.fromkeys(columns.nulls) | columns, aside))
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
        if not self.layout:
            return
        form, texts = self.layout["form"], self.layout["texts"]
        trained_on = f"{form} ({', '.join(texts)})" if texts else form
        is_named = self.options.src_txt and reading.texts != texts
        if reading.form != form and not is_named:
            raise RowError(
                f"the row is read as {reading.name}, but the model was trained on {trained_on}. Rename the columns, "
                "or name them in preprocessor.src_txt and pair_txt"
            )
        if reading.texts != texts and not is_named:
            self.report("warning", f"the model was trained on {trained_on}, and is now given {reading.name}")

    def _note_tokens(self, texts: Sequence[str]) -> None:
        for token in filter(None, map(self.control_tokens.first_in, texts)):
            self.report("note", f"the text holds {token}, which the tokenizer reads as its special token")
        if len(texts) == 2 and not self._separates_pairs:
            self.report(
                "warning",
                "this tokenizer puts nothing between a pair's texts. To mark where the second starts, join them in "
                "preprocessor.src_txt, as in '{premise} | {hypothesis}'",
            )


class RewardPairs(WholeTexts):
    """Pairs of answers, for a reward model. Each side is its whole conversation."""

    class Options(Preference.Options):
        pass

    options: Options

    def columns(self) -> frozenset[str]:
        return super().columns().union(pairs.CHOSEN, pairs.REJECTED, shapes.columns_in(self.options.rejected_txt))

    def encode(self, row: dict[str, Any]) -> list[Example]:
        columns, pair = pairs.read(row, self._named, self.options.ignore, self.findings)
        self.report("shape", accounting.shape(pair.name, columns, pair.used, "a pair", any(self._named)))
        return [self._pair(pair).example]

    def prompt_of(self, row: dict[str, Any]) -> Subject:
        """Of a pair, or of a row with one answer."""
        source, target, rejected = self._named
        columns = shapes.read_row(row, *self._named)
        if not columns.keys().isdisjoint((*pairs.REJECTED, *shapes.columns_in(rejected))):
            _, pair = pairs.read(row, self._named, self.options.ignore, self.findings)
            subject, used = self._pair(pair), pair.used
        elif not (source or target) and shapes.is_text(columns):
            used = [str(cells.first_of(shapes.TEXTS, columns))]
            subject = self.subject([cells.text(columns[used[0]], used[0])])
        else:
            if not target and columns.keys().isdisjoint((*shapes.MESSAGES, *shapes.ANSWERS, "chosen")):
                raise RowError(
                    f"{_NO_ANSWER}. If it is in one of {', '.join(columns)}, name that in preprocessor.tgt_txt"
                )
            with keys.accounting(self.options.ignore):
                conversation, _, used = shapes.recognise(columns, source, target)
            if not conversation.messages or conversation.messages[-1]["role"] != "assistant":
                raise RowError(_NO_ANSWER)
            subject = self.subject(conversation)
        return Subject.of(subject.example, accounting.left_out(columns, used, "a pair", True), subject.is_cut)

    @property
    def _named(self) -> pairs.Named:
        return self.options.src_txt, self.options.tgt_txt, self.options.rejected_txt

    def _pair(self, pair: pairs.Pair) -> Subject:
        sides = [self.subject([side] if isinstance(side, str) else side) for side in (pair.chosen, pair.rejected)]
        chosen, rejected = (side.example.input_ids for side in sides)
        start = common_prefix(chosen, rejected)
        if isinstance(pair.chosen, Conversation):  # The sides may also share the start of their answers.
            first_answer = min(pair.chosen.trained_answers(), default=-1)
            asked = Conversation(pair.chosen.messages[:first_answer], pair.chosen.tools)
            prompt = self.tokenizer.encode(self.chat_encoder.text(asked), add_special_tokens=False, verbose=False)
            start = common_prefix(chosen, np.array(prompt, np.int32))
        example = Example.of([pooled(chosen, start), pooled(rejected, start)])
        return Subject.of(example, is_cut=any(side.is_cut for side in sides))


def _as_texts(conversation: Conversation) -> list[str]:
    """For an encoder, a question and its answer are a pair of texts."""
    roles = [message["role"] for message in conversation.messages]
    has_calls = any("tool_calls" in message for message in conversation.messages)
    if roles not in (["user"], ["user", "assistant"]) or conversation.tools or has_calls:
        raise RowError(
            "the chat is more than a question and its answer, but the model has no chat template to write it in. "
            "Set preprocessor.chat_template=plain"
        )
    return [message["content"] for message in conversation.messages]
