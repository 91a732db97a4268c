"""Other providers' rows, parts and tools, translated into the ordinary shape, which is OpenAI's.

A translation renames what it knows and passes on the rest, for the ordinary readers to use or to ask about.
"""

from collections.abc import Mapping
from typing import Any

from tunerhub.preprocessors.cells import Columns
from tunerhub.preprocessors.keys import Keys
from tunerhub.preprocessors.providers import anthropic, bedrock, cauldron, gemini, openai
from tunerhub.preprocessors.providers.editing import UNREADABLE
from tunerhub.preprocessors.providers.gemini import translate_message

__all__ = ["COLUMNS", "RESULTS", "UNREADABLE", "tools", "translate", "translate_message", "translate_part"]

COLUMNS = ("contents", "system_instruction", "systeminstruction", "preferred_output", "non_preferred_output")
RESULTS = ("function_response", "tool_result")
"""The keys that make a part without a type a tool's result."""


def translate(row: Columns) -> Columns:
    """The row with ordinary columns in place of a provider's."""
    for provider in (gemini, bedrock, openai, cauldron):
        row = provider.translate(row)
    return row


def translate_part(part: Keys) -> None:
    """Gives a provider's content part an ordinary type and keys."""
    if "type" in part.left:
        anthropic.translate_part(part)
        return
    gemini.translate_part(part)
    if "type" not in part.left:
        bedrock.translate_part(part)


def tools(given: Mapping[str, Any], what: str) -> list[Mapping[str, Any]]:
    """The tools in one entry of a list of tools."""
    for provider in (gemini, bedrock, anthropic):
        schemas = provider.tools(given, what)
        if schemas is not None:
            return schemas
    return [given]
