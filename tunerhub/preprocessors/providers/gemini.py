"""Gemini's API and Vertex AI's tuning files, in camel case or in snake case."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tunerhub.errors import RowError
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.keys import NO_VIDEO, Keys, is_empty, snake_case
from tunerhub.preprocessors.providers.editing import column, mark_unreadable, opened, replaced, schema, spellings

_COLUMNS = spellings("contents", "system_instruction", "generation_config", "safety_settings", "tool_config")


def translate(row: Columns) -> Columns:
    contents = _contents(row.get("contents"))
    if not contents:
        return row
    messages = [{**content, "role": content.get("role") or "user"} for content in contents]
    columns = {"system": _system(column(row, "system_instruction"))}
    if "completions" in row:
        return replaced(row, [*_COLUMNS, "completions"], columns | {"prompt": messages} | _sides(row["completions"]))
    return replaced(row, _COLUMNS, columns | {"messages": messages})


def _contents(value: Any) -> list[Mapping[str, Any]]:
    """Nothing where the column has another meaning, such as a document's text."""
    if value is not None:
        with suppress(RowError):
            items = cells.items(value, "contents")
            if all(isinstance(item, Mapping) for item in items) and any("parts" in item for item in items):
                return items
    return []


def _system(given: Any) -> Any:
    if isinstance(given, str) and given.lstrip().startswith("{") and "parts" in given:
        given = cells.structure(given, "systemInstruction")
    if not isinstance(given, Mapping):
        return given
    keys = Keys(given, "systemInstruction")
    keys.take("role")  # Gemini ignores it.
    parts = _parts(keys.take("parts") or [])
    keys.close()
    return parts


def _sides(value: Any) -> dict[str, Any]:
    completions = [opened(item, "a completion") for item in cells.items(value, "completions")]
    scores = [keys.take("score") for keys in completions]
    if scores not in ([0, 1], [1, 0]):
        raise RowError(
            f"the completions have the scores {scores}; expected a 1 for the preferred and a 0 for the other"
        )
    answers = [[{"role": "model", **opened(keys.take("completion"), keys.what).left}] for keys in completions]
    for keys in completions:
        keys.close()
    return {"chosen": answers[scores.index(1)], "rejected": answers[scores.index(0)]}


def translate_message(message: Keys) -> None:
    if "parts" in message.left and is_empty(message.left.get("content")):
        message.left["content"] = _parts(message.take("parts"))


def _parts(given: Any) -> list[Any]:
    """The Python client takes a part for a list of one, and a text for a part."""
    parts = given if isinstance(given, list) else [given]
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def translate_part(part: Keys) -> None:
    given = part.left
    if "function_call" in given:
        given.update(type="tool_call", value=part.take("function_call"))
    elif "function_response" in given:
        result = opened(part.take("function_response"), part.what)
        response = result.take("response")
        content = response if isinstance(response, str | None) else cells.as_json(response)
        given.update(type="tool_result", content=content, tool_call_id=result.take("id"))
        given.update(result.left)
    elif "text" in given:
        is_thought = part.take("thought") if isinstance(given.get("thought"), bool) else False
        given["type"] = "reasoning" if is_thought else "text"
    elif given.keys() & {"inline_data", "file_data"}:
        file = opened(part.take("inline_data", "file_data"), part.what).left
        if not str(file.get("mime_type")).startswith("image/"):
            raise RowError(f"{part.what} is a file of the type {file.get('mime_type')}, but {NO_VIDEO}")
        given.update(type="image", source=file)
    elif given.keys() == {"thought_signature"}:
        mark_unreadable(part, "thought_signature")


def tools(given: Mapping[str, Any], what: str) -> list[Mapping[str, Any]] | None:
    wrapper = Keys(given, what)
    declarations = wrapper.take("function_declarations")
    if declarations is None:
        return None
    wrapper.close()
    schemas: list[Mapping[str, Any]] = []
    for declaration in cells.items(declarations, what):
        keys = opened(declaration, what)
        parameters = keys.take("parameters_json_schema") or _json_schema(keys.take("parameters"))
        schemas.append(schema(keys, parameters))
    return schemas


def _json_schema(given: Any) -> Any:
    """Gemini's schemas have their types in capitals, and its Python client writes keywords in snake case."""
    if not isinstance(given, Mapping):
        return given
    result: dict[str, Any] = {}
    for key, value in given.items():
        if value is None:
            continue
        first, *others = snake_case(key).split("_")
        name = first + "".join(word.capitalize() for word in others)
        if name == "type" and isinstance(value, str):
            result[name] = value.lower()
        elif name in ("properties", "defs", "$defs") and isinstance(value, Mapping):
            result[name] = {field: _json_schema(item) for field, item in value.items() if item is not None}
        elif name == "anyOf" and isinstance(value, list):
            result[name] = [_json_schema(item) for item in value]
        else:
            result[name] = _json_schema(value) if name in ("items", "additionalProperties") else value
    return result
