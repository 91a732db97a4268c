"""The chat template of training, made to write the same prompts in llama.cpp."""

import datetime
from typing import Any

from tunerhub.preprocessors import prelude
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.renderer import QUESTION, Renderer

KEY = "tokenizer.chat_template"
SERVER_VARIABLES: dict[str, Any] = {"enable_thinking": True, "date_string": "01 Jan 2000"}
"""llama.cpp gives every template these, whether a request has them or not. Its date is the day's."""


def for_llama_cpp(preprocessor: Preprocessor) -> Renderer | None:
    """None for a model that continues plain text."""
    if not preprocessor.converses:
        return None
    tokenizer = preprocessor.tokenizer
    steps, own = prelude.split(tokenizer.chat_template)
    date = datetime.date.today()
    if isinstance(preprocessor, Chat):
        date = preprocessor.chat_encoder.date
        # Any request may have a system prompt, though no row had.
        steps |= {name: text for name, text in preprocessor.chat_encoder.steps.items() if name == "system_as_user"}
    joined = prelude.join(prelude.renewed(steps), own)
    named = joined if isinstance(joined, dict) else {"default": joined}
    return Renderer(tokenizer, {name: _pinned(tokenizer, source) for name, source in named.items()}, date)


def metadata(renderer: Renderer | None) -> dict[str, str]:
    if renderer is None:
        return {}
    keys = {"default": KEY, "tool_use": f"{KEY}.tool_use"}
    return {keys[name]: source for name, source in renderer.templates.items() if name in keys}


def _pinned(tokenizer: Any, source: str) -> str:
    """Behind Jinja that gives its variables the values that they had in training."""

    def prompt(**variables: Any) -> str:
        options = {"chat_template": source, "add_generation_prompt": True, "tokenize": False}
        return tokenizer.apply_chat_template([QUESTION], **options, **variables)

    # llama.cpp passes only two tokens, and makes one up if the file has none.
    roles = [role for role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES if role in source]
    lines = list(prelude.variables({role: getattr(tokenizer, role) or "" for role in roles}).values())
    for name, value in SERVER_VARIABLES.items():
        if name in source and prompt(**{name: value}) != prompt():
            lines.append(f"{{%- set {name} = left_undefined %}}\n")
    return "".join(lines) + source
