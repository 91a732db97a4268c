"""Anthropic's Messages API. Its text, thinking, tool_use and tool_result blocks are ordinary parts."""

from collections.abc import Mapping
from typing import Any

from tunerhub.preprocessors.keys import Keys
from tunerhub.preprocessors.providers.editing import mark_unreadable, schema


def translate_part(part: Keys) -> None:
    if part.left["type"] == "redacted_thinking":
        mark_unreadable(part, "redacted_thinking")
    elif part.left["type"] == "tool_result":
        part.left.setdefault("content", "")


def tools(given: Mapping[str, Any], what: str) -> list[Mapping[str, Any]] | None:
    """MCP describes its tools in the same way."""
    keys = Keys(given, what)
    parameters = keys.take("input_schema")
    if parameters is None:
        return None
    if keys.left.get("type") == "custom":
        keys.take("type")
    keys.set_aside("cache_control")
    return [schema(keys, parameters)]
