"""`tunerhub eval`, `tunerhub chat` and `tunerhub export`."""

import json
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from tunerhub import console, disk
from tunerhub.cli.flags import data_entries, given_layers
from tunerhub.cli.output import columns, stdout
from tunerhub.commands import evaluate as evaluating
from tunerhub.commands import export as exporting
from tunerhub.commands.chat import ChatSession, read_tools_file
from tunerhub.console import printable
from tunerhub.errors import UserError
from tunerhub.generation.samples import Decoding
from tunerhub.metrics.base import Evaluation
from tunerhub.runs.folder import finite
from tunerhub.runs.report.history import verdict


def evaluate(arguments: Namespace) -> None:
    file = Path(arguments.predictions).expanduser() if arguments.predictions else None
    if file and (os.path.lexists(file) or not (file.parent.is_dir() and os.access(file.parent, os.W_OK))):
        raise UserError(f"--predictions {file} must be a new file in a folder that can be written to.")
    request = evaluating.Request(
        arguments.model,
        data=data_entries(arguments.data or ()),
        metrics=[name for given in arguments.metrics or () for name in given.split(",") if name],
        baseline=arguments.baseline,
        base=arguments.base,
        generates=bool(file),
        max_new_tokens=arguments.max_new_tokens,
    )
    with redirect_stdout(sys.stderr):  # A plugin may print.
        result = evaluating.evaluate(request, given_layers(arguments, {}))
    if file:
        disk.write_new(file, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in _predictions(result)))
        console.say(f"the answers are in {file}")
    by_label = _by_label(result.model.evaluation)
    if arguments.json:
        baseline = result.baseline and {"model": result.baseline.name, "metrics": finite(result.baseline.metrics)}
        shown = {"model": result.model.name, "examples": len(result.examples), "metrics": finite(result.model.metrics)}
        shown |= {"labels": by_label} if by_label else {}
        print(json.dumps(shown | {"trained_examples": result.trained, "baseline": baseline}, indent=2))
    else:
        _show_metrics(result)
        _show_labels(by_label)


def _by_label(evaluation: Evaluation) -> dict[str, dict[str, float]]:
    if not evaluation.labels or evaluation.labels.problem == "regression":
        return {}
    from tunerhub.metrics.classification import Predictions  # scikit-learn takes a while to import.

    return {name: scores._asdict() for name, scores in Predictions.of(evaluation).by_label().items()}


def _show_labels(by_label: dict[str, dict[str, float]]) -> None:
    if not by_label:
        return
    rows = [("label", "precision", "recall", "f1", "examples")]
    for name, scores in by_label.items():
        precision, recall, f1, support = scores.values()
        rows.append((name, f"{precision:.4f}", f"{recall:.4f}", f"{f1:.4f}", f"{support:,}"))
    stdout.print()
    columns(rows, ("cyan", "", "", "bold", "dim"))


def _show_metrics(result: evaluating.Comparison) -> None:
    beside = f", and {result.baseline.name}" if result.baseline else ""
    stdout.print(printable(f"{result.model.name} on {len(result.examples):,} examples{beside}"))
    if result.trained:
        stdout.print(f"the run trained on {result.trained:,} of them, so this says nothing of new rows")
    if not result.baseline:
        columns([(name, f"{value:.4f}") for name, value in result.model.metrics.items()], ("cyan", "bold"))
        return
    if result.trained is None:
        stdout.print("nothing shows that it didn't train on them, so there is no verdict")
    rows = [("", "baseline", "tuned", "")]
    for name, value in result.model.metrics.items():
        before = round(result.baseline.metrics[name], 4)  # The verdict goes by the digits that are shown.
        after = round(value, 4)
        judged = verdict(before, after, result.higher_is_better[name]) if result.trained == 0 else ""
        rows.append((name, f"{before:.4f}", f"{after:.4f}", judged))
    columns(rows, ("cyan", "", "bold", "dim"))


def _predictions(result: evaluating.Comparison) -> Iterator[dict[str, Any]]:
    baseline_answers = _answers(result.baseline.evaluation, result.tokenizer) if result.baseline else ()
    untuned = {answer["example"]: answer["prediction"] for answer in baseline_answers}
    for answer in _answers(result.model.evaluation, result.tokenizer):
        row = {"row": printable(str(result.examples.place(answer["example"])))} | answer
        shown = result.examples[answer["example"]].sequences[0].images
        if shown:
            row["images"] = [image.path for image in shown]
        if result.baseline:
            row["baseline"] = untuned.get(answer["example"])
        yield row


def _answers(evaluation: Evaluation, tokenizer: Any) -> Iterator[dict[str, Any]]:
    if evaluation.labels is None:
        return (answer._asdict() for answer in evaluation.answers)
    from tunerhub.metrics.mistakes import beside_labels

    return beside_labels(evaluation, tokenizer)


def chat(arguments: Namespace) -> None:
    if arguments.top_p != 1 and not arguments.temperature:
        raise UserError("--top-p is for sampling. Set --temperature too.")
    decoding = Decoding(arguments.max_new_tokens, arguments.temperature, arguments.top_p)
    tools = read_tools_file(Path(arguments.tools).expanduser()) if arguments.tools is not None else ()
    with redirect_stdout(sys.stderr):
        given = given_layers(arguments, {"model.base": arguments.base, "preprocessor.system": arguments.system})
        conversation = ChatSession(arguments.model, given, decoding, arguments.seed, tools, arguments.image or ())
    if arguments.prompt is not None:
        _turn(conversation, arguments.prompt)
        return
    for line in _typed_lines(conversation):
        is_turn = line.strip() or conversation.open_calls  # A tool may return nothing.
        if line.strip() == "/exit":
            return
        if line.strip() == "/reset":
            conversation.reset()
        elif line.startswith("/image "):
            _attach(conversation, line.removeprefix("/image ").strip())
        elif is_turn and not sys.stdin.isatty():
            _turn(conversation, line)
        elif is_turn:
            try:
                _turn(conversation, line)
            except KeyboardInterrupt:
                print()
            except UserError as error:
                console.error(f"{error} /reset starts a new conversation.")


def _attach(conversation: ChatSession, typed: str) -> None:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    image = typed
    if not os.path.lexists(typed):
        with suppress(ValueError):
            [image] = shlex.split(typed, posix=os.name != "nt")
    try:
        conversation.attach(image.strip('"'))
    except UserError as error:
        if not sys.stdin.isatty():
            raise
        console.error(str(error))


def _typed_lines(conversation: ChatSession) -> Iterator[str]:
    """On a terminal, a backslash at the end of a line continues it."""
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` its editing keys)
    console.say("/reset starts over, /exit or Ctrl-D leaves, Ctrl-C drops an answer, and a final \\ continues a line.")
    if conversation.preprocessor.processor:
        console.say("/image FILE adds an image to your next question.")
    with suppress(EOFError):
        while True:
            calls = conversation.open_calls
            text = input(printable(f"result of {calls[0]['function']['name']}> ") if calls else "\n> ")
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input('  ')}"
            yield text


def _turn(conversation: ChatSession, text: str) -> None:
    def show(piece: str) -> None:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)

    if conversation.ask(text, show) is None:
        return
    print(flush=True)
    for remark in conversation.remarks:
        console.note(f"{remark}.")


def export(arguments: Namespace) -> None:
    flags = ("format", "merge", "dtype", "quantize", "push", "public", "overwrite", "tolerance")
    options = {key: getattr(arguments, key) for key in flags}
    request = exporting.Request(arguments.model, Path(arguments.to).expanduser(), **options)
    with redirect_stdout(sys.stderr):
        result = exporting.export(request, given_layers(arguments, {"model.base": arguments.base}))
    stdout.print(printable(f"wrote {result.what} to {request.to}"))
    stdout.print(result.check)
    if request.push:
        stdout.print(printable(f"uploaded it to {request.push}, which is {'public' if request.public else 'private'}"))
