"""Reading one value by the type of its field."""

import functools
import re
import types
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from tunerhub.config import yaml_text
from tunerhub.config.yaml_text import NUMBER, Blank, Typed
from tunerhub.errors import did_you_mean, suggest

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_QUOTED = re.compile(r"""(['"]).*\1""", re.DOTALL)
# A quoted string at the start of an item, or else one character.
_TOKEN = re.compile(r"""(?<![^\s,:\[{])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)
_NESTING = {"[": 1, "{": 1, "]": -1, "}": -1}
# Not every `_token`: pad_token and its like are settings, and must be saved.
_SERVICES = "hub|hf|auth|access|api|bot|bearer|refresh|session|wandb|slack|github|modelscope"
_SECRET_NAME = re.compile(rf"(^|({_SERVICES})_)token$|({_SERVICES}|private)_?key$|password|secret", re.IGNORECASE)


class BadValue(Exception):
    """The end of a sentence that starts with the node and its value."""


def read(value: Any, field: FieldInfo) -> Any:
    """The validated value, or BadValue."""
    try:
        return _adapter(field).validate_python(_shape(value, field.annotation))
    except ValidationError as error:
        raise BadValue(_explain(error, value, field.annotation)) from None


def default(field: FieldInfo) -> Any:
    """A new copy of the field's default, or None if it has none."""
    if field.default_factory in (list, dict):  # pydantic would work out their signatures anew at each call.
        return [] if field.default_factory is list else {}
    return None if field.is_required() else field.get_default(call_default_factory=True, validated_data={})


def is_secret(name: str, field: FieldInfo | None = None) -> bool:
    return bool(_SECRET_NAME.search(name)) or (field is not None and SecretStr in alternatives(field.annotation))


def alternatives(annotation: Any) -> list[Any]:
    """The plain types that an annotation allows."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [plain for member in get_args(annotation) for plain in alternatives(member)]
    return [annotation]


def describe(annotation: Any) -> str:
    """A type in the words of the docs."""
    words = {int: "integer", float: "number", str: "text", SecretStr: "secret", bool: "true | false", Any: "any"}
    words[types.NoneType] = "null"
    parts = []
    for option in alternatives(annotation):
        origin = get_origin(option) or option
        if origin is Literal:
            parts += [str(choice) for choice in get_args(option)]
        elif origin in (list, tuple, set):
            parts.append("list")
        elif origin is dict or _is_model(option):
            parts.append("mapping")
        else:
            parts.append(words.get(option) or option.__name__)
    return " | ".join(parts)


def as_mapping(value: Any) -> Mapping[str, Any] | None:
    """A mapping, which on the command line is written `{key: value}`."""
    if isinstance(value, Typed) and value.startswith("{") and value.endswith("}"):
        value = yaml_text.load(value, "--cfg")
    return value if isinstance(value, Mapping) else None


def as_list(value: Any) -> list[Any] | None:
    """A list, which on the command line is written `[a, b]`."""
    if _is_bracketed(value):
        return _split(value)
    return value if isinstance(value, list) else None


def is_null(value: Any) -> bool:
    return value is None or isinstance(value, Blank) or (isinstance(value, Typed) and value == "null")


@functools.lru_cache(maxsize=1024)
def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    annotation: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    if _is_model(annotation):
        return TypeAdapter(annotation)
    return TypeAdapter(annotation, config={"arbitrary_types_allowed": True, "allow_inf_nan": False})


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _shape(value: Any, annotation: Any) -> Any:
    """Turn typed text into what the field expects, leaving the checks to pydantic."""
    options = alternatives(annotation)
    by_origin = {get_origin(option) or option: option for option in options}
    if is_null(value) and (value != "null" or str not in by_origin or types.NoneType in by_origin):
        return None
    literals = {str(choice): choice for choice in get_args(by_origin.get(Literal))}
    if isinstance(value, str) and value in literals:
        return literals[value]
    model = next(filter(_is_model, options), None)
    mapping = as_mapping(value) if model or by_origin.keys() & {dict, Any} else None
    if mapping is not None:
        return _shape_mapping(mapping, model, by_origin.get(dict))
    sequence = next((by_origin[kind] for kind in (list, tuple, set) if kind in by_origin), None)
    is_list = isinstance(value, list) or _is_bracketed(value)
    if sequence is not None and (is_list or str not in by_origin):
        item_type = next(iter(get_args(sequence)), Any)
        return [_shape(item, item_type) for item in _items(value)]
    if Any in by_origin and is_list:
        return _shape(value, list)
    if isinstance(value, Typed):
        value = _scalar(value, set(by_origin))
    if isinstance(value, bool) and by_origin.keys() & {int, float} and bool not in by_origin:
        raise BadValue(f"is not valid: expected {describe(annotation)}.")
    return value


def _items(value: Any) -> list[Any]:
    if isinstance(value, Typed):
        return _split(value)
    return value if isinstance(value, list) else [value]


def _shape_mapping(mapping: Mapping[str, Any], model: type[BaseModel] | None, dict_type: Any) -> dict[str, Any]:
    if model is None:
        item_type = (get_args(dict_type) or (str, Any))[1]
        return {str(key): _shape(item, item_type) for key, item in mapping.items()}
    shaped = {}
    for key, item in mapping.items():
        if key not in model.model_fields:
            raise BadValue(f"has the unknown key {key!r}. {suggest(str(key), model.model_fields)}")
        try:
            shaped[str(key)] = read(item, model.model_fields[key])
        except BadValue as problem:
            raise BadValue(f"has a {key} that {problem}") from None
    for key, field in model.model_fields.items():
        if field.is_required() and key not in shaped:
            raise BadValue(f"lacks the key {key!r}.")
    return shaped


def _scalar(text: Typed, allowed: set[Any]) -> Any:
    if allowed & {int, float, Any} and NUMBER.match(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if allowed & {bool, Any} and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if types.NoneType in allowed and not allowed & {str, SecretStr} and text.lower() in ("none", ""):
        return None
    return str(text)


def _is_bracketed(value: Any) -> bool:
    return isinstance(value, Typed) and value.startswith("[") and value.endswith("]") and len(_cut(value)) == 1


def _split(text: Typed) -> list[str]:
    """The items of `[a, b]` or `a,b`. An item in quotes is exactly its text."""
    pieces = _cut(text[1:-1] if _is_bracketed(text) else text)
    return [yaml_text.load(piece, "--cfg") if _QUOTED.fullmatch(piece) else Typed(piece) for piece in pieces if piece]


def _cut(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    pieces = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        depth = max(0, depth + _NESTING.get(token, 0))
        if token == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces]


def _explain(error: ValidationError, value: Any, annotation: Any) -> str:
    options = alternatives(annotation)
    for problem in error.errors():
        if problem["type"] == "missing":
            return "has too few items."
        if problem["type"] == "value_error":
            return f"{problem['msg'].removeprefix('Value error, ')}."
        if not problem["type"].endswith(("_type", "_parsing", "literal_error", "from_float")):
            return f"is not valid: {problem['msg'].replace('Input', 'it')}."
    choices = [str(choice) for option in options if get_origin(option) is Literal for choice in get_args(option)]
    hint = did_you_mean(value, choices) if isinstance(value, str) else ""
    if str in options and isinstance(value, list | dict):
        hint = "Put text that starts with a bracket in quotes."
    return f"is not valid: expected {describe(annotation)}. {hint}".strip()
