"""Training time and memory beside TRL's and ms-swift's, and how ours scale. See docs/benchmarks.md."""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peers import HERE, python_of
from safetensors import safe_open

from tunerhub.cpu import products

BATCH = 16
SHORT_ROWS = 100
Measured = dict[str, Any]


def measure(command: Sequence[object], folder: str) -> Measured:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log, cwd=folder)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, seconds = status, time.perf_counter() - started
        log.seek(0)
        said = log.read()
    if status:
        raise SystemExit(said[-3000:])
    result = {"peak_memory_bytes": usage.ru_maxrss * 1024, "command_seconds": seconds, "said": said}
    result |= json.loads(Path(folder, "summary.json").read_text())
    return result | {"other_seconds": seconds - result["train_seconds"]}


def without_hub(run: Measured) -> Measured:
    """Less the time for which it waited for its hub, which says more of the network than of the tool."""
    return run | {key: run[key] - run["hub_seconds"] for key in ("command_seconds", "other_seconds")}


def ours(model: str, data: Path, *nodes: str) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tunerhub", "train", "--model", model, "--data", data, "--work-dir", folder]
        result = measure([*command, "--cfg", f"dataset.cache_dir={folder}/cache", *nodes], folder)
    sides = 2 if "reward_margin" in result["said"] else 1
    result |= {"sides": sides, "rows": sides * result["examples"]}
    return result | {"trained": int(re.findall(r"([\d,]+) weights train", result["said"])[0].replace(",", ""))}


def theirs(peer: str, model: str, data: Path, micro_batch: int, **settings: object) -> Measured:
    settings |= {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH // micro_batch}
    with tempfile.TemporaryDirectory() as folder:
        return measure(
            [python_of(peer), HERE / "train_once.py", peer, model, data, folder, json.dumps(settings)], folder
        )


def one_round(model: str, data: Path, with_defaults: bool, with_trl: bool) -> Iterator[tuple[str, Measured]]:
    """On a CPU, one example a pass suits the peers best unless rows are short. A GPU wants the whole batch."""
    yield "tunerhub", (own := ours(model, data))
    size = BATCH if torch.cuda.is_available() else 4 // own["sides"] if own["tokens"] / own["rows"] < SHORT_ROWS else 1
    unpadded = {"padding_free": True} if size > 1 and own["sides"] == 1 else {}
    yield "ms-swift, tuned", (swift := theirs("swift", model, data, size, gradient_checkpointing=False))
    yield "  less its hub check", without_hub(swift)
    if with_trl:
        yield "TRL, tuned", theirs("trl", model, data, size, gradient_checkpointing=False, **unpadded)
    if with_defaults and with_trl:
        yield "TRL, defaults", theirs("trl", model, data, 8)
    if with_defaults:
        yield "ms-swift, defaults", theirs("swift", model, data, 1)


def product_rate() -> float:
    """Operations a second, in the best of several tries of a product like the model's, as tunerhub makes it."""
    device, dtype, sizes = (
        ("cuda", torch.bfloat16, (8192, 2048, 8192))
        if torch.cuda.is_available()
        else ("cpu", torch.float32, (512, 576, 1536))
    )
    rows, weight = (torch.randn(count, sizes[1], device=device, dtype=dtype) for count in sizes[::2])
    times = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(20):
            product = products.linear(rows, weight)
        float(product[0, 0])
        times.append((time.perf_counter() - started) / 20)
    return 2 * sizes[0] * sizes[1] * sizes[2] / min(times)


def operations(model: str, run: Measured) -> float:
    """Four a weight for each computed token, and in the head for each target; with a reference, six."""
    body = head = 0
    for file in Path(model).glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (not a dict)
                size = torch.Size(tensors.get_slice(name).get_shape()).numel()
                body, head = (body + size, head) if ".layers." in name else (body, max(head, size))
    return (2 + 2 * run["sides"]) * (body * run["computed_tokens"] + head * run["target_tokens"])


def spread(runs: list[Measured], key: str, unit: float, against: list[Measured]) -> str:
    """The median and the range, and the median of the ratios to tunerhub within each round."""
    values = sorted(run[key] / unit for run in runs)
    ratio = statistics.median(run[key] / own[key] for run, own in zip(runs, against, strict=False))
    return f"{statistics.median(values):6.2f} ({values[0]:6.2f} to {values[-1]:6.2f}) {ratio:5.2f}x"


def compare(model: str, data: Path, rounds: int, with_defaults: bool, with_trl: bool) -> None:
    runs: dict[str, list[Measured]] = {}
    rates = []
    for number in range(rounds):
        rates.append(product_rate())
        for name, run in one_round(model, data, with_defaults and number == 0, with_trl):
            print(f"{data.name}, {name}: {run['train_seconds']:.1f} s", file=sys.stderr)
            own = runs.setdefault("tunerhub", [run])[0]
            # ms-swift also trains the line break after an answer's end token.
            slack = {"steps": 0, "trained": 0, "tokens": own["rows"], "target_tokens": own["rows"]}
            if wrong := [key for key, most in slack.items() if abs(run[key] - own[key]) > most]:
                raise SystemExit(f"{name} did other work: {[(key, run[key], own[key]) for key in wrong]}")
            if run is not own:
                runs.setdefault(name, []).append(run)
    counts = ", ".join(f"{own[key]:,} {key}" for key in ("examples", "tokens", "target_tokens", "computed_tokens"))
    print(f"\n{data.name}: {counts}")
    reached = [operations(model, run) / run["train_seconds"] for run in runs["tunerhub"]]
    share = statistics.median(own / rate for own, rate in zip(reached, rates, strict=True))
    print(f"{share:.0%} of the product rate, {min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f} GFLOP/s")
    print(f"{'':20}{'training, s':35}{'the rest, s':35}{'whole command, s':35}peak memory, GB")
    for name, results in runs.items():
        columns = (("train_seconds", 1), ("other_seconds", 1), ("command_seconds", 1), ("peak_memory_bytes", 1e9))
        print(f"{name:20}" + "   ".join(spread(results, *column, runs["tunerhub"]) for column in columns), flush=True)


def pairs_from(alpaca: Path, folder: str) -> Path:
    """The first rows of an Alpaca file with `chosen` and `rejected`, as messages, so that all get the same prompts."""
    with (path := Path(folder, alpaca.with_suffix(".jsonl").name)).open("w") as file:
        for row in json.loads(alpaca.read_text())[: 4 * BATCH]:
            prompt = [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]
            sides = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
            print(json.dumps({"prompt": prompt, **sides}), file=file)
    return path


def scaling(model: str, data: Path) -> None:
    def shown(run: Measured) -> str:
        return f"{run['train_seconds']:.1f} s, {run['peak_memory_bytes'] / 1e9:.2f} GB"

    lines = data.read_text().splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        rows, long = Path(scratch, "rows.jsonl"), Path(scratch, "long.jsonl")
        rows.write_text("\n".join(itertools.islice(itertools.cycle(lines[:BATCH]), 10 * BATCH)))
        in_order = "train.shuffle=false"  # So that each update has the same distinct rows.
        few, many = ours(model, rows, in_order, f"dataset.limit={BATCH}"), ours(model, rows, in_order)
        quantised = ours(model, rows, in_order, "tuner=qlora")
        long.write_text(json.dumps({"input_ids": [100 + at * 7919 % 9973 for at in range(8192)]}))
        print(f"\n{BATCH} rows of {data.name}: {shown(few)}")
        print(f"ten times the rows: {shown(many)}; {many['train_seconds'] / few['train_seconds']:.2f}x the time")
        print(f"those with QLoRA: {shown(quantised)}; {quantised['train_seconds'] / many['train_seconds']:.2f}x LoRA's")
        longest = ours(model, long)
        print(f"one example of 8,192 tokens: {shown(longest)}; {re.findall('up to .*', longest['said'])[0]}")
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tunerhub", "--help"], capture_output=True, check=True)
    print(f"tunerhub --help: {time.perf_counter() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", type=Path, help="JSON Lines of `messages` rows; else the quickstart's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2 of any size")
    parser.add_argument("--rounds", type=int, default=3, help="with 0, only the runs on scaling are made")
    parser.add_argument(
        "--pairs", nargs="*", type=Path, default=[], help="for DPO: Alpaca JSON with chosen and rejected"
    )
    parts = {"defaults": "the peers' defaults, in the first round", "trl": "TRL", "scaling": "the runs on scaling"}
    for name, runs in parts.items():
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, default=True, help=runs)
    options = parser.parse_args()
    patterns = ["*.json", "*.safetensors", "*.txt"]
    model = (
        str(Path(options.model).resolve())
        if Path(options.model).is_dir()
        else snapshot_download(options.model, allow_patterns=patterns)
    )
    with tempfile.TemporaryDirectory() as scratch:
        own = Path(scratch, "orders.jsonl")
        own.write_bytes((HERE.parent / "tunerhub" / "quickstart" / own.name).read_bytes())
        workloads = [path.resolve() for path in options.workloads] or ([] if options.pairs else [own])
        for data in [*workloads, *(pairs_from(path, scratch) for path in options.pairs)] if options.rounds else ():
            compare(model, data, options.rounds, options.defaults, options.trl)
        if options.scaling and workloads:
            scaling(model, workloads[0])


if __name__ == "__main__":
    main()
