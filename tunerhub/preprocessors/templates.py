"""Choosing the chat template: the model's own, a built-in one, a file, or the text itself."""

from pathlib import Path
from typing import TYPE_CHECKING

from tunerhub.errors import UserError, suggest
from tunerhub.textfile import read_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BUILT_IN = {
    # Needs no token but EOS, which a base model already knows how to produce, so it works under LoRA.
    "plain": (
        "{% for message in messages %}{{ message.role | capitalize }}:{{ '\n' + message.content }}"
        "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\n\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
    ),
    "chatml": (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "human_assistant": (
        "{% for message in messages %}{% if message.role == 'user' %}{{ '### Human:\n' }}"
        "{% elif message.role == 'assistant' %}{{ '### Assistant:\n' }}{% endif %}{{ message.content }}"
        "{% if message.role == 'assistant' and loop.last %}{{ eos_token }}{% else %}{{ '\n\n' }}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\n' }}{% endif %}"
    ),
}
FALLBACK = "plain"


def choose(given: str | None, tokenizer: "PreTrainedTokenizerBase") -> str | dict[str, str]:
    if given is None and tokenizer.chat_template:
        return tokenizer.chat_template
    name = FALLBACK if given is None else given
    if name in BUILT_IN:
        starts_with_bos = tokenizer.bos_token is not None and tokenizer.bos_token_id in start_ids(tokenizer)
        return ("{{ bos_token }}" if starts_with_bos else "") + BUILT_IN[name]
    if "{{" in name or "{%" in name:
        return name
    if Path(name).expanduser().is_file():
        return read_text(Path(name).expanduser())
    raise UserError(
        f"preprocessor.chat_template = {name!r} is not a file, a template's text or a built-in name. "
        f"{suggest(name, BUILT_IN)}"
    )


def start_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The ids that the tokenizer puts in front of a text."""
    return added_around(tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a"))[0]


def added_around(bare: list[int], whole: list[int]) -> tuple[list[int], list[int]]:
    """The ids before and after `bare` in `whole`."""
    for start in range(len(whole)):
        if whole[start : start + len(bare)] == bare:
            return whole[:start], whole[start + len(bare) :]
    return [], []
