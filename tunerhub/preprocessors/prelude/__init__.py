"""Jinja that stands in front of a chat template, and rewrites what the template would refuse or leave out.

Training renders with it and the result is saved with it, so a prompt has one source, with or without tunerhub.

The steps run in llama.cpp's Jinja too. That has no `dict` to copy a message with, but lets a template change one.
"""

import json
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

Template = str | dict[str, str]
"""A tokenizer may have several templates, by name."""
Prelude = dict[str, str]
"""The Jinja of each step, under its name."""

_ORDER = (
    *("variable", "default_system", "drop_empty_system", "parts_as_text", "reasoning_as_text", "reasoning_as_thinking"),
    *("call_ids", "arguments_as_text", "calls_as_text", "tools_as_text", "system_as_user", "text_as_parts"),
    "cut_empty_system",
)
_WITH_PREAMBLE = ("call_ids", "parts_as_text", "text_as_parts", "cut_empty_system")
_IMAGE_MARK = "\ufdd0"  # Unicode reserves it for a program's own use, so no text has it.
# transformers drops the line break after a comment, so the template starts as it would alone.
_END = "{#- End of tunerhub's prelude. #}\n"
_END_OF_FILTER = "{{ '' }}{% endfilter %}{#- tunerhub #}"
_HEADING = re.compile(rf"^\{{#- tunerhub: ((?:{'|'.join(_ORDER)})(?: \w+)?) #\}}\n", re.MULTILINE)


def step(name: str, preamble: str = "") -> Prelude:
    return {name: preamble + resources.files(__name__).joinpath(f"{name}.jinja").read_text("utf-8")}


def call_ids(length: int | None) -> Prelude:
    """The step that makes up an id for each call that has none, or none of this length."""
    return step("call_ids", f"{{%- set call_id_length = {_literal(length)} %}}\n")


def parts_as_text(image_mark: str) -> Prelude:
    """The step that joins a message's parts into one text, with this in place of each image."""
    return step("parts_as_text", f"{{%- set image_mark = {_literal(image_mark)} %}}\n")


def cut_empty_system(turn: str) -> Prelude:
    """The step that takes this text out of what the template writes. It alone ends behind the template."""
    return step("cut_empty_system", f"{{%- set empty_system_turn = {_literal(turn)} %}}\n")


def around_texts(takes_only_parts: bool) -> Prelude:
    """The other steps edit texts. These two give them texts, and the template parts: for images, or for all."""
    preamble = f"{{%- set takes_only_parts = {_literal(takes_only_parts)} %}}\n"
    return parts_as_text(_IMAGE_MARK) | step("text_as_parts", preamble)


def by_images(with_images: str, without: str) -> str:
    """One template that is either of two. Jinja drops the line break that ends a template, and one after a tag."""
    first, second = ("{{ '' }}" + source.removesuffix("\n") + "{{ '' }}" for source in (with_images, without))
    return step("by_images")["by_images"] + "{%- if images.any %}" + first + "{% else %}" + second + "{% endif %}"


def renewed(steps: Prelude) -> Prelude:
    """The steps in today's words. Those that earlier releases saved do the same, but only in Python's Jinja."""
    new: Prelude = {}
    for name, text in steps.items():
        if name.split()[0] in ("variable", "default_system"):
            new[name] = _unescaped(text)
        else:
            new |= step(name, text.splitlines(keepends=True)[0] if name in _WITH_PREAMBLE else "")
    return new


def default_system(text: str) -> str:
    return (
        "{%- if messages[0]['role'] != 'system' %}\n"
        f"    {{%- set messages = [{{'role': 'system', 'content': {_literal(text)}}}] + messages %}}\n"
        "{%- endif %}\n"
    )


def variables(values: Mapping[str, Any]) -> Prelude:
    """A caller's own value wins, except for a token's name, to which transformers always gives one."""
    steps = {}
    for name in filter(str.isidentifier, values):
        assignment = f"{{%- set {name} = {_literal(values[name])} %}}"
        default = f"{{%- if {name} is not defined %}}{assignment}{{%- endif %}}"
        steps[f"variable {name}"] = (assignment if name.endswith("_token") else default) + "\n"
    return steps


def join(prelude: Prelude, template: Template) -> Template:
    if not prelude:
        return template
    names = sorted(prelude, key=lambda name: (_ORDER.index(name.split()[0]), name))
    text = "".join(f"{{#- tunerhub: {name} #}}\n{prelude[name]}" for name in names) + _END
    end = _END_OF_FILTER if "cut_empty_system" in prelude else ""
    if isinstance(template, str):
        return text + _ended(template, end)
    # transformers picks `tool_use` whenever tools are given, but the prelude then hands it none.
    unused = {"tool_use"} if "tools_as_text" in prelude and "default" in template else set()
    return {name: text + _ended(source, end) for name, source in template.items() if name not in unused}


def _ended(source: str, end: str) -> str:
    """A line break that ends a template stays at its end, where Jinja drops it."""
    body = source.removesuffix("\n")
    return body + end + source[len(body) :]


def split(template: Template) -> tuple[Prelude, Template]:
    """The opposite of `join`, so that a result that is tuned again has each step once."""
    if isinstance(template, str):
        return _split(template)
    parts = {name: _split(source) for name, source in template.items()}
    prelude = {name: text for steps, _ in parts.values() for name, text in steps.items()}
    return prelude, {name: source for name, (_, source) in parts.items()}


def _split(source: str) -> tuple[Prelude, str]:
    text, end, rest = source.partition(_END)
    if not (end and _HEADING.match(text)):
        return {}, source
    _, *pieces = _HEADING.split(text)
    return dict(zip(pieces[::2], pieces[1::2], strict=True)), rest.replace(_END_OF_FILTER, "")


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else _unescaped(json.dumps(value, ensure_ascii=False, default=str))


def _unescaped(jinja: str) -> str:
    """Control characters as themselves, since llama.cpp's Jinja can't read them by number."""
    return re.sub(r"\\u([0-9a-f]{4})|\\.", lambda match: chr(int(match[1], 16)) if match[1] else match[0], jinja)
