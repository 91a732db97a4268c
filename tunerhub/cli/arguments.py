"""The commands and their flags. argparse, because `--cfg` and `--data` each take any number of values."""

import argparse
from collections.abc import Sequence
from typing import Any

from tunerhub import __version__
from tunerhub.config.modelscope import flags
from tunerhub.errors import UserError, suggest


def parse(argv: Sequence[str]) -> argparse.Namespace:
    root = _parser()
    foreign: list[tuple[str, str]] = []
    try:
        if argv and argv[0] in ("train", "config", "preview"):
            argv, foreign = flags.take(argv)
    except UserError as error:
        root.exit(2, f"error: {error}\n")
    arguments, unknown = root.parse_known_args(argv, argparse.Namespace(modelscope=foreign))
    if unknown:
        known = [f"--{key.replace('_', '-')}" for key in vars(arguments)] + [f"--{key}" for key in flags.FLAGS]
        hint = suggest(unknown[0].partition("=")[0], known)
        root.error(f"unrecognized arguments: {' '.join(unknown)}. {hint if hint.startswith('Did') else ''}".strip())
    return arguments


def _parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="tunerhub", description="Fine-tune language models exactly, with no wasted work.", allow_abbrev=False
    )
    root.add_argument("--version", action="version", version=f"tunerhub {__version__}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    _run_arguments(
        _command(commands, "train", "training:train", "fine-tune a model; with nothing named, the quickstart")
    )

    config = _command(commands, "config", "training:config", "show the merged config, and which layer set each value")
    _run_arguments(config)
    config.add_argument("--json", action="store_true", help="print the merged tree alone")

    preview = _command(
        commands, "preview", "preview:preview", "show the tokens that will be trained, and audit the data"
    )
    _run_arguments(preview)
    preview.add_argument("--rows", type=_count, metavar="N", help="how many examples to show (3; with --json, all)")
    preview.add_argument("--json", action="store_true", help="print each example's input_ids and labels as a line")

    listing = _command(
        commands, "list", "catalogue:list_names", "list the registered names, and the package behind each"
    )
    listing.add_argument("kind", nargs="?", metavar="KIND", help="only this kind, such as tuners")
    listing.add_argument("--json", action="store_true", help="print {kind: [{name, package}]}")

    explain = _command(commands, "explain", "catalogue:explain", "show a component's options")
    explain.add_argument("kind", metavar="KIND", help="such as tuners")
    explain.add_argument("name", metavar="NAME", help="such as lora, or file.py:Class")
    return root


def _command(commands: Any, name: str, handler: str, summary: str) -> argparse.ArgumentParser:
    command = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
    )
    command.set_defaults(handler=handler)
    return command


def _run_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "ModelScope's flags are accepted too; docs/modelscope.md lists them."
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add = command.add_argument
    add("files", nargs="*", metavar="FILE.yaml", help="config files, weakest first (./tunerhub.yaml, if it exists)")
    add("--model", metavar="M", help="a hub id, a model or adapter folder, a run or a checkpoint (model.name)")
    add("--base", metavar="M", help="an adapter's base model, where that has moved (model.base)")
    add("--data", metavar="D", help="training files, folders, globs or hub ids (dataset.train)", **several)
    add("--val-data", metavar="D", help="validation data (dataset.val)", **several)
    add("--work-dir", metavar="DIR", help="the run's folder (train.work_dir)")
    add("--cfg", metavar="NODE=VALUE", help="set config nodes, such as train.lr_scheduler.type=cosine", **several)
    add("--resume", action="store_true", help="go on from the newest checkpoint in the work folder, if there is one")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, but got {text!r}")
    return int(text)
