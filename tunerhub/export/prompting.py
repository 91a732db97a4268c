"""Whether a saved tokenizer writes the prompts of training by itself, where tunerhub is not installed."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tunerhub.errors import RunError, cause
from tunerhub.preprocessors import samples
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation, Message
from tunerhub.preprocessors.renderer import on_date

PROBES: list[list[Message]] = [samples.KINDS[kind].messages for kind in ("one question", "earlier turns")]


def uses_template(preprocessor: Preprocessor) -> bool:
    return preprocessor.converses and not preprocessor.decoder_start


def saved_tokenizer(folder: Path, preprocessor: Preprocessor) -> Any:
    """By transformers' own choice of class, unless that would need a plugin's code or the model's."""
    trained_with = type(preprocessor.tokenizer)
    is_stock = trained_with.__module__.startswith("transformers.")
    return (AutoTokenizer if is_stock else trained_with).from_pretrained(folder)


def stock_ids(tokenizer: Any, messages: list[Message], preprocessor: Preprocessor) -> list[int] | None:
    """What transformers makes of a conversation with no further arguments; None if the template refuses it."""
    if not uses_template(preprocessor):
        return tokenizer(messages[-1]["content"])["input_ids"]
    try:
        return _prompt_ids(tokenizer, Conversation(messages), preprocessor)
    except Exception:
        return None


def expected_ids(preprocessor: Preprocessor) -> list[list[int] | None]:
    if uses_template(preprocessor):
        return [preprocessor.prompt_ids(messages) for messages in PROBES]
    return [stock_ids(preprocessor.tokenizer, messages, preprocessor) for messages in PROBES]


def check_saved(folder: Path, preprocessor: Preprocessor) -> None:
    """Made-up rows of each kind that the run met go through the saved template."""
    if not (isinstance(preprocessor, Chat) and uses_template(preprocessor)):
        return
    tokenizer = saved_tokenizer(folder, preprocessor)
    for kind, expected in preprocessor.sample_prompts().items():
        try:
            if _prompt_ids(tokenizer, samples.KINDS[kind], preprocessor) == expected:
                continue
            problem = "writes another prompt than training did"
        except Exception as error:
            problem = f"fails ({cause(error)})"
        raise RunError(f"for a row with {kind}, the saved tokenizer {problem}, so the model was not written.")


def _prompt_ids(tokenizer: Any, asked: Conversation, preprocessor: Preprocessor) -> list[int]:
    tools = asked.tools or None
    template = tokenizer.get_chat_template(tools=tools)
    opening = ""
    if isinstance(preprocessor, Chat):
        template = on_date(template, preprocessor.chat_encoder.date)  # The date is not saved.
        opening = preprocessor.chat_encoder.opening  # The model's processor adds that.
    encoded = tokenizer.apply_chat_template(asked.messages, tools, chat_template=template, add_generation_prompt=True)
    return tokenizer.encode(opening, add_special_tokens=False) + encoded["input_ids"]
