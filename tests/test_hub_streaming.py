"""Streaming a hub's set, through the real client and a server on this machine."""

import gzip
import json
import random
import subprocess
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from stream_support import numbered
from support import metrics, train, write_rows
from test_hub import card, previewed, push_set

pytestmark = pytest.mark.slow

# `datasets` would also ask the hub's viewer, which is another host.
COMMAND = """
import datasets, sys, types, tunerhub.cli, tunerhub.data.stream.reader, tunerhub.hub.remote_file
from tunerhub.preprocessors.stream import sample
datasets.config.USE_PARQUET_EXPORT = False
tunerhub.hub.remote_file.BLOCK_BYTES, sample.PORTION_ROWS = 1 << 16, 8
tunerhub.data.stream.reader.time = types.SimpleNamespace(sleep=lambda seconds: None)
sys.exit(tunerhub.cli.main())
"""
NODES = {
    "dataset.streaming": True,
    "dataset.shuffle_buffer": 12,
    "preprocessor.ignore": ["notes"],
    "train.batch_size": 8,
    "train.lr_scheduler.type": "constant",
    "train.warmup_steps": 0,
    "train.hooks.report": None,
}


@pytest.fixture
def hub(warm_hub, warm):
    warm_hub.reset()
    warm_hub.python = warm
    return warm_hub


def streamed(hub, model, *arguments, **nodes):
    cfg = [
        f"{node}={value if isinstance(value, str) else json.dumps(value)}" for node, value in (NODES | nodes).items()
    ]
    command = [hub.python, "-c", COMMAND, *arguments, "--model", model, "--data", "me/set", "--cfg", *cfg]
    return subprocess.run(command, env=hub.environment(), capture_output=True, text=True)


def heavy(count, start=0):
    rng = random.Random(start)
    return [row | {"notes": rng.randbytes(3000).hex()} for row in numbered(count, start)]


def test_a_run_fetches_only_what_it_reads_outlasts_failures_and_resumes(hub, llama):
    Path("set").mkdir()
    write_rows("set/train-0.jsonl", heavy(1000))
    Path("set/train-1.jsonl.gz").write_bytes(gzip.compress(Path(write_rows("a", heavy(1000, 1000))).read_bytes()))
    commit = hub.push("me/set", Path("set"))
    train(llama, "set", NODES, {"train.max_steps": 5}, work_dir="local")
    run = "train", "--work-dir", "run", "--resume"

    hub.cut_off = [True, False, False, True, True, False, False, False, True]
    first = streamed(hub, llama, *run, **{"train.max_steps": 3})
    assert first.returncode == 0 and not hub.cut_off, first.stderr
    assert sum(hub.sent) < sum(path.stat().st_size for path in Path("set").iterdir()) / 3
    assert not list(hub.cache.rglob("train-*"))

    write_rows("set/train-0.jsonl", heavy(1000)[::-1])
    hub.push("me/set", Path("set"))
    moved = streamed(hub, llama, *run, **{"train.max_steps": 5})
    assert moved.returncode == 2 and f"Give its source `revision: {commit}`" in moved.stderr

    hub.commits["me/set", "main"] = hub.commits["me/set", commit]
    hub.serves_ranges = False
    last = streamed(hub, llama, *run, **{"train.max_steps": 5})
    assert last.returncode == 0, last.stderr
    assert [row["loss"] for row in metrics()] == pytest.approx([row["loss"] for row in metrics("local")], abs=1e-5)


def test_parquet_is_read_in_place_and_a_hub_that_keeps_failing_is_named(hub, llama):
    Path("set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(heavy(2000)), "set/train.parquet", row_group_size=50)
    hub.push("me/set", Path("set"))
    assert len(previewed(streamed(hub, llama, "preview", "--json"))) == 8
    assert 0 < sum(hub.sent) < Path("set/train.parquet").stat().st_size / 4

    hub.reset()
    Path("set/train.parquet").unlink()
    push_set(hub, {"train.jsonl": '{"text": "one"}\n'})
    hub.forbidden = {"train.jsonl"}
    failed = streamed(hub, llama, "preview", **{"dataset.retries": 2})
    assert failed.returncode == 1 and "me/set/train.jsonl can't be read" in failed.stderr, failed.stderr
    assert "403" in failed.stderr and "attempt 3" in failed.stderr


def test_a_set_that_only_datasets_can_read_is_refused(hub, llama):
    push_set(hub, {"a.csv": "Q,A\n", "README.md": card("a.csv", "column_names: [prompt, completion]")})
    refused = streamed(hub, llama, "preview")
    assert refused.returncode == 2 and "dataset.streaming can't read me/set" in refused.stderr, refused.stderr
