"""The cache's bound, and what it spares."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import pairs, prepared, write_rows

from tunerhub.preprocessors import pipeline

CACHE = Path("cache")
# Stands for another run, which maps an entry and goes on until its input ends.
READER = """
import mmap, sys
from tunerhub.data.cache import mark_in_use
with open(sys.argv[1], "rb") as file:
    mark_in_use(file)
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
print(flush=True)
sys.stdin.read()
"""


def entries():
    return {path for path in CACHE.glob("*") if path.is_dir()}


@pytest.fixture
def encode(llama):
    """A corpus of a little over 8,000 bytes in the cache. Returns its data, and the entries that are new."""

    def run(number, most=1e9):
        gc.collect()
        before, rows = entries(), write_rows(f"{number}.jsonl", [{"input_ids": [number + 5] * 100}] * 10)
        data = prepared(llama, rows, {"dataset.cache_dir": str(CACHE), "dataset.cache_gb": most / 1e9})
        return data, entries() - before

    return run


def test_the_least_recently_used_entries_go(encode):
    made = [encode(number)[1].pop() for number in range(3)]
    for age, folder in enumerate(made):
        for path in folder.iterdir():
            os.utime(path, (age, age))
    encode(0)
    new = encode(3, most=20_000)[1]
    assert entries() == {made[0], *new}
    assert sum(path.stat().st_size for path in CACHE.rglob("*") if path.is_file()) <= 20_000


def test_an_entry_stays_as_long_as_this_process_uses_it(encode):
    data, used = encode(0, most=0)
    assert used and encode(1, most=0)[1] | used == entries()
    assert pairs(data.train)[0][0] == [5] * 100
    del data
    assert encode(2, most=0)[1] == entries()


def test_an_entry_stays_until_the_process_that_uses_it_is_killed(encode):
    [used] = encode(0)[1]
    with subprocess.Popen(
        [sys.executable, "-c", READER, used / "ids"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        encode(1, most=0)
        assert used in entries()
        other.kill()
    encode(2, most=0)
    assert used not in entries()


def test_only_our_own_files_go(encode):
    [annotated], [elsewhere] = encode(0)[1], encode(1)[1]
    unfinished = Path(shutil.copytree(elsewhere, CACHE / f".partial-{'b' * 32}"))
    (unfinished / "manifest.json").unlink()
    shutil.copytree(elsewhere, CACHE / "backup")
    elsewhere.symlink_to(Path(shutil.move(elsewhere, "moved")).absolute())
    (CACHE / ("a" * 32)).mkdir()
    for path in (annotated / "NOTES.md", CACHE / "notes.txt", CACHE / ("a" * 32) / "manifest.json"):
        path.write_text("{}")
    (annotated / "ids").write_bytes(b"damaged")
    theirs = {path for top in (CACHE, Path("moved")) for path in top.rglob("*") if path.suffix != ".lock"}
    assert pairs(encode(0, most=0)[0].train)[0][0] == [5] * 100
    assert {path for path in theirs if not path.exists()} == {
        path for path in theirs if path.is_relative_to(unfinished)
    }


@pytest.mark.parametrize("name", ["preprocessors/formats/new.py", "preprocessors/new.jinja", "data/readers/new.py"])
def test_the_key_covers_all_of_the_encoding_code(encode, monkeypatch, name):
    file = Path("package", name)
    file.parent.mkdir(parents=True)
    Path("package/textfile.py").touch()
    monkeypatch.setattr(pipeline, "_PACKAGE", Path("package"))
    for text in ("before", "after"):
        file.write_text(text)
        assert encode(0)[1]
