"""Accounting for a row's columns: each is used, has a reason not to be, or is asked about."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal

from tunerhub.config.schema import PreprocessorOptions
from tunerhub.data.rows import ROLES
from tunerhub.data.stats import Level
from tunerhub.errors import RowError, brief, nearest, some
from tunerhub.preprocessors import cells, keys, pictures, shapes
from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.completing import SYSTEMS
from tunerhub.preprocessors.unused import (
    FEEDBACK,
    JUDGEMENTS,
    as_number,
    is_bad,
    is_judgement,
    marks_as_bad,
    refuse_meaningful,
    refuse_prediction,
)

Kind = Literal["a document", "a conversation", "a pair", "token ids", "a text to score"]

METADATA = "metadata"
COPY = "a copy"
OTHER_ANSWER = "for another trainer"

# As with the keys of messages, a name is judged by its last word, and its value must suit that.
_SCORES = {"score", "scores", "rating", "reward", "margin", "perplexity", "ppl", "prob", "probability", "confidence"}
_SIZES = {"size", "len", "length", "count", "fraction", "frac", "ratio", "bytes", "chars", "words", "lines", "tokens"}
_POSITIONS = {"id", "index", "no", "number", "num", "row", "line", "page", "offset", "year", "shard", "part", "chunk"}
_ORIGINS = {
    *("url", "uri", "link", "path", "file", "filename", "repo", "domain", "site", "dump", "snapshot", "crawl"),
    *("dataset", "subset", "split", "origin", "license", "licenses", "licence", "ext", "script", "generator"),
    *("sha", "hexsha", "checksum", "doi"),
}
_GROUPS = {"category", "subcategory", "task", "tag", "tags", "type", "difficulty", "level"}
_OF_THE_TASK = {"target", "tgt", "output", "answer"}  # `target_language` says what to write.
_SETTINGS = {"parallel_tool_calls", "skip_prompt_formatting"}
_RENDERINGS = {"text", "prompt", "formatted", "content"}
_ANSWERS = {"chosen", "chosen_response", "rejected", "rejected_response", "rejected_messages"}
_BESIDE_A_QUESTION = (*shapes.CONTEXTS, *SYSTEMS, *shapes.TOOLS, "history")
_OF_A_PROMPT = {*_BESIDE_A_QUESTION, *shapes.MESSAGES, *shapes.PROMPTS} - {"user", "human"}  # Those may name a person.
_ROW_NUMBER = re.compile(r"|unnamed:_?\d+|__index_level_\d+__")
_ADDRESS_OR_HASH = re.compile(r"[a-z][a-z\d]+://\S+|<urn:\S+>|(\w+:)?[\da-f]{32,128}")


def findings(
    name: str, row: Columns, used: Collection[str], kind: Kind, options: PreprocessorOptions, are_named: bool = False
) -> set[tuple[Level, str]]:
    """The row's shape and unused columns, for the audit. One that isn't plainly metadata or a copy is a `RowError`,
    or a warning where the options allow that.

    With `are_named`, the user has said which columns hold the text.
    """
    warns = options.unused_columns == "warn"
    if warns:
        refuse_meaningful(row, used)
    if warns and kind == "a conversation":
        refuse_prediction(row, used)
    reasons: dict[str | None, list[str]] = {}
    for column, value in row.items():
        if column in used or keys.is_empty(value):
            continue
        reason = _reason(column, value, row, used, kind)
        if reason is None and are_named and (kind == "a document" or not is_judgement(column, value)):
            reason = "not named"
        reasons.setdefault(reason, []).append(column)
    others = reasons.pop(None, [])
    needed = [column for column in others if not warns or _is_needed(column, row[column], kind)]
    if needed:
        raise RowError(_question(needed, row, kind))
    unused = "; ".join(f"{reason}, not used: {some(columns, 8)}" for reason, columns in sorted(reasons.items()))
    found: set[tuple[Level, str]] = {("shape", f"{name} ({unused})" if unused else name)}
    return found | {("warning", keys.not_used(others))} if others else found


def _is_needed(column: str, value: Any, kind: Kind) -> bool:
    """Whether the row would teach something else without a column that nothing reads."""
    if kind == "a conversation":
        return marks_as_bad(column, value) or (is_bad(value) and _is_metadata(column, value, kind))
    if kind == "token ids":
        return keys.is_record(cells.as_python(value))  # A mask, or positions.
    if kind == "a document":
        return column in _OF_A_PROMPT - {*SYSTEMS, "context"}
    return kind == "a text to score" and column in _OF_A_PROMPT - {"context"}


def left_out(row: Columns, used: Collection[str], kind: Kind, are_named: bool = False) -> list[str]:
    """The columns that a prompt does without, and that training would ask about.

    One that is named like a part of a prompt is a `RowError`, unless the prompt's columns `are_named`.
    """
    filled = [column for column, value in row.items() if column not in used and not keys.is_empty(value)]
    unused = [column for column in filled if _reason(column, row[column], row, used, kind) is None]
    for column in () if are_named else unused:
        meant = _part_of_a_prompt(column)
        if meant == column or (meant and meant not in row):
            misspelt = f" Did you mean {meant!r}?" if meant != column else ""
            raise RowError(
                f"the row is read as {kind}, whose prompt would lack the column {column!r} = {brief(row[column], 40)}."
                f"{misspelt} Name the prompt's columns in preprocessor.src_txt, or add {column} to preprocessor.ignore"
            )
    return unused


@lru_cache(maxsize=1024)
def _part_of_a_prompt(column: str) -> str | None:
    """The one that a column is named for, or is a misspelling of."""
    return column if column in _OF_A_PROMPT else nearest(column, _BESIDE_A_QUESTION)


def _reason(column: str, value: Any, row: Columns, used: Collection[str], kind: Kind) -> str | None:
    if _is_metadata(column, value, kind):
        is_half_of_a_task = column == "source" and "target" in used
        is_verdict = kind == "a conversation" and is_bad(value)
        if not (is_half_of_a_task or is_verdict):
            return METADATA
    if kind == "a document" and column == "title" and any(_is_metadata(*other, kind) for other in row.items()):
        return METADATA  # Alone beside the text, it may be what to predict.
    if kind == "a conversation" and column in _ANSWERS:
        return OTHER_ANSWER
    if kind == "a conversation" and column == "labels" and "messages" in used and "response" in row:
        return OTHER_ANSWER  # As `predict --chats` and ms-swift write the answer that a model's has replaced.
    if kind == "a pair" and column in (*shapes.ANSWERS, *shapes.REASONING):
        return OTHER_ANSWER
    if kind == "token ids":
        return COPY if _follows_from_ids(column, value) else None
    return COPY if _is_copy(column, value, {text for name in used for text in _texts(row.get(name))}) else None


def _is_metadata(column: str, value: Any, kind: Kind) -> bool:
    name = keys.snake_case(column).rstrip(".")
    value = as_number(cells.as_python(value))
    words = [word for word in name.split("_") if kind != "a pair" or word not in ("chosen", "rejected")] or [name]
    if words[-1] == "name" and len(words) > 1:
        words.pop()  # `repo_name` is a repo, and `task_name` a task.
    if isinstance(value, bool):
        return name in _SETTINGS
    if isinstance(value, str) and words[0] in _OF_THE_TASK and words[-1] != "id":
        return False
    if isinstance(value, int | float):
        # A score beside an answer may mark it as bad. Beside a document or a pair, it was a filter's.
        is_score = kind in ("a document", "a pair") and not _SCORES.isdisjoint(words)
        is_size = words[-1] in _SIZES or words[-1] in _POSITIONS or words[0] in ("n", "num")
        if is_score or _ROW_NUMBER.fullmatch(name) or (is_size and JUDGEMENTS.isdisjoint(words)):
            return True
    if isinstance(value, str) and _ADDRESS_OR_HASH.fullmatch(value) and words[-1] not in ("label", "target"):
        return True
    # A category beside a lone text is what a classifier would learn.
    is_tag = words[-1] in _ORIGINS or (words[-1] in _GROUPS and kind != "a document")
    if is_tag and JUDGEMENTS.isdisjoint(words) and not isinstance(value, Mapping):
        return all(keys.is_name(str(item)) for item in (value if isinstance(value, list) else [value]))
    if kind == "a document" and words[-1] in ("scores", "signals", "attributes", "stats"):
        return keys.is_record(value)
    return keys.is_metadata("_".join(words), value)


def _is_copy(column: str, value: Any, used: Collection[str]) -> bool:
    """Whether it repeats a part of what is used, or is all of that in a prompt format."""
    texts = list(_texts(value))
    if not texts:
        return False
    if column in shapes.KNOWN and all(any(text in whole for whole in used) for text in texts):
        return True
    is_rendering = keys.snake_case(column).split("_")[-1] in _RENDERINGS and len(used) > 1
    return all(text in used for text in texts) or (is_rendering and all(text in "".join(texts) for text in used))


def _follows_from_ids(column: str, value: Any) -> bool:
    """The text that the ids were made from, and what tokenizers return beside them."""
    if column == "position_ids":
        return list(value) == list(range(len(value)))
    if column == "token_type_ids":
        return not any(value)
    return column in ("special_tokens_mask", "offset_mapping") or (column in shapes.KNOWN and any(_texts(value)))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, Mapping):
        yield from (text for key, item in value.items() if item not in list(ROLES) for text in _texts(item))
    elif isinstance(value, list | tuple):
        yield from (text for item in value for text in _texts(item))


def _question(columns: list[str], row: Columns, kind: Kind) -> str:
    column, *others = sorted(columns, key=lambda name: name != "label")
    value = row[column]
    subject = f"the column {column!r} = {brief(value, 40)}"
    way_out = f"add {', '.join(columns)} to preprocessor.ignore"
    if kind == "a conversation" and column in ("label", "kto_tag") and as_number(value) in (0, 1):
        return (
            f"{subject} may mark the answer as good or bad. To learn from both kinds, set trainer.type=kto, and to "
            f"predict that column, trainer.type=classify. For sft, keep only the rows with good answers, and {way_out}"
        )
    first = value[0] if isinstance(value, list) else value
    if column == "rejected_images":
        return f"{subject} can't be used, since both sides of a pair get the same images. To do without it, {way_out}"
    if kind != "a text to score" and isinstance(first, str) and pictures.FILE_NAME.match(first):
        return f"nothing reads {subject}. To show that image to the model, rename it `images`. Otherwise {way_out}"
    known = None if column in shapes.KNOWN else nearest(column, (shapes.KNOWN | _ANSWERS) - {*row, "labels"})
    if others:
        subject += f", nor for {some(others, 8)}"
    misspelt = f" Did you mean {known!r}?" if known else ""
    problem = f"the row is read as {kind}, which has no use for {subject}.{misspelt}"
    if kind == "a text to score":
        return (
            f"{problem} If that is a part of the text, name its columns in preprocessor.src_txt, as in "
            f"'{{title}}: {{body}}'. If it is the label, name it in preprocessor.tgt_txt. "
            f"To train without it, {way_out}"
        )
    as_label = " If it is a label to predict, set trainer.type=classify." if kind == "a document" else ""
    if kind == "a conversation" and (is_judgement(column, value) or column in FEEDBACK):
        as_label = " If it marks answers as good or bad, rename it to `label`, and trainer.type=kto learns from both."
    return (
        f"{problem}{as_label} If that is a part of the prompt or the answer, name their columns in "
        "preprocessor.src_txt and preprocessor.tgt_txt, as in '{title}: {body}'. If it says which rows are good, "
        f"keep only those. To train without it, {way_out}"
    )
