"""How long a streamed corpus takes to its first step, and in how much memory, by its size. See docs/benchmarks.md."""

import argparse
import csv
import gzip
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

FORMATS = ("jsonl", "jsonl.gz", "csv", "txt", "parquet")
BLOCK_BYTES = 250_000
MOST_SECONDS_MORE, MOST_MEMORY_RATIO = 10, 1.1

MAKE_MODEL = "import sys; from tunerhub.testing import tiny_model; tiny_model(sys.argv[1])"
FIRST_STEP = """
import json, sys, time, tunerhub
from tunerhub.cpu import host

@tunerhub.register("hooks", "stopwatch")
class Stopwatch(tunerhub.Hook):
    def after_step(self, run):
        print(json.dumps([time.time(), host.peak_bytes()]))
        run.stop("measured")

cfg = {"dataset.streaming": True, "train.max_steps": 100_000, "preprocessor.sequence_length": 256}
cfg |= {"train.hooks.stopwatch": {}, "train.hooks.report": None}
tunerhub.train(model=sys.argv[1], data=sys.argv[2], work_dir=sys.argv[3], cfg=cfg)
"""


def blocks_of_texts(size: int, row_bytes: int) -> Iterator[list[str]]:
    """Made-up words. Each text starts with a number of its own, so no two are equal."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 8))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=row_bytes // 6)) for _ in range(max(1, BLOCK_BYTES // row_bytes))]
    for block in range(max(1, round(size / sum(map(len, texts))))):
        yield [f"{block}.{number} {text}" for number, text in enumerate(texts)]


def write_file(path: Path, kind: str, size: int, row_bytes: int) -> None:
    """`size` is of the text, before any compression."""
    blocks = blocks_of_texts(size, row_bytes)
    if kind == "parquet":
        import pyarrow.parquet

        schema = pyarrow.schema({"text": pyarrow.string()})
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while group := [text for _, block in zip(range(400), blocks, strict=False) for text in block]:
                writer.write_table(pyarrow.table({"text": group}))
        return
    with gzip.open(path, "wt", 1) if kind.endswith(".gz") else path.open("w", newline="") as file:
        file.write("text\r\n" if kind == "csv" else "")
        for texts in blocks:
            if kind == "csv":
                csv.writer(file).writerows([text] for text in texts)
            else:
                file.writelines(f"{text}\n\n" if kind == "txt" else f'{{"text": "{text}"}}\n' for text in texts)


def write_corpus(folder: Path, size: int, options: argparse.Namespace) -> Path:
    if (free := shutil.disk_usage(folder.parent).free) < 1.2 * size:
        raise SystemExit(f"error: the corpus takes {size / 1e9:.1f} GB, but {free / 1e9:.1f} are free. Set TMPDIR.")
    folder.mkdir()
    for number in range(options.files):
        path = folder / f"shard-{number:05}.{options.format}"
        write_file(path, options.format, size // options.files, options.row_bytes)
    return folder


def first_step(model: Path, corpus: Path) -> tuple[float, int]:
    """The seconds from the start of a process to the end of its first step, and its peak memory by then."""
    with tempfile.TemporaryDirectory() as run:
        started = time.time()
        done = subprocess.run([sys.executable, "-c", FIRST_STEP, model, corpus, run], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    ended, peak = json.loads(done.stdout.splitlines()[-1])
    return ended - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small-mb", type=float, default=5)
    parser.add_argument("--large-mb", type=float, default=5000)
    parser.add_argument("--format", choices=FORMATS, default="jsonl")
    parser.add_argument("--files", type=int, default=1, help="how many each corpus is in")
    parser.add_argument("--row-bytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    sizes = {"small": options.small_mb, "large": options.large_mb}
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in sizes}
    with tempfile.TemporaryDirectory() as scratch:
        # A process's peak memory starts at that of its parent, so this one does no work of its own.
        model = Path(scratch, "model")
        subprocess.run([sys.executable, "-c", MAKE_MODEL, model], check=True, capture_output=True)
        with ProcessPoolExecutor(1) as pool:
            for name, megabytes in sizes.items():
                pool.submit(write_corpus, Path(scratch, name), int(megabytes * 1e6), options).result()
        for _ in range(options.rounds):
            for name in sizes:
                runs[name].append(first_step(model, Path(scratch, name)))

    print(f"{options.format}, in {options.files:,} files, with rows of {options.row_bytes:,} bytes")
    seconds = {name: statistics.median(taken for taken, _ in results) for name, results in runs.items()}
    memory = {name: statistics.median(peak for _, peak in results) for name, results in runs.items()}
    for name, megabytes in sizes.items():
        spread = f"{min(runs[name])[0]:.1f} to {max(runs[name])[0]:.1f}"
        print(f"{megabytes:9,g} MB{seconds[name]:7.1f} s ({spread}){memory[name] / 1e6:7,.0f} MB of memory")
    more, ratio = seconds["large"] - seconds["small"], memory["large"] / memory["small"]
    print(f"the large corpus: {more:+.1f} s, and {ratio:.2f} times the memory")
    if more > MOST_SECONDS_MORE or ratio > MOST_MEMORY_RATIO:
        raise SystemExit(f"error: that is over {MOST_SECONDS_MORE} s more, or {MOST_MEMORY_RATIO} times the memory.")


if __name__ == "__main__":
    main()
