"""Recognising a text, a pair of texts or a chat in a row, and its label."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tunerhub.errors import RowError, brief
from tunerhub.preprocessors import accounting, cells, pictures, shapes, variables
from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.completing import completed
from tunerhub.preprocessors.messages import Conversation, read_messages

LABELS = ("label_text", "label_name", "label", "labels")
"""The first that a row has is its label. Some sets have a label's name beside its number."""
VERDICTS = ("label", "kto_tag")
"""Where a row says whether its answer is good."""
_LIKELY_LABELS = (
    *("class", "category", "intent", "sentiment", "topic", "emotion", "tag", "tags", "target"),
    *("score", "rating", "stars"),
)
_TEXTS = ("text", "sentence", "content", "review", "comment", "message", "tweet", "body", "document", "utterance")
_PAIRS = (
    *(("text", "text_pair"), ("text1", "text2"), ("text_a", "text_b"), ("sentence1", "sentence2")),
    *(("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence"), ("question", "passage")),
    *(("query", "passage"), ("query", "document")),
)
KNOWN = shapes.KNOWN.union(LABELS, _LIKELY_LABELS, _TEXTS, *_PAIRS)
KIND: accounting.Kind = "a text to score"
_TRUTHS = {"true": True, "false": False}
_YES_OR_NO = _TRUTHS | {"1": True, "0": False, "yes": True, "no": False}
_VERDICTS = (
    _YES_OR_NO
    | dict.fromkeys(("good", "up", "thumbs_up", "👍"), True)
    | dict.fromkeys(("bad", "down", "thumbs_down", "👎", "-1"), False)
)
_ASK_FOR_LABEL = "Name it in preprocessor.tgt_txt; or if each label has a column, list those in label_columns"
_ASK = "Name the text in preprocessor.src_txt, any second text in pair_txt, and the label in tgt_txt"


class Reading(NamedTuple):
    subject: Conversation | tuple[str, ...]
    """A chat, or one text or two."""
    label: str | None
    """The label's column, or a format string. The row need not have it."""
    texts: list[str]
    """The columns, or the format strings, of its texts. A chat has none."""
    used: Collection[str]


def in_words(texts: Sequence[str]) -> str:
    """What a subject with these texts is."""
    if not texts:
        return "a chat"
    return f"{'a text' if len(texts) == 1 else 'a pair of texts'} ({', '.join(texts)})"


def recognise(row: Columns, source: str | None, pair: str | None, target: str | None) -> Reading:
    """The arguments are src_txt, pair_txt and tgt_txt. The subject never depends on whether the label is there."""
    pictures.refuse_media(row, "a text to classify")
    named = {*shapes.columns_in(source), *shapes.columns_in(pair)}
    candidates = (
        [target] if target else _label_columns([name for name in (*row, *sorted(row.nulls)) if name not in named])
    )
    label = candidates[0] if len(candidates) == 1 else None
    aside = {*shapes.columns_in(label), *(LABELS if label in LABELS else ())} - named
    rest = row.without(aside)
    subject, texts, used = _subject(rest, source, pair)
    if not candidates:
        others = accounting.left_out(rest, used, KIND, are_named=True)
        label = others[0] if len(others) == 1 else None
    return Reading(subject, label, texts, [*used, *aside, *shapes.columns_in(label)])


def label_of(row: Columns, reading: Reading, separator: str | None) -> str | list[str]:
    """In the user's own words. A list stands for any number of labels."""
    column = reading.label
    if column is None:
        raise RowError(f"can't tell the label from the columns {', '.join(row)}. {_ASK_FOR_LABEL}")
    if separator and column in row.nulls:
        return []
    value = cells.as_python(shapes.fill(column, row, "tgt_txt"))
    if isinstance(value, str) and value.lstrip().startswith("["):  # A table's cell may hold a list.
        with suppress(RowError):
            value = cells.structure(value, column)
    if separator and not isinstance(value, list | tuple):
        value = [part.strip() for part in _word(value, column).split(separator) if part.strip()]
    if not isinstance(value, list | tuple):
        if not _word(value, column).strip():
            raise RowError(
                f"{column} is empty. Fill it in, or remove the row. If a row may have any number of labels, set "
                "preprocessor.label_separator to what stands between them"
            )
        return _word(value, column)
    words = [_filled(_word(item, column), column) for item in value]
    if len(set(words)) < len(words):
        raise RowError(f"{column} = {brief(value, 60)} repeats an item. List the labels that apply, each once")
    return sorted(words)


def ticked(row: Columns, names: Sequence[str]) -> list[str]:
    """Of the labels that each have a column, those that apply."""
    found = []
    for name in names:
        word = _word(shapes.fill(name, row, "label_columns"), name).strip().lower()
        if word not in _YES_OR_NO:
            raise RowError(f"{name} = {brief(word, 40)} must be 1 where the label applies, and else 0")
        found += [name] if _YES_OR_NO[word] else []
    return sorted(found)


def verdict_of(row: Columns, column: str) -> bool:
    """Whether the answer is good."""
    row.refuse_null([column])
    verdict = _VERDICTS.get(_word(row[column], column).strip().lower())
    if verdict is None:
        raise RowError(f"{column} = {brief(row[column], 40)} must be true for a good answer, or false for a bad one")
    return verdict


def is_feedback(row: Columns) -> bool:
    """Whether a row is plainly an answer that is marked as good or bad. With 0 and 1 it could be a class."""
    column = cells.first_of(VERDICTS, row)
    is_truth = column is not None and str(cells.as_python(row[column])).strip().lower() in _TRUTHS
    return is_truth and _has_answer(row)


def is_labelled(row: Columns) -> bool:
    """Whether a row is plainly a text and its label."""
    if row.keys().isdisjoint(LABELS) or "input_ids" in row or _has_answer(row):
        return False
    with suppress(RowError):
        return bool(recognise(row, None, None, None))
    return False


def _has_answer(row: Columns) -> bool:
    column = cells.first_of(shapes.MESSAGES, row)
    if column is None:
        return _is_exchange(row) or "chosen" in row
    with suppress(RowError):
        return [message["role"] for message in read_messages(row[column], column)][-1:] != ["user"]
    return True


def _is_exchange(row: Columns) -> bool:
    names = {*row, *row.nulls}
    return not (names.isdisjoint((*shapes.PROMPTS, "input")) or names.isdisjoint((*shapes.ANSWERS, "chosen")))


def _label_columns(names: list[str]) -> list[str]:
    plain = cells.first_of(LABELS, names)
    answers = shapes.ANSWERS if cells.first_of((*shapes.PROMPTS, "input"), names) else ()
    likely = [name for name in names if name in _LIKELY_LABELS and name not in answers]
    return [plain] if plain else likely


def _subject(row: Columns, source: str | None, pair: str | None) -> tuple[Any, list[str], Collection[str]]:
    if source and not pair:
        value = shapes.fill(source, row, "src_txt")
        if shapes.is_messages(value):
            conversation = completed(Conversation(shapes.dialogue(value, source)), row)
            return conversation, [], [*shapes.columns_in(source), variables.COLUMN]
    if not (source or pair) and (cells.first_of((*shapes.MESSAGES, "chosen"), row) or _is_exchange(row)):
        conversation, _, used = shapes.recognise(row)
        return conversation, [], used
    specs = [source or _text_columns(row, pair)[0], pair] if source or pair else _text_columns(row, None)
    texts = {node: spec for node, spec in zip(("src_txt", "pair_txt"), specs, strict=False) if spec}
    if any(shapes.is_unfilled(spec, row) for spec in texts.values()):
        raise RowError("all the columns of the text are empty")
    subject = tuple(_filled(cells.text(shapes.fill(spec, row, node), spec), spec) for node, spec in texts.items())
    return subject, list(texts.values()), [column for spec in texts.values() for column in shapes.columns_in(spec)]


def _text_columns(row: Columns, pair: str | None) -> list[str]:
    taken = shapes.columns_in(pair)
    names = [name for name in (*row, *sorted(row.nulls)) if name not in taken]
    for both in _PAIRS:
        if set(both) <= set(names):
            return list(both)
    known = ["text"] if "text" in names else [name for name in names if name in (*_TEXTS, *shapes.PROMPTS)]
    found = known or accounting.left_out(row, taken, KIND, are_named=True)
    halves = [both for both in _PAIRS if not known and set(both) & set(found)]
    if halves:
        raise RowError(f"the row has only one of the columns {' and '.join(halves[0])}. {_ASK}")
    if len(found) != 1:
        raise RowError(f"can't tell the text from the columns {', '.join(names) or '(none)'}. {_ASK}")
    return found


def _word(value: Any, column: str) -> str:
    """pandas writes whole numbers as 1.0 as soon as a column has a gap."""
    if isinstance(value, dict) or cells.is_null(value):
        raise RowError(f"{column} holds {brief(value, 60)}, but a label is a word or a number")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cells.text(value, column))


def _filled(text: str, column: str) -> str:
    if not text.strip():
        raise RowError(f"{column} is empty. Fill it in, or remove the row")
    return text
