"""What each CPU trick gains: the same run with all of them, and without each. See docs/benchmarks.md."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

from speed import Measured, measure

# Each goes into a process that is started for it, before `tunerhub train` runs there.
WITHOUT = {
    "nothing": "",
    "oneDNN": "from tunerhub.cpu import products; products.are_slow = lambda: False",
    "the narrow last layer": "from tunerhub.forward import last_layer; last_layer.find = lambda model: None",
    "threads": "from tunerhub.cpu import threads; threads.MOST_THREADS = 1",
    "keeping freed memory": "import contextlib; allocator.keeping_freed_memory = contextlib.nullcontext",
    "huge pages": "allocator._ask_for_huge_pages = id",
    "turning off the cache of small blocks": "",
}
NO_CACHE = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


def run(model: str, data: Path, trick: str) -> Measured:
    code = f"from tunerhub import cli\nfrom tunerhub.cpu import allocator\n{WITHOUT[trick]}\nexit(cli.main())"
    environment = {} if trick.endswith("small blocks") else NO_CACHE
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, environment):
        train = ["train", "--model", model, "--data", data, "--work-dir", folder]
        nodes = [f"dataset.cache_dir={folder}/cache", "train.hooks.report=null"]
        return measure([sys.executable, "-c", code, *train, "--cfg", *nodes], folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tricks", nargs="+", choices=list(WITHOUT)[1:], default=list(WITHOUT)[1:])
    options = parser.parse_args()
    order, rounds = ["nothing", *options.tricks], []
    for _ in range(options.rounds):
        rounds.append({trick: run(options.model, options.data.resolve(), trick) for trick in order})
        order.reverse()  # A machine's speed drifts.
    for key, unit in (("train_seconds", 1), ("peak_memory_bytes", 1e9)):
        print(f"{key} with all: {statistics.median(runs['nothing'][key] for runs in rounds) / unit:.2f}")
        for trick in options.tricks:
            ratios = sorted(runs[trick][key] / runs["nothing"][key] for runs in rounds)
            print(f"  without {trick}: {statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
