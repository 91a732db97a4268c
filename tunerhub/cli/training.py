"""`tunerhub train` and `tunerhub config`."""

import json
import signal
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from rich.text import Text

from tunerhub import quickstart
from tunerhub.build.facts import Objects
from tunerhub.build.implied import completed, user_layers
from tunerhub.build.job import configure
from tunerhub.build.peek import peek
from tunerhub.cli.arguments import planned_ranks
from tunerhub.cli.flags import data_entries
from tunerhub.cli.output import columns, stdout
from tunerhub.cli.report import closing
from tunerhub.commands.train import run_layers
from tunerhub.compat.modelscope.translation import from_flag
from tunerhub.config import layers
from tunerhub.config.layers import Layer, Trust
from tunerhub.console import printable
from tunerhub.distributed import ranks
from tunerhub.errors import Stopped
from tunerhub.models.quiet import quiet_libraries

_SHORTHANDS = {
    "model": "model.name",
    "base": "model.base",
    "data": "dataset.train",
    "val_data": "dataset.val",
    "work_dir": "train.work_dir",
}


def layers_from(arguments: Namespace) -> list[Layer]:
    flags = []
    for flag, node in _SHORTHANDS.items():
        value = getattr(arguments, flag)
        if isinstance(value, list):
            value = data_entries(value)
        if value is not None:
            flags.append(layers.from_python(f"--{flag.replace('_', '-')}", {node: value}, Trust.LITERAL))
    flags += [from_flag(flag, value) for flag, value in arguments.modelscope]
    return user_layers(arguments.files, *flags, layers.from_command_line(arguments.cfg or ()))


def _stop_unless_explaining(number: int, frame: object) -> None:
    """A launcher ends all ranks once one has left. The watchdog limits how long this one may still take."""
    if not ranks.owes_reason():
        raise Stopped(number)


def train(arguments: Namespace) -> None:
    signal.signal(signal.SIGTERM, _stop_unless_explaining)
    with ranks.together():
        given = arguments.job() if arguments.job else layers_from(arguments)
        result, answers = run_layers(given, Objects(), arguments.resume)
    if not ranks.is_main():
        return
    closing(result)
    if answers:
        stdout.print()
        for label, text in zip(("unseen prompt", "before", "after"), (quickstart.PROMPT, *answers), strict=True):
            stdout.print(Text.assemble((f"{label}: ".rjust(15), "bold"), printable(" ".join(text.split()))))


def config(arguments: Namespace) -> None:
    # A plugin may print when it is imported.
    with redirect_stdout(sys.stderr), quiet_libraries():
        asked = completed(peek(layers_from(arguments), planned_ranks(arguments)), arguments.resume, must_be_whole=False)
        root = configure(asked, resume=arguments.resume, must_find=False).config
    if arguments.json:
        print(json.dumps(root.as_dict(), indent=2))
        return
    rows = [(entry.node, json.dumps(entry.shown(), ensure_ascii=False), entry.layer.label) for entry in root.entries()]
    columns(rows, ("cyan", "", "dim"), widest=48)
