"""`tunerhub swift`: an ms-swift command line, run as the command of ours that does the same job."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from tunerhub import console, disk
from tunerhub.cli import dispatch
from tunerhub.cli.arguments import parse, planned_ranks
from tunerhub.compat.swift import advice, command_line, model, spelling, training, using
from tunerhub.compat.swift.command_line import CommandLine
from tunerhub.compat.swift.flags import Flags, Nodes
from tunerhub.compat.swift.table import TRAINING
from tunerhub.config import layers
from tunerhub.config.layers import Layer, Trust
from tunerhub.distributed import launchers
from tunerhub.errors import UserError


def swift(arguments: Namespace) -> None:
    if {"-h", "--help"} & set(arguments.words):
        arguments.parser.print_help()
        return
    line = command_line.parse([*arguments.words, *(["--print"] if arguments.print else [])])
    for name, value in line.environment.items():
        os.environ.setdefault(name, value)
    flags = Flags(arguments.command, line.words)
    os.environ.update(model.secrets(flags))
    try:
        if flags.command in TRAINING:
            _train(line, flags, ["swift", flags.command, *arguments.words])
        else:
            _use(line, flags)
    except UserError as error:
        raise UserError(advice.with_its_flags(str(error), flags.command)) from error


def _train(line: CommandLine, flags: Flags, argv: list[str]) -> None:
    train = parse(["train"])
    ranks = planned_ranks(train) if train.launch else launchers.planned_size()
    if ranks is None:
        raise UserError("NPROC_PER_NODE and NNODES must be numbers here, since the batch size counts the processes.")
    nodes = training.job(flags, ranks)
    output = training.OutputFolder(flags)
    notes = flags.close()
    if line.prints:
        _say(notes)
        _print_job(line, nodes | {"train.work_dir": str(output.choose())}, train.launch, bool(output.resumed))
        return
    # With a launcher, each rank comes here again.
    vars(train).update(for_ranks=argv, job=partial(_layers, line, nodes, output, notes), resume=bool(output.resumed))
    dispatch(train)


def _layers(line: CommandLine, nodes: Nodes, output: training.OutputFolder, notes: list[str]) -> list[Layer]:
    """All ranks call this together, and get one folder. After a launcher's restart, that is the one that they had."""
    from tunerhub.distributed import ranks
    from tunerhub.runs import restarts
    from tunerhub.runs.folder import RunFolder

    _say(notes)
    newest, chosen = ranks.on_main(lambda: (output.newest(), output.choose()))
    folder = newest if newest and not output.resumed and restarts.is_restart(RunFolder(newest)) else chosen
    job = layers.from_python("ms-swift's flags", nodes | {"train.work_dir": folder}, Trust.LITERAL)
    return [job, layers.from_command_line(line.cfg)]


def _print_job(line: CommandLine, nodes: Nodes, launch: list[str], resumes: bool) -> None:
    """What no config can hold is in a comment."""
    if line.cfg:
        raise UserError("--print writes only what the flags say. Leave --cfg out, and give it to `tunerhub train`.")
    words = ["tunerhub", "train", "FILE", *launch, *(["--resume"] if resumes else [])]
    comments = f"# Run it with: {console.command_line(*words)}\n"
    if line.environment:
        comments += f"# The variables of ENV are not in it: {', '.join(map(repr, line.environment))}\n"
    sys.stdout.buffer.write((comments + spelling.as_yaml(nodes)).encode())  # A config is UTF-8 in any locale.


def _use(line: CommandLine, flags: Flags) -> None:
    command = using.command(flags)
    _say(flags.close())
    argv = [*command.argv(), *line.cfg]
    if line.prints:
        print(console.command_line("tunerhub", *argv))
        return
    os.environ.update(command.secrets)
    with _folder_for(command.results) if command.results else nullcontext():
        dispatch(parse(argv))


@contextmanager
def _folder_for(file: Path) -> Iterator[None]:
    """Folders that are made here go again if they stay empty."""
    made = [folder for folder in file.parents if not os.path.lexists(folder)]
    with disk.writing(file.parent):
        file.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def _say(notes: list[str]) -> None:
    for note in notes:
        console.note(note)
