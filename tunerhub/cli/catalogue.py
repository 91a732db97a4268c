"""`tunerhub list` and `tunerhub explain`."""

import inspect
import json
from argparse import Namespace

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from rich.text import Text

from tunerhub import registry
from tunerhub.cli.output import columns, stdout
from tunerhub.component import Mark
from tunerhub.config import values
from tunerhub.config.schema import Settings, Slot, Slots


def list_names(arguments: Namespace) -> None:
    kinds = [arguments.kind] if arguments.kind else list(registry.NOUNS)
    if arguments.json:
        listing = {kind: [{"name": name, "package": package} for name, package in _packages(kind)] for kind in kinds}
        print(json.dumps(listing, indent=2))
    else:
        columns([(kind, name, package) for kind in kinds for name, package in _packages(kind)], ("dim", "bold", ""))


def explain(arguments: Namespace) -> None:
    registry.check_kind(arguments.kind)
    component = registry.resolve(arguments.kind, _meaning(arguments.kind, arguments.name))
    stdout.print(Text.assemble((arguments.name, "bold"), ": ", inspect.cleandoc(component.__doc__ or "")))
    if arguments.kind == "hooks" and not hasattr(component, "phase"):
        stdout.print("It stands under train.hooks, but hears no events: it names the run's one engine.")
    for name, field in component.Options.model_fields.items():
        default, kind = _default_and_kind(field)
        shown = "required" if field.is_required() else f"= {json.dumps(to_jsonable_python(default, fallback=str))}"
        resumes = Mark.ON_RESUME in field.metadata or arguments.kind == "hooks"
        facts = kind + ("; may change on resume" if resumes else "")
        stdout.print(Text.assemble("\n  ", (name, "bold cyan"), f" {shown}  ", (f"({facts})", "dim")))
        if field.description:
            stdout.print(f"      {' '.join(field.description.split())}")
    if not component.Options.model_fields:
        stdout.print("\n  It has no options.")


def _default_and_kind(field: FieldInfo) -> tuple[object, str]:
    for mark in field.metadata:
        if isinstance(mark, Slot):
            return mark.default, f"one of `tunerhub list {mark.kind}`"
        if isinstance(mark, Slots):
            return mark.default, f"any of `tunerhub list {mark.kind}`, each under a key"
    return values.default(field), values.describe(field.annotation)


def _meaning(kind: str, name: str) -> str:
    """`auto` may be no component itself, and stand for a default one."""
    for field in Settings.model_fields.values():
        for mark in field.metadata:
            if isinstance(mark, Slot) and mark.kind == kind and mark.auto and name == "auto":
                return mark.auto
    return name


def _packages(kind: str) -> list[tuple[str, str]]:
    return list(dict.fromkeys((claim.name, claim.package) for claim in registry.claims(kind)))
