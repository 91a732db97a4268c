"""`tunerhub plan` beside traced 8B and 70B models, and beside real runs on this CPU. See docs/memory.md."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 4096
RUNS = {
    "LoRA": [],
    "QLoRA": ["tuner.type=qlora"],
    "dropout": ["tuner.dropout=0.1"],
    "DoRA": ["tuner.dora=true"],
    "full": ["tuner.type=full"],
}


def traced(sizes: list[str]) -> None:
    import tracing

    for size in sizes:
        for kind in tracing.KINDS:
            for recompute in (False, True):
                with tempfile.TemporaryDirectory() as folder:
                    plan, trace = tracing.planned_and_traced(folder, kind, TOKENS, recompute, **tracing.SIZES[size])
                show(f"{size}, {kind}" + ", checkpointing" * recompute, plan.total, trace.peak)


def measured(data: str, steps: int, kinds: list[str]) -> None:
    for kind in kinds:
        with tempfile.TemporaryDirectory() as run:
            job = [
                "--model",
                MODEL,
                "--data",
                data,
                "--work-dir",
                run,
                "--cfg",
                f"train.max_steps={steps}",
                *RUNS[kind],
            ]
            plan = json.loads(tunerhub("plan", "--json", *job))
            tunerhub("train", *job)
            peak = json.loads(Path(run, "summary.json").read_text("utf-8"))["peak_memory_bytes"]
        show(f"SmolLM2-135M, {kind}", plan["bytes"]["total"], peak)


def tunerhub(*arguments: str) -> bytes:
    done = subprocess.run([sys.executable, "-m", "tunerhub", *arguments], capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode()[-3000:])
    return done.stdout


def show(name: str, planned: int, found: int) -> None:
    print(f"{name:36}{planned / 1e9:10.2f}{found / 1e9:10.2f}{planned / found:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", default=["8B", "70B"], help="the models to trace")
    parser.add_argument("--data", help="rows for the real runs; without any there are none")
    parser.add_argument("--kinds", nargs="+", choices=RUNS, default=list(RUNS), help="the real runs")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    print(f"{'GB':36}{'plan':>10}{'found':>10}{'ratio':>8}")
    traced(options.sizes)
    if options.data:
        measured(options.data, options.steps, options.kinds)


if __name__ == "__main__":
    main()
