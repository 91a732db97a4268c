"""The doctor, the tests that need a GPU, and a benchmark on random weights. See docs/gpus.md."""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import contest
import torch
import workloads
from contest import Failure, python
from peers import HERE
from random_model import SIZES
from speed import Measured

ROOT = HERE.parent
sys.path.insert(0, str(ROOT))  # tunerhub need not be installed.

from tunerhub import disk  # noqa: E402
from tunerhub.doctor.findings import shareable  # noqa: E402

PART_SECONDS = 540
CONTESTS = ["-".join(words) for words in product(SIZES, ("lora", "qlora", "answers"), workloads.shapes())]
DATA = "seeded token ids, with the lengths, targets and shared prefixes of the real workloads"


def doctor(scratch: Path, deadline: float) -> Measured:
    ranks = max(1, torch.cuda.device_count())
    out = python(["-m", "tunerhub", "doctor", "--json", "--nproc-per-node", ranks], scratch, deadline, (0, 1))
    if not out:
        raise Failure("`python -m tunerhub doctor` could not start; run it to see why")
    found = json.loads(out)
    return _verdict(found["checks"]) | found


def tests(scratch: Path, deadline: float) -> Measured:
    """Only the files with such tests are collected, since others import what only developers have."""
    if not find_spec("pytest"):
        return {"status": "skipped", "detail": "pytest is not installed"}
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in file.read_text("utf-8")]
    report = scratch / "tests.xml"
    places = [f"--junit-xml={report}", f"--basetemp={scratch / 'tests'}", "-p", "no:cacheprovider"]
    python(["-m", "pytest", "-q", "-m", "gpu", *places, *files], ROOT, deadline, (0, 1))
    checks = [_outcome(test) for test in ElementTree.parse(report).iter("testcase")]
    return _verdict(checks) | {"checks": [check for check in checks if check["status"] != "ok"]}


def _outcome(test: ElementTree.Element) -> Measured:
    for tag, status in (("failure", "failed"), ("error", "failed"), ("skipped", "skipped")):
        if (found := test.find(tag)) is not None:
            return {"name": test.get("name"), "status": status, "detail": found.get("message", "")[:300]}
    return {"name": test.get("name"), "status": "ok"}


def _verdict(checks: list[Measured]) -> Measured:
    counts = {status: sum(check["status"] == status for check in checks) for status in ("failed", "ok", "skipped")}
    return {
        "status": next((status for status, count in counts.items() if count), "failed"),
        "detail": ", ".join(f"{count} {status}" for status, count in counts.items()),
    }


def benchmark(name: str, scratch: Path, deadline: float) -> Measured:
    size, method, workload = name.split("-")
    if size != "tiny" and not torch.cuda.is_available():
        return {"status": "skipped", "detail": "torch sees no CUDA device"}
    if method == "qlora" and not find_spec("bitsandbytes"):
        return {"status": "skipped", "detail": "bitsandbytes is not installed"}
    if not (model := scratch / size).exists():  # The parts of one size share it.
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            (unfinished := Path(folder, size)).mkdir()
            python([HERE / "random_model.py", size, unfinished], scratch, deadline)
            unfinished.rename(model)
    if method == "answers":
        command = [HERE / "random_answers.py", model, workload, 4 if size == "tiny" else 512]
        return {"status": "ok", "detail": "", "runs": json.loads(python(command, scratch, deadline)), "data": DATA}
    return contest.hold(model, method, workload, 2 if size == "tiny" else 16, deadline) | {"data": DATA}


def part(name: str, scratch: Path) -> Measured:
    started = time.monotonic()
    try:
        check = {"doctor": doctor, "tests": tests}.get(name, partial(benchmark, name))
        found = check(scratch, started + PART_SECONDS)
    except Failure as failure:
        found = {"status": "failed", "detail": str(failure)}
    return _shareable(found) | {"seconds": round(time.monotonic() - started)}


def _shareable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shareable(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_shareable, value))
    return shareable(value) if isinstance(value, str) else value


def chosen(words: list[str]) -> list[str]:
    """A name also stands for all the parts whose names go on from it."""
    words = words or ["doctor", "tests", *(("1b", "8b") if torch.cuda.is_available() else ("tiny",))]
    names = []
    for word in words:
        if not (found := [name for name in ("doctor", "tests", *CONTESTS) if f"{name}-".startswith(f"{word}-")]):
            raise SystemExit(f"error: {word!r} is not a part. Choose from: doctor, tests, {', '.join(CONTESTS)}.")
        names += found
    return list(dict.fromkeys(names))


def earlier_parts(file: Path) -> Measured:
    try:
        return dict(json.loads(file.read_text())["parts"]) if file.exists() else {}
    except (OSError, ValueError, KeyError, TypeError):
        raise SystemExit(f"error: {file} holds something other than these results. Name another with --to.") from None


def show(name: str, found: Measured) -> None:
    print(f"{name}: {found['status']} in {found['seconds']} s" + f"; {found['detail']}" * bool(found["detail"]))
    for check in found.get("checks", ()):
        if check["status"] == "failed":
            print(f"  {check['name']}: {check['detail']}")
    for who, run in found.get("runs", {}).items():
        line = run.get("absent") or run.get("error")
        line = line or f"{run['tokens_per_second']:7,} tokens/s {run['peak_memory_bytes'] / 1e9:6.2f} GB"
        if "time_ratio" in run:
            line += f"  {run['time_ratio']:.2f}x our time, {run['memory_ratio']:.2f}x our memory"
        if run.get("planned_bytes"):
            line += f"  planned {run['planned_bytes'] / 1e9:.2f} GB"
        print(f"  {who:10} {line}")
    sys.stdout.flush()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="doctor, tests, or such as 8b, 8b-qlora or 8b-qlora-math (all)")
    parser.add_argument("--to", type=Path, default=Path("check-gpu.json"), help="the results, which parts add to")
    options = parser.parse_args(argv)
    names, parts = chosen(options.parts), earlier_parts(options.to)
    options.to.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            parts[name] = part(name, Path(scratch))
            disk.write_text(options.to, json.dumps({"parts": parts}, indent=1) + "\n")
            show(name, parts[name])
    print(f"the results are in {options.to}")
    return int(any(parts[name]["status"] == "failed" for name in names))


if __name__ == "__main__":
    sys.exit(main())
