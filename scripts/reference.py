"""Writes docs/options.md, configs/schema.json and the tables of docs/swift.md from the code. `make docs` runs it."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import swift_flags
from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from tunerhub import registry
from tunerhub.component import Mark
from tunerhub.config import values
from tunerhub.config.schema import (
    DatasetOptions,
    ModelOptions,
    Settings,
    Slot,
    Slots,
    Source,
    TrainOptions,
    WarmupCurve,
)

ROOT = Path(__file__).parent.parent
SECTIONS = {
    "The top level": Settings,
    "`model`": ModelOptions,
    "`dataset`": DatasetOptions,
    "An entry of `dataset.train` or `dataset.val`": Source,
    "`train`": TrainOptions,
    "`train.warmup_curve`": WarmupCurve,
}
INTRODUCTION = """# Options

Every node and every built-in component. `make docs` generates this page, and `configs/schema.json` for editors.
R marks what may change when a run resumes, as a hook's options always may, and B what a model's bundled file may set.
"""
Schema = dict[str, Any]


def built_in(kind: str) -> dict[str, Any]:
    return {name: registry.resolve(kind, name) for name in registry.BUILT_IN[kind]}


def slot_of(field: FieldInfo) -> Slot | Slots | None:
    return next((mark for mark in field.metadata if isinstance(mark, Slot | Slots)), None)


def default_of(field: FieldInfo) -> Any:
    if slot := slot_of(field):
        return slot.default if isinstance(slot, Slot) else list(slot.defaults)
    return to_jsonable_python(values.default(field))


def is_section(field: FieldInfo) -> bool:
    return isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)


def page() -> str:
    parts = [INTRODUCTION]
    for title, options in SECTIONS.items():
        parts += [f"## {title}\n", table(options.model_fields)]
    for kind in list(registry.BUILT_IN)[1:]:  # A model family has the options of `model`.
        parts.append(f"## Kind `{kind}`\n")
        shown: dict[str, dict[str, FieldInfo]] = {}
        for name, component in built_in(kind).items():
            fields = component.Options.model_fields
            like = max(
                (one for one in shown if _has_all(fields, shown[one])), key=lambda one: len(shown[one]), default=""
            )
            own = {key: field for key, field in fields.items() if key not in shown.get(like, ())}
            inherited = f" It has the options of `{like}`{', and these' * bool(own)}." * bool(like)
            parts += [f"### `{name}`\n", f"{_one_line(component.__doc__)}{inherited}\n", *[table(own)] * bool(own)]
            shown[name] = fields
    return "\n".join(parts)


def _has_all(fields: dict[str, FieldInfo], others: dict[str, FieldInfo]) -> bool:
    return len(others) > 1 and all(repr(fields.get(key)) == repr(field) for key, field in others.items())


def table(fields: dict[str, FieldInfo]) -> str:
    def rows() -> Iterator[tuple[str, ...]]:
        for name, field in fields.items():
            slot = slot_of(field)
            marks = "R" * (Mark.ON_RESUME in field.metadata) + "B" * (Mark.IN_BUNDLE in field.metadata)
            kind = f"[{slot.kind}](#kind-{slot.kind})" if slot else values.describe(field.annotation)
            value = slot.default if slot else default_of(field)
            default = "required" if field.is_required() and not slot else f"`{json.dumps(value)}`"
            if not is_section(field):
                yield f"`{name}`", default, kind, marks, _one_line(field.description)

    lines = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows())
    return "| Option | Default | Value | | Meaning |\n|---|---|---|---|---|\n" + "".join(lines)


def _one_line(text: str | None) -> str:
    return " ".join(inspect.cleandoc(text or "").split())


class SchemaWriter:
    """Holds the definitions that several places refer to."""

    def __init__(self) -> None:
        self.definitions: Schema = {"reference": {"type": "string", "pattern": r"\$\{"}}

    def whole(self) -> Schema:
        about = "A tunerhub config in tunerhub's own spellings. ModelScope's are valid too, but not listed here."
        root = {"$schema": "https://json-schema.org/draft/2020-12/schema", "description": about}
        return root | self.section(Settings) | {"$defs": self.definitions}

    def section(self, options: type[BaseModel], **others: Schema) -> Schema:
        known = others | {name: self.field(field) for name, field in options.model_fields.items()}
        return {"type": "object", "properties": known, "additionalProperties": False}

    def field(self, field: FieldInfo) -> Schema:
        about = {"description": _one_line(field.description)}
        if is_section(field):
            return self.section(field.annotation)
        if slot := slot_of(field):
            return about | (self.one(slot) if isinstance(slot, Slot) else self.several(slot.kind))
        own = TypeAdapter(Annotated[field.annotation, None, *field.metadata]).json_schema()
        self.definitions |= own.pop("$defs", {})
        alone = [own["items"]] if "items" in own else []  # A list of one may be written as the item.
        return about | {"default": default_of(field), "anyOf": [own, *alone, {"$ref": "#/$defs/reference"}]}

    def component(self, kind: str, name: str) -> Schema:
        if (key := f"{kind}.{name}") not in self.definitions:
            self.definitions[key] = {}  # A preprocessor's plugins are preprocessors too.
            component = registry.resolve(kind, name)
            own = self.section(component.Options, type={"type": "string", "examples": list(built_in(kind))})
            self.definitions[key] = own | {
                "type": ["object", "string", "null"],
                "description": _one_line(component.__doc__),
            }
        return {"$ref": f"#/$defs/{key}"}

    def one(self, slot: Slot) -> Schema:
        """Without a type, a node's options depend on the other layers. A plugin's are unknown here."""
        named = {"type": {"type": "string", "examples": list(built_in(slot.kind))}}
        cases = [
            {
                "if": {"properties": {"type": {"const": name}}, "required": ["type"]},
                "then": self.component(slot.kind, name),
            }
            for name in built_in(slot.kind)
        ]
        return {"type": ["object", "string"], "properties": named, "allOf": cases}

    def several(self, kind: str) -> Schema:
        keyed = {
            name: {"if": {"not": {"required": ["type"]}}, "then": self.component(kind, name)} for name in built_in(kind)
        }
        return {"type": "object", "properties": keyed}


def spelt(value: Any, indent: str = "") -> str:
    """JSON with a line for each option."""
    if not isinstance(value, dict) or "anyOf" in value or len(json.dumps(value)) < 120:
        return json.dumps(value, ensure_ascii=False)
    inside = ",\n".join(f"{indent} {json.dumps(key)}: {spelt(item, indent + ' ')}" for key, item in value.items())
    return f"{{\n{inside}\n{indent}}}"


def files() -> dict[Path, str]:
    schema = spelt(SchemaWriter().whole()) + "\n"
    swift = ROOT / "docs" / "swift.md"
    return {
        ROOT / "docs" / "options.md": page(),
        ROOT / "configs" / "schema.json": schema,
        swift: swift_flags.completed(swift.read_text("utf-8")),
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, "utf-8")
