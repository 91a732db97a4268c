"""A reward for JSON that fits a schema."""

import json
import math
import warnings
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import jsonschema
import referencing.jsonschema
from pydantic import AfterValidator
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from tunerhub.component import Mark, MaybePath
from tunerhub.errors import UserError, did_you_mean
from tunerhub.rewards.base import Completion
from tunerhub.rewards.matching import Extracting, last_match
from tunerhub.textfile import read_json_object

Schema = dict[str, Any]
_LATEST = jsonschema.Draft202012Validator


def _validator(given: Schema | str) -> Any:
    """Raises `ValueError` with the end of a sentence about the schema."""
    schema = _read(given) if isinstance(given, str) else given
    draft = jsonschema.validators.validator_for(schema, _LATEST) if isinstance(schema.get("$schema"), str) else _LATEST
    try:
        draft.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"is not a JSON schema: at {error.json_path}, {error.message}") from None
    if schema and schema.keys().isdisjoint(draft.VALIDATORS):
        raise ValueError("has no keyword such as type or properties, so any JSON would fit it")
    resource = Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    _check_parts(resource, Registry().resolver_with_root(resource), list(draft.VALIDATORS))
    exact = jsonschema.validators.extend(draft, {"pattern": _pattern, "multipleOf": _multiple_of})
    # The default registry would fetch what it lacks. And with $schema, a reference to the root would undo `extend`.
    return exact({key: value for key, value in schema.items() if key != "$schema"}, registry=Registry())


def _read(file: str) -> Schema:
    path = Path(file).expanduser()
    if file.lstrip().startswith("{"):
        raise ValueError("is text, which names a file. Write the schema without quotes around it")
    if not path.is_file():
        raise ValueError("is neither a mapping nor a file")
    try:
        return read_json_object(path, strict=True)
    except UserError as error:
        raise ValueError(f"can't be read: {str(error).rstrip('.')}") from None


def _check_parts(part: Resource[Any], resolver: Any, keywords: list[str]) -> None:
    """A validator ignores a misspelt keyword, and finds a broken reference only when a sample leads there."""
    resolver = resolver.in_subresource(part)
    for key, value in part.contents.items() if isinstance(part.contents, dict) else ():
        is_known = key in (*keywords, "$defs", "minContains", "maxContains") or key.startswith("x-")
        if not is_known and did_you_mean(key, keywords):
            raise ValueError(f"has the unknown keyword {key!r} ({did_you_mean(key, keywords)})")
        if key in ("$ref", "$dynamicRef"):
            try:
                resolver.lookup(value)
            except Unresolvable:
                raise ValueError(f"refers to {value!r}, which is not in it. Nothing is fetched") from None
    for inner in part.subresources():
        _check_parts(inner, resolver, keywords)


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> list[Exception]:
    """With a limit on its time, which Python's `re` lacks."""
    is_bad = isinstance(value, str) and last_match(f"(?-s:{pattern})", value) is None
    return [jsonschema.ValidationError(pattern)] if is_bad else []


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> list[Exception]:
    """In floats, 19.99 is no multiple of 0.01."""
    is_bad = validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step))
    return [jsonschema.ValidationError(str(step))] if is_bad else []


def _valid_schema(schema: Schema | str | None) -> Schema | str | None:
    if schema is not None:
        _validator(schema)
    return schema


def _finite(text: str) -> float:
    """Python reads NaN and Infinity, which JSON doesn't have."""
    if not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text)


class Json(Extracting):
    """1 if the reply is one JSON value that fits the schema, with no code fence or other text, and else 0."""

    with warnings.catch_warnings(action="ignore"):  # pydantic's models have a deprecated method `schema`.

        class Options(Extracting.Options):
            schema: Annotated[Schema | str | None, Mark.VERBATIM, MaybePath(), AfterValidator(_valid_schema)] = None  # type: ignore[assignment]
            """A JSON schema, or the file of one. It may refer only to its own parts."""

    options: Options

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self._validator = _validator(self.options.schema or {})

    def score(self, samples: Sequence[Completion]) -> list[float]:
        return [float(self._fits(self.extracted(sample.reply) or "")) for sample in samples]

    def _fits(self, text: str) -> bool:
        try:
            return self._validator.is_valid(json.loads(text, parse_constant=_finite, parse_float=_finite))
        except (ValueError, RecursionError):
            return False
