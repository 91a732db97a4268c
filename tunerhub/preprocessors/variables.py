"""A chat template's variables: which may be set, and those that a row sets for itself."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tunerhub.data.stats import Level
from tunerhub.errors import RowError, UserError, brief, some
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.renderer import Renderer

COLUMN = "chat_template_kwargs"

_OURS = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "sanitize_control_tokens", "return_assistant_tokens_mask"),
}
# A row's variables are arguments of `apply_chat_template`, so they could also take the place of its own, or of the
# functions that it gives a template.
_TRANSFORMERS = {
    *("self", "conversations", "padding", "truncation", "max_length", "return_tensors", "return_dict"),
    *("tokenizer_kwargs", "strftime_now", "raise_exception", "namespace", "dict", "range"),
}


def checked(arguments: dict[str, Any]) -> dict[str, Any]:
    """The validator of `template_kwargs`."""
    reserved = arguments.keys() & _OURS
    if reserved:
        raise ValueError(f"may not set {min(reserved)}, which tunerhub passes to the template itself")
    return arguments


def of_row(row: cells.Columns) -> dict[str, Any]:
    """A null sets nothing, since Parquet gives every row the keys of all."""
    given = cells.structure(row.get(COLUMN), COLUMN)
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(name, str) and name.isidentifier() for name in given)):
        raise RowError(f'{COLUMN} must name variables, as {{"enable_thinking": false}} does, but is {brief(given, 60)}')
    return json.loads(cells.as_json({name: value for name, value in given.items() if not cells.is_null(value)}))


def renderer_with(variables: dict[str, Any], usual: Renderer) -> Renderer:
    """Raises `RowError` for variables that the run can't take."""
    for name in variables:
        if name in _OURS or name in _TRANSFORMERS or name.endswith(("_token", "_special_tokens")):
            raise RowError(f"{COLUMN} may not set {name}, which tunerhub or transformers passes to the template itself")
    renderer, terminator = usual.with_variables(variables), usual.habits.terminator
    try:
        habits = renderer.habits
    except UserError as error:
        raise RowError(f"with {COLUMN} = {brief(variables, 60)}, {error.__cause__ or error}") from error
    if habits.terminator != terminator:
        raise RowError(f"{COLUMN} = {brief(variables, 60)} changes how answers end, but a run has one way")
    return renderer


def unread(variables: Mapping[str, Any], template: str = "") -> Iterator[tuple[Level, str]]:
    """A warning of those that the template never names. Without one, of all."""
    names = sorted(name for name in variables if not re.search(rf"\b{name}\b", template))
    if names:
        yield "warning", f"{COLUMN} sets {some(names, 8)}, which no chat template reads here"
