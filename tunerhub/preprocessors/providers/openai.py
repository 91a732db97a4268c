"""OpenAI's preference pairs, which have the request under `input`."""

from collections.abc import Mapping

from tunerhub.preprocessors import cells
from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.providers.editing import replaced

_SIDES = {"preferred_output": "chosen", "non_preferred_output": "rejected"}


def translate(row: Columns) -> Columns:
    if not row.keys() & _SIDES.keys():
        return row
    sides = {new: row.get(old) for old, new in _SIDES.items()}
    request = row.get("input")
    if isinstance(request, str) and request.lstrip().startswith(('{"messages"', "{'messages'")):
        request = cells.structure(request, "input")
    if not (isinstance(request, Mapping) and "messages" in request):
        return replaced(row, _SIDES, sides)
    columns = cells.by_key(request)
    columns.pop("parallel_tool_calls", None)
    prompt = columns.pop("messages", None)
    return replaced(row, [*_SIDES, "input"], {**columns, "prompt": prompt, **sides})
