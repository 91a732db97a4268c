"""Where the time of `tunerhub train` goes, from the start of Python to its exit. See docs/benchmarks.md."""

import argparse
import json
import pkgutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

# A function that another of these calls counts for its own phase alone.
PHASES = {
    "settings, tokenizer and data": "tunerhub.commands.train:_plan",
    "loading the weights, and adding adapters": "tunerhub.build.builder:Builder.load_model",
    "the probe, and planning memory": "tunerhub.build.builder:Builder.build_executor",
    "the sampler's check": "tunerhub.generation.proof:check",
    "sample answers, before and after": "tunerhub.hooks.report:Reporting._sample",
    "training": "tunerhub.training.loop:_step",
    "the checkpoint": "tunerhub.training.saving:save_checkpoint",
    "writing and checking the model": "tunerhub.training.saving:save_model",
    "the report's page": "tunerhub.hooks.report:Reporting._write",
    "other work": "tunerhub.cli.training:train",
}
FILE = "phases.json"


def timed_command() -> None:
    """Runs in place of `python -m tunerhub`, and leaves its times in FILE."""
    from tunerhub import cli

    seconds: Counter[str] = Counter()
    imported = cli._imported

    def timed(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def run(*arguments: Any, **options: Any) -> Any:
            started, counted = time.time(), seconds.total()
            try:
                return function(*arguments, **options)
            finally:
                seconds[phase] += time.time() - started - (seconds.total() - counted)

        return run

    def import_and_watch(name: str) -> Any:
        module = imported(name)
        marks["imported"] = time.time()
        for phase, place in PHASES.items():
            file, _, path = place.partition(":")
            owner, _, function = path.rpartition(".")
            holder = pkgutil.resolve_name(f"{file}:{owner}")
            setattr(holder, function, timed(phase, getattr(holder, function)))
        return module

    marks: dict[str, float] = {}
    cli._imported = import_and_watch
    status = cli.command()
    Path(FILE).write_text(json.dumps({"seconds": seconds, **marks, "returned": time.time()}))
    sys.exit(status)


def phases_of(model: str, data: Path, nodes: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        train = ["train", "--model", model, "--data", str(data), "--work-dir", "run"]
        command = [sys.executable, __file__, *train, "--cfg", "dataset.cache_dir=cache", *nodes]
        started = time.time()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        ended = time.time()
        if done.returncode:
            raise SystemExit(done.stderr[-3000:])
        found = json.loads(Path(folder, FILE).read_text())
    between = {phase: found["seconds"].get(phase, 0.0) for phase in PHASES}
    every = {"starting Python, and imports": found["imported"] - started, **between, "exit": ended - found["returned"]}
    return every | {"all but training": ended - started - every["training"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", type=Path, help="JSON Lines of `messages` rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cfg", nargs="*", default=[], help="nodes for every run")
    options = parser.parse_args()
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    runs = {
        data.name: [phases_of(model, data.resolve(), options.cfg) for _ in range(options.rounds)]
        for data in options.workloads
    }
    print(f"{'median seconds':44}" + "".join(f"{name:>16}" for name in runs))
    for phase in next(iter(runs.values()))[0]:
        medians = (statistics.median(run[phase] for run in rounds) for rounds in runs.values())
        print(f"{phase:44}" + "".join(f"{median:16.2f}" for median in medians))


if __name__ == "__main__":
    timed_command() if sys.argv[1:2] == ["train"] else main()
