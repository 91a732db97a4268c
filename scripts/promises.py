"""Adds today's flags and config nodes to tests/promises/public.txt. It removes none."""

import argparse
import json
from collections.abc import Iterator

from reference import ROOT, SECTIONS, built_in, default_of

from tunerhub import registry
from tunerhub.cli.arguments import _parser
from tunerhub.compat.modelscope.flags import FLAGS

PINNED = ROOT / "tests" / "promises" / "public.txt"


def facts() -> set[str]:
    """One line each, so that a compatible change only adds lines."""
    return {*_flags(), *_nodes()}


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
