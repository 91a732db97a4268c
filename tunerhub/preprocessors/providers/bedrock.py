"""Amazon Bedrock's Converse API and tuning files, in which a block's one key is its type."""

from collections.abc import Mapping
from typing import Any

from tunerhub.errors import RowError
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.keys import MEDIA, NO_VIDEO, Keys, is_empty
from tunerhub.preprocessors.providers.editing import column, mark_unreadable, opened, replaced, schema, spellings

_SETTINGS = spellings("schema_version", "model_id", "inference_config", "request_metadata", "performance_config")
_FILES = (*MEDIA, "document")
_TOOL_CONFIG = spellings("tool_config")


def translate(row: Columns) -> Columns:
    if "messages" not in row:
        return row
    columns = _pair(row["messages"])
    if not (columns or row.keys() & (_SETTINGS | _TOOL_CONFIG)):
        return row
    old = _SETTINGS | _TOOL_CONFIG
    if columns:
        old.add("messages")
    config = column(row, "tool_config")
    if config is not None:
        keys = opened(config, "toolConfig")
        columns["tools"] = keys.take("tools")
        keys.set_aside("tool_choice")
        keys.close()
    return replaced(row, old, columns)


def _pair(messages: Any) -> dict[str, Any]:
    """In a preference pair, the last message has candidates in place of content."""
    last = messages[-1] if isinstance(messages, list) and messages else None
    if not isinstance(last, Mapping) or is_empty(last.get("candidates")):
        return {}
    candidates = [opened(item, "a candidate") for item in cells.items(last["candidates"], "candidates")]
    labels = [str(keys.take("preference_label")) for keys in candidates]
    if sorted(labels) != ["non-preferred", "preferred"]:
        raise RowError(f"the candidates have the preferenceLabel {labels}; expected preferred and non-preferred")
    shared = {key: value for key, value in last.items() if key != "candidates"}
    sides = {label: [shared | keys.left] for label, keys in zip(labels, candidates, strict=True)}
    return {"prompt": messages[:-1], "chosen": sides["preferred"], "rejected": sides["non-preferred"]}


def translate_part(part: Keys) -> None:
    block = part.left
    if "tool_use" in block:
        block.update(type="tool_call", value=part.take("tool_use"))
    elif "tool_result" in block:
        result = opened(part.take("tool_result"), part.what).left
        blocks = [_result_block(item, part.what) for item in cells.items(result.get("content"), part.what)]
        block.update(result, type="tool_result", content=blocks)
    elif "reasoning_content" in block:
        reasoning = opened(part.take("reasoning_content"), part.what)
        text = reasoning.take("reasoning_text")
        if text is not None:
            block.update(opened(text, part.what).left | reasoning.left, type="reasoning")
        elif "redacted_content" in reasoning.left:
            mark_unreadable(part, "redacted_content")
    elif "cache_point" in block:
        mark_unreadable(part, "cache_point")
    elif not block.keys().isdisjoint(_FILES):
        block["type"] = cells.first_of(_FILES, block)


def _result_block(block: Any, what: str) -> dict[str, Any]:
    keys = opened(block, what)
    if "json" in keys.left:
        keys.left["text"] = cells.as_json(keys.take("json"))
    if "image" in keys.left:
        return {"type": "image", **keys.left}
    if "text" not in keys.left:
        raise RowError(f"{what} is a result with {', '.join(keys.left) or 'nothing'}, but {NO_VIDEO}")
    return {"type": "text", **keys.left}


def tools(given: Mapping[str, Any], what: str) -> list[Mapping[str, Any]] | None:
    wrapper = Keys(given, what)
    if wrapper.left.keys() == {"cache_point"}:
        return []
    spec = wrapper.take("tool_spec")
    if spec is None:
        return None
    wrapper.close()
    keys = opened(spec, what)
    parameters = keys.take("input_schema")
    if isinstance(parameters, Mapping) and "json" in parameters:
        parameters = cells.structure(parameters["json"], what)
    return [schema(keys, parameters)]
