"""A stream on two ranks against one process. All the cases share one launch."""

import json
from pathlib import Path

import pytest
from launching import run_cases
from pair_support import preference_rows
from stream_support import STREAMED, numbered, shards
from support import PLAIN_SGD, chat, conversations, load, summary, train, weight_gap, write_rows

pytestmark = pytest.mark.slow

BASE = PLAIN_SGD | STREAMED | {"train.shuffle": True, "dataset.shuffle_buffer": 10, "train.max_steps": 8}
COUNTING = """
import os, tunerhub

class Counting(tunerhub.PreprocessorPlugin):
    def edit_example(self, example, preprocessor):
        with open(f"encoded.{os.environ.get('RANK')}", "a") as file:
            file.write(".")
        return example
"""


def test_two_ranks_share_the_encoding_and_equal_one_process(llama, python):
    shards("corpus", 3, 7)
    write_rows("corpus/long.jsonl", [chat("one " * 200, "two")])
    mixed = [{"name": "corpus", "weight": 3}, write_rows("other.jsonl", conversations(5))]
    lossy = BASE | {"dataset.val_size": 2, "preprocessor.sequence_length": 128, "dataset.max_dropped": 1}
    write_rows("pairs.jsonl", preference_rows(9))
    # Of 32 sources the first 32 rows each are looked at, so the bad row is met only in training, and by rank 1.
    bad = [
        write_rows("bad.jsonl", [*numbered(38), {"messages": 7}, *numbered(1)]),
        *[write_rows("one.jsonl", numbered(1))] * 31,
    ]
    Path("counting.py").write_text(COUNTING)
    counted = {"preprocessor.plugins.counting.type": "counting.py:Counting", "train.max_steps": 5}
    late = {"train.shuffle": False, "train.batch_size": 15}
    cases = {
        "mixed": {"data": mixed, "cfg": lossy | {"train.max_steps": 5}},
        "packs": {"data": mixed, "cfg": lossy | {"train.max_steps": 2, "train.pack_length": "auto"}},
        "dpo": {"data": "pairs.jsonl", "cfg": BASE | {"train.max_steps": 3}},
        "counted": {"data": write_rows("even.jsonl", numbered(20, 10)), "cfg": BASE | counted},
        "bad": {"data": bad, "cfg": BASE | late},
    }
    named = {name: case | {"model": str(llama), "work_dir": name} for name, case in cases.items()}
    run_cases(named, 2, 300, python)
    outcomes = {
        name: {json.loads(Path(f"{name}.{rank}.json").read_text())["outcome"] for rank in (0, 1)} for name in cases
    }
    [refusal] = outcomes.pop("bad")
    assert outcomes == {name: {"finished"} for name in outcomes}

    train(llama, mixed, lossy, work_dir="mixed", resume=True)
    train(llama, mixed, lossy, work_dir="alone")
    assert weight_gap(load("mixed/model"), load("alone/model")) < 1e-5
    assert all(summary("mixed")[key] == summary("alone")[key] for key in ("dropped", "stream", "audit"))

    train(llama, mixed, lossy, {"train.max_steps": 2, "train.pack_length": "auto"}, work_dir="packs-alone")
    assert weight_gap(load("packs/model"), load("packs-alone/model")) < 1e-5

    train(llama, "pairs.jsonl", BASE, {"train.max_steps": 3}, work_dir="dpo-alone")
    assert weight_gap(load("dpo/model"), load("dpo-alone/model")) < 1e-5

    assert [len(Path(f"encoded.{rank}").read_text()) for rank in (0, 1)] == [20 + 10] * 2  # The sample, and a half.
    assert "bad.jsonl, line 39" in refusal and Path("bad/checkpoints/step-000002").is_dir()
