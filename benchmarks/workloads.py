"""Seeded token ids with the lengths, targets and shared prefixes of real workloads, so that no data set is needed.

On random weights, what the tokens are doesn't matter. `workloads.py FILE.jsonl...` measures files of `messages` rows,
and prints a new workloads.json.
"""

import json
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SHAPES = Path(__file__).with_suffix(".json")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Ordinary tokens of `tunerhub.testing.tiny_tokenizer`.
IDS = range(3, 340)
Row = dict[str, list[int]]


class Shape(NamedTuple):
    length: int
    first_target: int
    targets: int
    like: int
    """The earlier row with which it has the longest prefix in common."""
    shared: int


def shapes() -> dict[str, list[Shape]]:
    return {name: [Shape(*row) for row in rows] for name, rows in json.loads(SHAPES.read_text()).items()}


def epoch(workload: str) -> list[Row]:
    draw, rows = random.Random(0), []
    for shape in shapes()[workload]:
        ids = rows[shape.like]["input_ids"][: shape.shared] if shape.shared else []
        taken = {token for row in rows for token in row["input_ids"][shape.shared :][:1]}
        ids.append(draw.choice([token for token in IDS if token not in taken]))  # So that it shares no more by chance.
        ids = (ids + draw.choices(IDS, k=shape.length))[: shape.length]
        targets = range(shape.first_target, shape.first_target + shape.targets)
        rows.append({"input_ids": ids, "labels": [token if at in targets else -100 for at, token in enumerate(ids)]})
    return rows


def write(workload: str, count: int, file: Path) -> None:
    """Epoch after epoch, each in a new order, so that as in real training no two updates have the same shape."""
    draw, rows, one = random.Random(0), [], epoch(workload)
    while len(rows) < count:
        rows += draw.sample(one, len(one))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows[:count]))


def measured(rows: list[Row]) -> list[Shape]:
    found = []
    for number, row in enumerate(rows):
        targets = [at for at, label in enumerate(row["labels"]) if label != -100]
        if targets[-1] - targets[0] >= len(targets):
            raise SystemExit(f"row {number + 1} has several answers, but a shape can hold only one.")
        common = [_shared(row["input_ids"], other["input_ids"]) for other in rows[:number]] or [0]
        found.append(Shape(len(row["input_ids"]), targets[0], len(targets), common.index(max(common)), max(common)))
    return found


def _shared(first: list[int], second: list[int]) -> int:
    most = min(len(first), len(second))
    return next((at for at in range(most) if first[at] != second[at]), most)


def encoded(file: Path) -> list[Row]:
    command = [sys.executable, "-m", "tunerhub", "preview", "--model", TOKENIZER, "--data", file, "--json"]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


if __name__ == "__main__":
    found = {file.stem: measured(encoded(file)) for file in map(Path, sys.argv[1:])}
    print(json.dumps(found, separators=(",", ":")).replace("]],", "]],\n"))
