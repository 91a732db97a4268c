"""What a stream's later rows may have that its sample lacked, and that the run was therefore not built for."""

from tunerhub.data.stats import DataStats
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.preprocessors.pipeline import Data

_OWN_SOURCE = "Name such rows as a source of their own, since the start of every source is looked at."


def refuse(data: Data, examples: Examples, stats: DataStats) -> None:
    records = examples.records
    kinds = {
        "has images": (records["images"] > 0, any(rows.has_images for rows in data.sets)),
        "has no answer": (examples.are_unanswered, any(rows.are_unanswered.any() for rows in data.sets)),
        "has nothing for an encoder": (~records["has_encoder_ids"], not data.train.records["has_encoder_ids"].all()),
    }
    for what, (are_so, is_expected) in kinds.items():
        if are_so.any() and not is_expected:
            place = examples.place(int(are_so.argmax()))
            raise UserError(f"{place} {what}, unlike the first rows, for which this run was built. {_OWN_SOURCE}")
    size = len(data.preprocessor.tokenizer)
    if stats.highest_id > max(data.stats.highest_id, size - 1):
        index = next(index for index, example in enumerate(examples) if example.input_ids.max() >= size)
        raise UserError(f"{examples.place(index)} has a token id that is beyond the tokenizer's {size:,}.")


def count(data: Data, stats: DataStats) -> None:
    preprocessor = data.preprocessor
    name = preprocessor.tokenizer.convert_ids_to_tokens
    for index in sorted(stats.stop_ids - data.stats.stop_ids - set(preprocessor.base_stop_ids)):
        message = f"later rows end with {name(index)}, unlike the first, so the saved model may not stop on it."
        stats.count("warning", f"{message} {_OWN_SOURCE}", "", 0)
    for index in sorted(stats.control_ids - data.stats.control_ids - set(preprocessor.added_ids)):
        message = f"only later rows have {name(index)}. If the model never learnt it, name it in special_tokens.train."
        stats.count("note", message, "", 0)
