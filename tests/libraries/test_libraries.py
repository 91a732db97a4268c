"""Runs that don't need a library work without it, and those that do say how to get it."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from support import chat, train, write_rows

from tunerhub import libraries

BROKEN = ("bitsandbytes", "datasets", "nltk", "openpyxl", "pyarrow", "rouge_score", "sacrebleu")
# Worse than an absent package, since peft and transformers find it and take it for usable.
STAND_IN = """
import traceback
with open("importers", "a") as log:
    print(next(one.filename for one in traceback.extract_stack()[-2::-1] if "importlib" not in one.filename), file=log)
raise ImportError("broken", name=__name__)
"""
PROGRAM = """
import contextlib, io, json, pathlib, sys
from tunerhub.cli import main

results, log = {}, pathlib.Path("importers")
for name, arguments in json.loads(sys.argv[1]).items():
    log.write_text("")
    with contextlib.redirect_stderr(io.StringIO()) as said:
        results[name] = main(arguments), said.getvalue(), log.read_text().splitlines()
pathlib.Path("results.json").write_text(json.dumps(results))
"""


def in_a_fresh_interpreter(commands):
    """Each command's status, its stderr, and the files that tried to import a broken library."""
    Path("broken").mkdir()
    for name in BROKEN:
        Path("broken", f"{name}.py").write_text(STAND_IN)
    path = os.pathsep.join(filter(None, [str(Path("broken").resolve()), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", PROGRAM, json.dumps(commands, default=str)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    return json.loads(Path("results.json").read_text())


@pytest.mark.slow
def test_lora_on_a_local_file_needs_none_of_them_and_what_does_names_the_install(llama, chats):
    data = write_rows("chats.jsonl", chats)
    Path("folder").mkdir()
    write_rows("folder/train.jsonl", chats)
    Path("table.parquet").write_bytes(b"PAR1")
    start, short = ["train", "--model", llama, "--data"], ["--cfg", "train.hooks.report.max_new_tokens=4"]
    working = {
        "train": [*start, data, "--val-data", write_rows("val.jsonl", [chat("Q", "A")]), "--work-dir", "run", *short],
        "eval": ["eval", "run", "--data", data],
        "chat": ["chat", "run", "--prompt", "Q", "--max-new-tokens", "2"],
        "export": ["export", "run", "--to", "adapter"],
        "merge": ["export", "run", "--to", "merged", "--merge"],
        "report": ["report", "run"],
    }
    needing = {
        "bitsandbytes qlora": [*start, data, "--cfg", "tuner.type=qlora"],
        "bitsandbytes optimizer": [*start, data, "--cfg", "train.optimizer.type=adamw_8bit"],
        "datasets folder": [*start, "folder"],
        "datasets hub": [*start, "someone/rows"],
        "pyarrow file": [*start, "table.parquet"],
        "rouge-score metric": ["eval", "run", "--data", data, "--metrics", "rouge"],
        "sacrebleu metric": ["eval", "run", "--data", data, "--metrics", "bleu"],
    }
    results = in_a_fresh_interpreter(working | needing)
    for name in working:
        status, said, importers = results[name]
        assert status == 0, said
        # peft 0.21 tries bitsandbytes as it is imported itself, and goes on without.
        assert [file for file in importers if not file.endswith("peft/helpers.py")] == [], name
    assert Path("run/report.html").is_file() and "warning" not in results["train"][1]
    for name in needing:
        status, said, _ = results[name]
        assert status == 2 and f"`pip install --upgrade {name.split()[0]}`" in " ".join(said.split()), said


def test_the_summary_leaves_out_a_package_that_is_not_installed(llama, chats, monkeypatch):
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: installed("no-such-one" if name == "datasets" else name))
    monkeypatch.setattr(libraries, "version", libraries.version.__wrapped__)
    versions = train(llama, chats, {"train.max_steps": 1}).summary["versions"]
    assert "datasets" not in versions and versions["peft"] == installed("peft")
