"""The commands and their flags. argparse, because `--cfg` and `--data` each take any number of values."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from tunerhub import __version__
from tunerhub.compat.modelscope import flags
from tunerhub.compat.swift import table
from tunerhub.distributed import launchers
from tunerhub.errors import UserError, nearest
from tunerhub.export import gguf

_LAUNCH = {
    "nproc-per-node": ("N", "processes on this node: a number, or gpu for one a GPU"),
    "nnodes": ("M", "how many nodes take part"),
    "node-rank": ("R", "this node's number, from 0"),
    "master-addr": ("A", "node 0's address"),
    "master-port": ("P", "a free port there"),
    "max-restarts": ("K", "how often to resume after a failure"),
}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
_TORCHRUN = (
    *("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "local-addr", "monitor-interval", "shutdown-timeout"),
    *("log-dir", "redirects", "tee", "local-ranks-filter", "numa-binding"),
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    root = _parser()
    # DeepSpeed's launcher puts --local_rank before the command.
    words = argv[1:] if argv and re.match("--local[-_]rank=", argv[0]) else argv
    describes_run = bool(words) and words[0] in ("train", "config", "preview", "plan")
    launch_flags: dict[str, Any] = {}
    modelscope_flags: list[tuple[str, str]] = []
    if describes_run:
        launch_flags, argv = _take_launch_flags(words)
        try:
            words, modelscope_flags = flags.take(argv)
        except UserError as error:
            root.exit(2, f"error: {error}\n")
    arguments, unknown = root.parse_known_args(words)
    if unknown:
        command = arguments.parser
        command.error(f"unrecognized arguments: {' '.join(unknown)}. {_hint(unknown[0], command)}")
    if describes_run:
        launch_flags = launchers.with_variables(launch_flags)
    vars(arguments).update(launch_flags, for_ranks=argv, modelscope=modelscope_flags)
    arguments.launch = [_as_flag(key, value) for key, value in launch_flags.items()]
    if launch_flags and words[0] == "train":
        arguments.handler = "launch:launch"
    return arguments


def planned_ranks(arguments: argparse.Namespace) -> int | None:
    """How many ranks the launch flags would start, where they are numbers."""
    counts = [arguments.nproc_per_node or "1", arguments.nnodes or "1"]
    return math.prod(map(int, counts)) if arguments.launch and all(map(str.isdecimal, counts)) else None


def _take_launch_flags(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags for torchrun, and the other words, which each rank gets."""
    parser = argparse.ArgumentParser(prog=f"tunerhub {words[0]}", add_help=False, allow_abbrev=False)
    _launch_arguments(parser)
    parsed, others = parser.parse_known_args(words)
    return {key: value for key, value in vars(parsed).items() if value}, others


def _as_flag(key: str, value: object) -> str:
    flag = f"--{key.replace('_', '-')}"
    return flag if value is True else f"{flag}={value}"


def _hint(word: str, command: argparse.ArgumentParser) -> str:
    """Only a flag that the command's help shows is offered. The dashes that all flags share are no likeness."""
    shown = ["help", *re.findall(r"--([\w-]+)", command.format_usage())]
    typed = word.partition("=")[0].lstrip("-").replace("_", "-")
    meant = nearest(typed, shown) if word.startswith("-") else None
    return f"Did you mean '--{meant}'?" if meant else f"`{command.prog} --help` lists what it takes."


def _parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="tunerhub", description="Fine-tune language models exactly, with no wasted work.", allow_abbrev=False
    )
    root.add_argument("--version", action="version", version=f"tunerhub {__version__}")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    train = _command(commands, "train", "training:train", "fine-tune a model; with nothing named, the quickstart")
    _run_arguments(train)
    train.set_defaults(job=None)  # Another command may put what gives its layers here, in place of the flags'.

    config = _command(commands, "config", "training:config", "show the merged config, and which layer set each value")
    _run_arguments(config)
    config.add_argument("--json", action="store_true", help="print the merged tree alone")

    preview = _command(
        commands, "preview", "preview:preview", "show the tokens that will be trained, and audit the data"
    )
    _run_arguments(preview)
    preview.add_argument("--rows", type=_count, metavar="N", help="how many examples to show (3; with --json, all)")
    preview.add_argument("--json", action="store_true", help="print each example's input_ids and labels as a line")

    _plan_arguments(_command(commands, "plan", "plan:plan", "say whether a run fits a GPU, without its weights"))
    _eval_arguments(_command(commands, "eval", "saved_models:evaluate", "measure a model on data"))
    _predict_arguments(_command(commands, "predict", "predict:predict", "write a model's answer to each row of a file"))
    _chat_arguments(_command(commands, "chat", "saved_models:chat", "talk to a model"))
    _serve_arguments(_command(commands, "serve", "serve:serve", "answer OpenAI's API with one model or several"))
    _export_arguments(
        _command(commands, "export", "saved_models:export", "write a checked adapter or standalone model")
    )

    _swift_arguments(_command(commands, "swift", "swift:swift", "run an ms-swift command line, with its defaults"))

    report = _command(commands, "report", "report:report", "write a run's report page, or one that compares runs")
    report.add_argument("runs", nargs="+", metavar="RUN", help="run folders")
    report.add_argument("--to", metavar="FILE", help="the page (RUN/report.html; for several runs, ./comparison.html)")
    report.add_argument("--metric", metavar="NAME", help="rank by this validation metric (loss)")
    report.add_argument("--json", action="store_true", help="print the page's path and the ranking")

    doctor = _command(commands, "doctor", "doctor:doctor", "check that training on this machine is exact")
    doctor.add_argument("--nproc-per-node", type=_positive, default=1, metavar="N", help="also check N ranks together")
    doctor.add_argument("--json", action="store_true", help="print {versions, devices, checks}")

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
    command.set_defaults(handler=handler, parser=command)
    return command


def _run_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "ModelScope's flags are accepted too; docs/modelscope.md lists them."
    add = command.add_argument
    add("files", nargs="*", metavar="FILE.yaml", help="config files, weakest first (./tunerhub.yaml, if it exists)")
    add("--model", metavar="M", help="a hub id, a model or adapter folder, a run or a checkpoint (model.name)")
    add("--base", metavar="M", help="an adapter's base model, where that has moved (model.base)")
    add("--data", metavar="D", help="training files, folders, globs or hub ids (dataset.train)", **_SEVERAL)
    add("--val-data", metavar="D", help="validation data (dataset.val)", **_SEVERAL)
    add("--work-dir", metavar="DIR", help="the run's folder (train.work_dir)")
    add("--cfg", metavar="NODE=VALUE", help="set config nodes, such as train.lr_scheduler.type=cosine", **_SEVERAL)
    add("--resume", action="store_true", help="go on from the newest checkpoint in the work folder, if there is one")
    _launch_arguments(command)


def _plan_arguments(command: argparse.ArgumentParser) -> None:
    _run_arguments(command)
    add = command.add_argument
    add("--gpu-memory", metavar="SIZE", help="the memory of one GPU, such as 24GB")
    add("--gpus", type=_positive, metavar="N", help="how many GPUs share the run")
    add("--json", action="store_true", help="print {fits, bytes, steps, advice}, for one device")


def _model_arguments(command: argparse.ArgumentParser) -> Any:
    add = command.add_argument
    add("model", metavar="MODEL", help="a hub id, a model or adapter folder, a run or a checkpoint")
    add("--base", metavar="M", help="the model that it was tuned from, where that has moved or isn't recorded")
    add("--cfg", metavar="NODE=VALUE", help="set config nodes, such as model.dtype=bf16", **_SEVERAL)
    return add


def _eval_arguments(command: argparse.ArgumentParser) -> None:
    add = _model_arguments(command)
    add("--data", metavar="D", help="files, folders, globs or hub ids (the run's validation rows)", **_SEVERAL)
    add("--metrics", metavar="NAME", help="of `tunerhub list metrics` (loss perplexity token_accuracy)", **_SEVERAL)
    add("--baseline", action="store_true", help="measure the untuned model too")
    add("--predictions", metavar="FILE", help="save the greedy answers in a new JSON Lines file")
    add("--max-new-tokens", type=_positive, metavar="N", help="the longest answer (twice the longest reference)")
    add("--json", action="store_true", help="print {model, examples, metrics, baseline}")


def _decoding_arguments(add: Any) -> None:
    add("--max-new-tokens", type=_positive, default=512, metavar="N", help="the longest answer (512)")
    add("--temperature", type=_within(0, 100), default=0.0, metavar="T", help="sample at this temperature (0: greedy)")
    add("--top-p", type=_within(0, 1), default=1.0, metavar="P", help="sample from this share of the probability (1)")


def _predict_arguments(command: argparse.ArgumentParser) -> None:
    add = _model_arguments(command)
    add("--data", metavar="D", required=True, help="files, folders, globs or hub ids", **_SEVERAL)
    add("--to", metavar="FILE", required=True, help="a new file that ends in .jsonl, .csv or .xlsx")
    _decoding_arguments(add)
    add("--seed", type=_count, default=0, metavar="S", help="with a row's number, it decides that row's sample (0)")
    add("--resume", action="store_true", help="go on with the rows that an earlier start did not finish")
    add("--chats", action="store_true", help="write each row as a conversation that ends in its answer, to train on")


def _chat_arguments(command: argparse.ArgumentParser) -> None:
    add = _model_arguments(command)
    add("--prompt", metavar="TEXT", help="answer this and exit")
    add("--image", metavar="FILE", help="show the model this image, with the first question", **_SEVERAL)
    add("--system", metavar="TEXT", help="another system prompt than that of training")
    add("--tools", metavar="FILE", help="offer the tools in this JSON file; you type what each call returns")
    _decoding_arguments(add)
    add("--seed", type=_count, metavar="N", help="make sampling repeatable")


def _serve_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("models", nargs="+", metavar="MODEL", help="hub ids, model or adapter folders, runs or checkpoints")
    add("--host", default="127.0.0.1", metavar="H", help="any but the loopback needs TUNERHUB_API_KEY (127.0.0.1)")
    add("--port", type=_port, default=8000, metavar="P", help="0 takes a free one (8000)")
    add("--names", metavar="NAME", help="what clients call each model (its folder's name)", **_SEVERAL)
    add("--max-new-tokens", type=_positive, metavar="N", help="max_tokens, for a request that gives none")
    add("--temperature", type=_within(0, 2), metavar="T", help="for a request that gives none (1)")
    add("--top-p", type=_within(0, 1), metavar="P", help="for a request that gives none (1)")
    add("--base", metavar="M", help="the base of the adapters, where that has moved")
    add("--cfg", metavar="NODE=VALUE", help="set config nodes for all of them, such as model.dtype=bf16", **_SEVERAL)


def _export_arguments(command: argparse.ArgumentParser) -> None:
    add = _model_arguments(command)
    add("--to", metavar="DIR", required=True, help="a new or empty folder")
    add("--format", choices=("safetensors", "gguf"), default="safetensors", help="gguf is for llama.cpp and Ollama")
    add("--quantize", type=str.lower, choices=gguf.TYPES, metavar="TYPE", help="of GGUF, such as q8_0 or q4_k_m (f16)")
    add("--merge", action="store_true", help="fold an adapter into its base")
    add("--dtype", choices=("auto", "fp32", "bf16", "fp16"), default="auto", help="of a whole model (model.dtype)")
    add("--push", metavar="REPO", help="also upload to owner/name or modelscope://owner/name, privately")
    add("--public", action="store_true", help="let everyone see that repository")
    add("--overwrite", action="store_true", help="replace an earlier export in the folder or the repository")
    add("--tolerance", type=_within(0, 100), metavar="GAP", help="the largest gap in logits that passes the check")


def _swift_arguments(command: argparse.ArgumentParser) -> None:
    command.epilog = "docs/swift.md lists what each flag becomes. --cfg NODE=VALUE sets any other node."
    add = command.add_argument
    add("command", choices=table.COMMANDS, metavar="COMMAND", help=", ".join(table.COMMANDS))
    add(
        "words", nargs=argparse.REMAINDER, metavar="FLAGS", help="ms-swift's flags, after any YAML or JSON file of them"
    )
    add("--print", action="store_true", help="run nothing, and write the job as a config or a command of tunerhub's")


def _launch_arguments(command: argparse.ArgumentParser) -> None:
    others = ", ".join(f"--{name}" for name in _TORCHRUN)
    group = command.add_argument_group(
        "several processes", f"These hand over to torchrun, as do --standalone, {others}."
    )
    for name, (value, summary) in _LAUNCH.items():
        group.add_argument(f"--{name}", metavar=value, help=summary)
    with_underscores = {name.replace("-", "_") for name in (*_LAUNCH, *_TORCHRUN)}
    for name in {*_TORCHRUN, *with_underscores} - _LAUNCH.keys():
        group.add_argument(f"--{name}", help=argparse.SUPPRESS)
    group.add_argument("--standalone", action="store_true", help=argparse.SUPPRESS)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, but got {text!r}")
    return int(text)


def _positive(text: str) -> int:
    if not _count(text):
        raise argparse.ArgumentTypeError("expected at least 1")
    return int(text)


def _port(text: str) -> int:
    if _count(text) > 65535:
        raise argparse.ArgumentTypeError("expected at most 65535")
    return int(text)


def _within(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"expected a number from {least} to {most}, but got {text!r}")
        return float(text)

    return number
