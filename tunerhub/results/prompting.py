"""Making a saved chat template write the prompts of training by itself, where tunerhub is not installed."""

import json
from collections.abc import Iterator
from typing import Any

from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.messages import Message

_QUESTION: Message = {"role": "user", "content": "What is 17 × 23? Réponds en français, 谢谢。"}
PROBES: list[list[Message]] = [
    [_QUESTION],
    [_QUESTION, {"role": "assistant", "content": "C'est 391."}, {"role": "user", "content": "Why?"}],
]
# For a template that has no system role.
_FOLD = (
    "{% set messages = [{'role': 'user', 'content': messages[0]['content'] + '\\n\\n' + messages[1]['content']}]"
    " + messages[2:] %}"
)


def uses_template(preprocessor: Preprocessor) -> bool:
    return preprocessor.converses and not preprocessor.decoder_start


def stock_ids(tokenizer: Any, messages: list[Message], template: bool) -> list[int] | None:
    """What transformers makes of a conversation with no further arguments; None if the template refuses it."""
    if not template:
        return tokenizer(messages[-1]["content"])["input_ids"]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    except Exception:
        return None


def expected_ids(preprocessor: Preprocessor) -> list[list[int] | None]:
    if uses_template(preprocessor):
        return [preprocessor.prompt_ids(messages) for messages in PROBES]
    return [stock_ids(preprocessor.tokenizer, messages, False) for messages in PROBES]


def build_in_defaults(preprocessor: Preprocessor) -> None:
    """Put `preprocessor.system` and `template_kwargs` into the tokenizer's template, as defaults."""
    tokenizer, wanted = preprocessor.tokenizer, expected_ids(preprocessor)
    own = tokenizer.chat_template
    named = isinstance(own, dict)
    text = "".join(own.values()) if named else own
    for opening in _openings(preprocessor.options, text) if uses_template(preprocessor) else ():
        tokenizer.chat_template = {name: opening + one for name, one in own.items()} if named else opening + own
        if [stock_ids(tokenizer, messages, True) for messages in PROBES] == wanted:
            return
    tokenizer.chat_template = own


def _openings(options: Any, template: str) -> Iterator[str]:
    assignments = (
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}"
        for name, value in getattr(options, "template_kwargs", {}).items()
        if name.isidentifier()
    )
    variables, ways = "".join(one for one in assignments if one not in template), [""]
    if (system := getattr(options, "system", None)) is not None:
        own_turn = f"[{{'role': 'system', 'content': {_literal(system)}}}] + messages"
        default = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = {own_turn} %}}{{% endif %}}"
        ways += [default, default + _FOLD]
    # Without the empty text, Jinja would strip a line break that the template starts with.
    return (variables + way + "{{ '' }}" * bool(variables + way) for way in ways)


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)
