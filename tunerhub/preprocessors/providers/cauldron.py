"""The Cauldron and FineVision, Hugging Face's collections of questions about images."""

from collections.abc import Mapping

from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.providers.editing import replaced


def translate(row: Columns) -> Columns:
    turns = row.get("texts")
    if isinstance(turns, list) and turns and isinstance(turns[0], Mapping) and "user" in turns[0]:
        return replaced(row, ["texts"], {"messages": turns})
    return row
