"""A row to its prompt, through a run's preprocessor and its plugins."""

import copy
from dataclasses import replace
from typing import Any

from tunerhub.data.examples import IGNORE, Example
from tunerhub.errors import RowError, UserError, cause
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.base import Preprocessor, PreprocessorPlugin, RowPrompt
from tunerhub.preprocessors.encoding import DataEncoder, edit, refuse_half_characters
from tunerhub.preprocessors.labelling import end_id
from tunerhub.preprocessors.renderer import MARK


def prompt_of(encoder: DataEncoder, row: dict[str, Any]) -> RowPrompt:
    """Raises `RowError`. The row stays as it is, and what there is to say of it is in the preprocessor's `findings`."""
    return prompt_of_edited(encoder, edited_row(encoder, row))


def edited_row(encoder: DataEncoder, row: dict[str, Any]) -> dict[str, Any]:
    """A copy, as the preprocessor would get it in training."""
    preprocessor = encoder.preprocessor
    preprocessor.findings = set()
    row = copy.deepcopy(row)  # A plugin may edit it in place.
    for name, plugin in encoder.plugins.items():
        if _overrides(plugin, "edit_rows") and not plugin.only_removes_rows:
            row = _edited_row(name, plugin, row, preprocessor)
    return cells.without(row, preprocessor.options.ignore)


def prompt_of_edited(encoder: DataEncoder, row: dict[str, Any]) -> RowPrompt:
    """Of a row that has been through the plugins' `edit_rows`."""
    preprocessor = encoder.preprocessor
    ask = type(preprocessor).prompt_of if knows_its_prompts(type(preprocessor)) else Preprocessor.prompt_of
    try:
        prompt = ask(preprocessor, row)
    except (TypeError, UnicodeError):
        refuse_half_characters(row)
        raise
    if not len(prompt.ids):
        raise RowError("the prompt is empty")
    for name, plugin in encoder.plugins.items():
        if _overrides(plugin, "edit_example"):
            prompt = _edited_prompt(name, plugin, prompt, preprocessor)
    return prompt


def _overrides(plugin: PreprocessorPlugin, method: str) -> bool:
    return getattr(type(plugin), method) is not getattr(PreprocessorPlugin, method)


def knows_its_prompts(cls: type[Preprocessor]) -> bool:
    """A subclass that reads rows in its own way would get other prompts from the `prompt_of` that it inherits."""
    nearest = next(base for base in cls.__mro__ if vars(base).keys() & {"prompt_of", "encode", "read"})
    return "prompt_of" in vars(nearest)


def _edited_row(
    name: str, plugin: PreprocessorPlugin, row: dict[str, Any], preprocessor: Preprocessor
) -> dict[str, Any]:
    """The plugin gets each row by itself, so that what it yields is certain to belong to that row."""
    way_out = f"If it changes no prompt, set preprocessor.plugins.{name}=null"
    try:
        edited = list(plugin.edit_rows(iter([row])))
    except (UserError, LookupError, TypeError, AttributeError) as error:  # It may count on the answer's column.
        raise RowError(f"the plugin {name} fails on the row ({cause(error)}). {way_out}") from error
    if not edited:
        raise RowError(f"the plugin {name} removes the row. {way_out}")
    if len(edited) > 1:
        preprocessor.report("warning", f"the plugin {name} makes several rows of one, and the first is answered")
    return edited[0]


def _edited_prompt(name: str, plugin: PreprocessorPlugin, prompt: RowPrompt, preprocessor: Preprocessor) -> RowPrompt:
    """The plugin edits an example with a made-up answer, which is then looked for among the tokens."""
    mark = preprocessor.tokenizer.encode(MARK, add_special_tokens=False)
    answer = [*mark, end_id(preprocessor.tokenizer)]
    if preprocessor.decoder_start:
        start = list(preprocessor.decoder_start)
        example = Example(start + answer, [IGNORE] * len(start) + answer, encoder_ids=list(prompt.ids))
        edited = plugin.edit_example(example, preprocessor)
        if edited.input_ids[: len(start + mark)].tolist() == start + mark:
            return replace(prompt, ids=edited.encoder_ids.tolist())
    else:
        labels = None if prompt.is_document else [IGNORE] * len(prompt.ids) + answer
        edited = edit(Example([*prompt.ids, *answer], labels, images=prompt.images), plugin, preprocessor)
        ids = edited.input_ids.tolist()
        for place in reversed(range(1, len(ids))):
            if ids[place : place + len(mark)] == mark:
                return replace(prompt, ids=ids[:place], images=edited.images)
    raise RowError(f"the plugin {name} changes how an answer starts, so there is no telling where the prompt ends")
