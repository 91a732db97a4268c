"""One model, tuner and workload: tunerhub's speed and memory beside its peers'. Each runs in a process of its own."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import workloads
from peers import HERE
from speed import BATCH, Measured

WARM_UP = 2
PEERS = {"peft": ("peft",), "trl+liger": ("trl", "datasets", "liger_kernel"), "trl": ("trl", "datasets")}
# Rows a pass, and gradient checkpointing: from a peer's fastest setting to its leanest. It gets the first that fits.
SETTINGS = ((BATCH, False), (BATCH // 4, False), (BATCH // 4, True), (1, True))
# In nats. Through 32 random layers, bf16 moves one token's loss by about 0.08, and an update has 200 targets or more.
LOSS_TOLERANCE = 0.03
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED|status -9\b", re.IGNORECASE)


class Failure(Exception):
    """A process gave no result."""


@dataclass(frozen=True)
class Job:
    model: str
    data: str
    tuner: str
    contestant: str = "tunerhub"
    rows_a_pass: int = BATCH
    checkpointing: bool = False

    def nodes(self) -> dict[str, str]:
        """tunerhub's config. All else is its defaults."""
        places = {"train.work_dir": "run", "dataset.cache_dir": "cache"}
        return {
            "model.name": self.model,
            "dataset.train": self.data,
            "tuner": self.tuner,
            **places,
            "train.shuffle": "no",
        }


def python(
    arguments: Sequence[object], folder: object, deadline: float, statuses: Sequence[int] = (0,), **variables: str
) -> str:
    """The stdout of this Python, which finds the clone's tunerhub before any that is installed, and no network."""
    path = os.pathsep.join([str(HERE.parent), *(str(Path(one).absolute()) for one in sys.path)])
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", **variables}
    command = [os.environ.get("PYTHON_EXEC", sys.executable), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", "errors": "replace"}
    with subprocess.Popen(command, cwd=str(folder), env=environment, **pipes) as process:
        try:
            out, said = process.communicate(timeout=max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise Failure("the part's time ran out") from None
        finally:
            _end(process)
    if process.returncode not in statuses:
        lines = said.strip().splitlines() or out.strip().splitlines()
        reason = next((line for line in reversed(lines) if re.match(r"[\w.]*[Ee]rror: ", line)), "".join(lines[-1:]))
        raise Failure(f"status {process.returncode}: {reason[:300]}")
    return out


def _end(process: subprocess.Popen[str]) -> None:
    """Gently at first, so that the doctor ends its own processes."""
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()


def hold(model: Path, tuner: str, workload: str, steps: int, deadline: float) -> Measured:
    """A peer that is absent or fails is noted. One that does other work than ours fails the contest."""
    with tempfile.TemporaryDirectory() as scratch:
        workloads.write(workload, (WARM_UP + steps) * BATCH, data := Path(scratch, "rows.jsonl"))
        job = Job(str(model), str(data), tuner)
        own = _run(job, deadline)
        runs = {"tunerhub": _figures(own) | {"planned_bytes": _planned(job, own["dtype"], deadline)}}
        runs |= {name: _peer(replace(job, contestant=name), own, deadline) for name in PEERS}
    wrong = [f"{name}: {run['differs']}" for name, run in runs.items() if "differs" in run]
    return {"status": "failed" if wrong else "ok", "detail": "; ".join(wrong), "runs": runs}


def _run(job: Job, deadline: float) -> Measured:
    # With several GPUs in sight, transformers' Trainer would use them all.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with tempfile.TemporaryDirectory() as folder:
        python([HERE / "timed_run.py", json.dumps(asdict(job))], folder, deadline, CUDA_VISIBLE_DEVICES=first)
        return json.loads(Path(folder, "result.json").read_text())


def _peer(job: Job, own: Measured, deadline: float) -> Measured:
    if absent := [name for name in PEERS[job.contestant] if not find_spec(name)]:
        return {"absent": f"{absent[0]} is not installed"}
    for rows, checkpointing in SETTINGS:
        try:
            run = _run(replace(job, rows_a_pass=rows, checkpointing=checkpointing), deadline)
        except Failure as failure:
            if not _OUT_OF_MEMORY.search(str(failure)):
                return {"error": str(failure)}
        else:
            versions = {name: metadata.version(name) for name in ("transformers", *PEERS[job.contestant])}
            setting = {"versions": versions, "rows_a_pass": rows, "checkpointing": checkpointing}
            return setting | _figures(run) | _against(own, run)
    return {"error": "out of memory, even with one row a pass and gradient checkpointing"}


def _figures(run: Measured) -> Measured:
    laps, others = run["laps"], {key: value for key, value in run.items() if key != "laps"}
    rate = (laps[-1][1] - laps[WARM_UP - 1][1]) / _seconds(run, len(laps))
    return others | {"timed_steps": len(laps) - WARM_UP, "tokens_per_second": round(rate)}


def _against(own: Measured, run: Measured) -> Measured:
    """Over the steps that both made. A ratio above 1 is in tunerhub's favour."""
    steps = min(len(own["laps"]), len(run["laps"]))
    work = [(one["trained"], *one["laps"][steps - 1][1:]) for one in (run, own)]
    if work[0] != work[1]:
        return {"differs": f"its trained weights, tokens and targets are {work[0]}, but ours {work[1]}"}
    if not math.isclose(run["first_loss"], own["first_loss"], abs_tol=LOSS_TOLERANCE):
        return {"differs": f"its first loss is {run['first_loss']:.4f}, but ours {own['first_loss']:.4f}"}
    return {
        "time_ratio": round(_seconds(run, steps) / _seconds(own, steps), 2),
        "memory_ratio": round(run["peak_memory_bytes"] / own["peak_memory_bytes"], 2),
    }


def _seconds(run: Measured, steps: int) -> float:
    return run["laps"][steps - 1][0] - run["laps"][WARM_UP - 1][0]


def _planned(job: Job, dtype: str, deadline: float) -> Any:
    """What `tunerhub plan` expects of the same run, or None if it fails."""
    nodes = [f"{node}={value}" for node, value in (job.nodes() | {"model.dtype": dtype}).items()]
    with tempfile.TemporaryDirectory() as folder:
        try:
            plan = python(["-m", "tunerhub", "plan", "--json", "--cfg", *nodes], folder, deadline)
        except Failure:
            return None
    return json.loads(plan)["bytes"]["total"]
