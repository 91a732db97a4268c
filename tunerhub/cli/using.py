"""`tunerhub eval`, `tunerhub chat` and `tunerhub export`."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from tunerhub import console, disk
from tunerhub.cli.output import columns, stdout
from tunerhub.commands import evaluate as evaluating
from tunerhub.commands import export as exporting
from tunerhub.commands.chat import Conversation
from tunerhub.config import layers
from tunerhub.config.layers import Layer, Trust
from tunerhub.console import printable
from tunerhub.errors import UserError
from tunerhub.generation.generate import Decoding
from tunerhub.runs.folder import finite
from tunerhub.runs.report.history import verdict
from tunerhub.training.evaluation import metric


def _layers(arguments: Namespace, **flags: str) -> list[Layer]:
    given = {node: value for flag, node in flags.items() if (value := getattr(arguments, flag)) is not None}
    return [layers.from_python("a flag", given, Trust.LITERAL), layers.from_command_line(arguments.cfg or ())]


def evaluate(arguments: Namespace) -> None:
    saved = Path(arguments.predictions).expanduser() if arguments.predictions else None
    if saved and (os.path.lexists(saved) or not (saved.parent.is_dir() and os.access(saved.parent, os.W_OK))):
        raise UserError(f"--predictions {saved} must be a new file in a folder that can be written to.")
    names = [name for given in arguments.metrics or () for name in given.split(",") if name]
    options = (arguments.baseline, arguments.base, bool(saved), arguments.max_new_tokens)
    with redirect_stdout(sys.stderr):  # A plugin may print.
        request = evaluating.Request(arguments.model, arguments.data or (), names, *options)
        result = evaluating.evaluate(request, _layers(arguments))
    if saved:
        disk.write_new(saved, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in _predictions(result)))
        console.say(f"the answers are in {saved}")
    own, other = result.model, result.baseline
    if arguments.json:
        baseline = other and {"model": other.name, "metrics": finite(other.metrics)}
        counted = {"model": own.name, "examples": len(result.examples), "metrics": finite(own.metrics)}
        print(json.dumps(counted | {"trained_examples": result.trained, "baseline": baseline}, indent=2))
        return
    stdout.print(
        printable(f"{own.name} on {len(result.examples):,} examples" + (f", and {other.name}" if other else ""))
    )
    is_held_out = result.trained == 0
    if result.trained:
        stdout.print(f"the run trained on {result.trained:,} of them, so this says nothing of new rows")
    elif other and not is_held_out:
        stdout.print("nothing shows that it didn't train on them, so there is no verdict")
    if other:
        rows = [(name, f"{other.metrics[name]:.4f}", f"{value:.4f}") for name, value in own.metrics.items()]
        verdicts = [verdict(float(row[1]), float(row[2]), metric(row[0]).higher_is_better) for row in rows]
        marked = [(*row, said if is_held_out else "") for row, said in zip(rows, verdicts, strict=True)]
        columns([("", "baseline", "tuned", ""), *marked], ("cyan", "", "bold", "dim"))
    else:
        columns([(name, f"{value:.4f}") for name, value in own.metrics.items()], ("cyan", "bold"))


def _predictions(result: evaluating.Comparison) -> Iterator[dict[str, Any]]:
    untuned = {one.example: one.prediction for one in result.baseline.evaluation.answers} if result.baseline else {}
    for answer in result.model.evaluation.answers:
        row = {"row": printable(str(result.examples.place(answer.example)))} | answer._asdict()
        yield row | ({"baseline": untuned.get(answer.example)} if result.baseline else {})


def chat(arguments: Namespace) -> None:
    if arguments.top_p != 1 and not arguments.temperature:
        raise UserError("--top-p is for sampling. Set --temperature too.")
    decoding = Decoding(arguments.max_new_tokens, arguments.temperature, arguments.top_p)
    with redirect_stdout(sys.stderr):
        given = _layers(arguments, base="model.base", system="preprocessor.system")
        conversation = Conversation(arguments.model, given, decoding, arguments.seed)
    if arguments.prompt is not None:
        _turn(conversation, arguments.prompt)
        return
    for line in _typed_lines():
        if line.strip() == "/exit":
            return
        if line.strip() == "/reset":
            conversation.messages = []
        elif line.strip() and not sys.stdin.isatty():
            _turn(conversation, line)
        elif line.strip():
            try:
                _turn(conversation, line)
            except KeyboardInterrupt:
                print()
            except UserError as error:
                console.error(f"{error} /reset starts a new conversation.")


def _typed_lines() -> Iterator[str]:
    """On a terminal, a backslash at the end of a line continues it."""
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` its editing keys)
    console.say("/reset starts over, /exit or Ctrl-D leaves, Ctrl-C drops an answer, and a final \\ continues a line.")
    with suppress(EOFError):
        while True:
            text = input("\n> ")
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input('  ')}"
            yield text


def _turn(conversation: Conversation, text: str) -> None:
    def show(piece: str) -> None:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)

    conversation.ask(text, show)
    print(flush=True)
    for remark in conversation.remarks:
        console.note(f"{remark}.")


def export(arguments: Namespace) -> None:
    options = {key: getattr(arguments, key) for key in ("merge", "dtype", "push", "public", "overwrite", "tolerance")}
    request = exporting.Request(arguments.model, Path(arguments.to).expanduser(), **options)
    with redirect_stdout(sys.stderr):
        result = exporting.export(request, _layers(arguments, base="model.base"))
    stdout.print(printable(f"wrote {result.what} to {request.to}"))
    stdout.print(result.check)
    if request.push:
        stdout.print(printable(f"uploaded it to {request.push}, which is {'public' if request.public else 'private'}"))
