"""ms-swift writes prompts by templates of its own, and we by the model's. This finds the one that matches a name."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunerhub.textfile import read_json_object, read_text

THINKING = "preprocessor.template_kwargs.enable_thinking"
"""ms-swift asks for no reasoning by default, of a model that can answer either way."""
ROWS = {
    "preprocessor.input_separator": "\n",
    "preprocessor.repeated_roles": "join",
    "preprocessor.empty_system": "omit",
}
"""How it makes a conversation of a row."""

_CHATML = "<|im_start|>"
# For the names that match, what any chat template of that family has in it.
_MARKERS = {
    r"qwen.*|qwq.*|qvq|internlm2.*|internvl(2|2_5|3_5|_hf)|yi_coder": _CHATML,
    r"llama3(_2|_2_vision)?": "<|start_header_id|>",
    r"llama|mistral_.*|devstral|pixtral": "[INST]",
    r"gemma|gemma3.*": "<start_of_turn>",
    r"phi3|zephyr|chatglm4|glm4.*": "<|assistant|>",
}
_SYSTEMS = {
    "default": "You are a helpful assistant.",
    "qwen": "You are a helpful assistant.",
    "qwen2_5": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
}
_BUILT_IN = {"chatml": "chatml", "default": "human_assistant"}


class NoSuchTemplate(Exception):
    """The end of a sentence about the template."""


def nodes(name: str, folders: Iterable[Path]) -> dict[str, Any]:
    """The nodes that write prompts as the template of this name does. `folders` may hold the model's own."""
    system = {"preprocessor.system": _SYSTEMS[name]} if name in _SYSTEMS else {}
    if name in _BUILT_IN:
        return system | {"preprocessor.chat_template": _BUILT_IN[name]}
    own = next(filter(None, map(_own_template, folders)), "")
    marker = next((marker for names, marker in _MARKERS.items() if re.fullmatch(names, name)), "")
    if (own and marker in own) or name == "bert":
        return system
    if marker == _CHATML:
        return system | {"preprocessor.chat_template": "chatml"}
    problem = (
        "is not the model's own chat template" if own else "is not in tunerhub, and the model has no chat template"
    )
    raise NoSuchTemplate(f"{name!r} {problem}. Write it in Jinja, and add --cfg preprocessor.chat_template=FILE")


def _own_template(folder: Path) -> str:
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    files = filter(Path.is_file, (folder / "tokenizer_config.json", folder / "chat_template.json"))
    return "".join(str(read_json_object(file).get("chat_template") or "") for file in files)
