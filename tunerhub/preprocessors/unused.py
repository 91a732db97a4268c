"""Which columns and keys `unused_columns: warn` may do without: not those that change a row's meaning or judge it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from tunerhub.errors import RowError, brief
from tunerhub.preprocessors import cells, keys

JUDGEMENTS = {"label", "labels", "weight", "loss", "mask", "reward", "correct", "accepted", "preference", "winner"}
FEEDBACK = {"label", "feedback", "thumbs", "vote", "liked", "rating", "score"}
_VERDICTS = {"bad", "wrong", "incorrect", "rejected", "negative", "failed", "fail", "invalid", "unsafe"}
_NOES = {"no", "down", "thumbs_down", "👎"}
_GRADES = {*JUDGEMENTS, *FEEDBACK, "kto", "verdict", "status", "quality", "grade", "good", "passed", "valid"}
_FAULTS = {*_VERDICTS, "toxic", "flagged", "masked", "error"}
_OF_A_SIDE = ("images", "videos", "audios", "tools", "objects", "chat_template_kwargs")
_MEANINGS = {
    "objects": "fills the text's <ref-object> and <bbox>",
    "margin": "says by how much the chosen answer must win",
    **dict.fromkeys(("teacher_prompt", "teacher_images"), "gives a teacher another prompt than the student's"),
    **dict.fromkeys(("ref_audios", "audio_codes"), "holds speech"),
    **{f"rejected_{name}": "gives the rejected answer a prompt of its own" for name in _OF_A_SIDE},
    **dict.fromkeys(("positive_messages", "negative_messages"), "holds what a retriever is to find or to pass over"),
}


def refuse_meaningful(row: Mapping[str, Any], used: Collection[str] = ()) -> None:
    """For the columns that other trainers act on, so that the row would mean something else without them."""
    for column, value in row.items():
        if column in _MEANINGS and column not in used and not keys.is_empty(cells.as_python(value)):
            raise RowError(
                f"the column {column!r} = {brief(value, 40)} {_MEANINGS[column]}, which tunerhub can't do. To train "
                f"without it, add {column} to preprocessor.ignore"
            )


def refuse_prediction(row: Mapping[str, Any], used: Collection[str]) -> None:
    if "prediction" in row and "prediction" not in used:
        raise RowError(
            "the row has a model's `prediction`, but its own answer would be trained. To train on a model's answers, "
            "write them with `tunerhub predict --chats`. For the rows' own, add prediction to preprocessor.ignore"
        )


def pass_over(message: keys.Keys) -> None:
    """Takes those of a message's last keys that the user allows to go with a warning."""
    account = keys.account()
    if account.options.unused_columns == "error":
        return
    for key, value in list(message.left.items()):
        has_media = not {*keys.MEDIA, "file"}.isdisjoint(key.split("_"))
        if not (keys.is_empty(value) or keys.is_metadata(key, value) or has_media or marks_as_bad(key, value)):
            account.unused.add(key)
            del message.left[key]


def marks_as_bad(name: str, value: Any) -> bool:
    """Whether a column or a key says that an answer is not one to learn. A rating above zero doesn't."""
    words = set(keys.snake_case(name).split("_"))
    value = as_number(cells.as_python(value))
    if isinstance(value, Mapping):
        return any(marks_as_bad(str(key), item) for key, item in value.items())
    if isinstance(value, int | float):
        return value > 0 if words - {"is"} <= _FAULTS else bool(words & _GRADES) and value <= 0
    return bool(words & _GRADES) and str(value).strip().lower() in _VERDICTS | _NOES


def is_bad(value: Any) -> bool:
    """Whether a tag, or a flag in a record of metadata, marks the row's answer as one not to learn."""
    if isinstance(value, Mapping):
        flags = (as_number(item) for key, item in value.items() if is_judgement(str(key), item))
        return not all(flags) or any(map(is_bad, value.values()))
    return isinstance(value, str) and value.strip().lower() in _VERDICTS


def is_judgement(column: str, value: Any) -> bool:
    words = keys.snake_case(column).split("_")
    return isinstance(as_number(value), int | float) and not JUDGEMENTS.isdisjoint(words)


def as_number(value: Any) -> Any:
    """A table has numbers and truth values as text."""
    if isinstance(value, str) and len(value) < 40:
        with suppress(ValueError):
            return value.lower() == "true" if value.lower() in ("true", "false") else float(value)
    return value
