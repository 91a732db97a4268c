"""Adds today's public names, signatures, flags and config nodes to tests/promises/public.txt. It removes none."""

import argparse
import inspect
import json
from collections.abc import Iterator
from typing import Any

from reference import ROOT, SECTIONS, built_in, default_of

import tunerhub
from tunerhub import registry, testing
from tunerhub.cli.arguments import _parser
from tunerhub.commands.train import Training
from tunerhub.compat.modelscope.flags import FLAGS
from tunerhub.forward.scorer import Scores
from tunerhub.metrics.base import Answer, Evaluation
from tunerhub.runs.state import Update

PINNED = ROOT / "tests" / "promises" / "public.txt"
# What public functions return, and hand to a plugin's methods.
HANDED_OUT = (Training, Update, Answer, Evaluation, Scores)
# The rest of a Run is its wiring.
OF_A_RUN = {"step", "total_steps", "status", "work_dir", "settings", "update", "metrics", "error", "is_main", "model"}
OF_A_RUN |= {"tokenizer", "answer", "evaluate", "stop", "save_checkpoint"}


def facts() -> set[str]:
    """One line each, so that a compatible change only adds lines."""
    return {*_names(), *_flags(), *_nodes()}


def _names() -> Iterator[str]:
    public = {f"{one.__name__}.{name}": getattr(one, name) for one in (tunerhub, testing) for name in one.__all__}
    for name, value in (public | {one.__name__: one for one in HANDED_OUT}).items():
        yield name
        if inspect.isfunction(value) or value in (tunerhub.Example, tunerhub.Layout):
            yield from _signature(name, value)
        if inspect.isclass(value):
            own = [parent for parent in value.__mro__ if parent.__module__.startswith("tunerhub")]
            members = {
                key for parent in own for key in (*vars(parent), *inspect.get_annotations(parent)) if key[0] != "_"
            }
            for key in members & OF_A_RUN if value is tunerhub.Run else members:
                yield f"{name}.{key}"
                if inspect.isfunction(member := getattr(value, key, None)) or inspect.ismethod(member):
                    yield from _signature(f"{name}.{key}", member)


def _signature(name: str, function: Any) -> Iterator[str]:
    """A new argument without a default changes the line of those that are required."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    required = [one.replace(annotation=one.empty) for one in parameters if one.default is one.empty]
    yield f"{name}({', '.join(map(str, required))})"
    for at, one in enumerate(parameters):
        if one.default is not one.empty:
            place = "keyword" if one.kind is one.KEYWORD_ONLY else f"argument {at}"
            yield f"{name}: {place} {one.name}={one.default!r}"


def _flags() -> Iterator[str]:
    [commands] = [one for one in _parser()._actions if isinstance(one, argparse._SubParsersAction)]
    for name, command in commands.choices.items():
        for action in command._actions:
            for flag in action.option_strings or [action.metavar]:
                count = 1 if action.nargs is None else action.nargs
                yield f"$ {name} {flag}: takes {count}{', required' * action.required}"
    yield from (f"$ train --{flag}, as ModelScope's" for flag in FLAGS)


def _nodes() -> Iterator[str]:
    options = {title.replace("`", ""): one for title, one in SECTIONS.items()}
    options |= {f"{kind} {name}": one.Options for kind in registry.BUILT_IN for name, one in built_in(kind).items()}
    for where, fields in options.items():
        yield f"[{where}]"
        yield from (f"[{where}] {key} = {json.dumps(default_of(field))}" for key, field in fields.model_fields.items())


def pinned() -> set[str]:
    return set(PINNED.read_text("utf-8").splitlines()) if PINNED.exists() else set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | facts())), "utf-8")
