"""How long data preparation takes, beside TRL's, and how it grows with the rows. See docs/benchmarks.md."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from peers import python_of

HERE = Path(__file__).parent


def write_rows(samples: list[Path], count: int, path: Path) -> Path:
    """The samples over and over, each with its number in the last question so that no two rows are equal."""
    rows = [json.loads(line)["messages"] for sample in samples for line in sample.read_text().splitlines()]
    with path.open("w") as file:
        for number, (*before, question, answer) in zip(range(count), itertools.cycle(rows)):
            numbered = {**question, "content": f"{number}. {question['content']}"}
            file.write(json.dumps({"messages": [*before, numbered, answer]}) + "\n")
    return path


def measure(python: Path | str, *arguments: object) -> dict[str, float]:
    """Run one contestant. Its memory is that of all its processes together, with shared pages counted once."""
    command = [python, HERE / "prepare_once.py", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process, peak = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True), 0
        while process.poll() is None:
            try:
                peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(True)]))
            except psutil.Error:
                continue
            time.sleep(0.5)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read()[-3000:])
    return json.loads(process.stdout.read().splitlines()[-1]) | {"gigabytes": peak / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [HERE.parent / "tunerhub" / "quickstart" / "orders.jsonl"]
    parser.add_argument("samples", nargs="*", type=Path, default=default, help="JSON Lines of `messages` rows")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    trl, cores = python_of("trl"), len(psutil.Process().cpu_affinity())
    runs: dict[str, list[dict[str, float]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        data = write_rows(options.samples, options.rows, Path(scratch, "rows.jsonl"))
        for number in range(options.rounds):
            cache = Path(scratch, str(number))
            for name, command in {
                "tunerhub": (sys.executable, "tunerhub", data, cache / "ours"),
                "tunerhub, second start": (sys.executable, "tunerhub", data, cache / "ours"),
                "TRL, one process": (trl, "trl", data, cache / "one", 0),
                f"TRL, {cores} processes": (trl, "trl", data, cache / "all", cores),
            }.items():
                runs.setdefault(name, []).append(measure(*command))
        if len({(run["tokens"], run["targets"]) for results in runs.values() for run in results}) != 1:
            raise SystemExit(f"the contestants did not make the same tokens and labels: {runs}")
        large = write_rows(options.samples, 10 * options.rows, data)
        runs["tunerhub, ten times the rows"] = [measure(sys.executable, "tunerhub", large, Path(scratch, "large"))]
    ours = statistics.median(run["seconds"] for run in runs["tunerhub"])
    print(f"{options.rows:,} rows, {runs['tunerhub'][0]['tokens']:,} tokens, {cores} cores")
    for name, results in runs.items():
        seconds = sorted(run["seconds"] for run in results)
        middle, memory = statistics.median(seconds), max(run["gigabytes"] for run in results)
        print(f"{name:30}{middle:7.1f} s ({seconds[0]:.1f} to {seconds[-1]:.1f}){middle / ours:7.2f}x{memory:6.2f} GB")


if __name__ == "__main__":
    main()
