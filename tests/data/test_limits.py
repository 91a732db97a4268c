"""Input that would take all memory is refused by a stated limit, in a process that has little."""

import gzip
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from support import chat, prepared

from tunerhub import UserError

pytestmark = pytest.mark.slow

MEGABYTE, MEGABYTES = b"a" * (1 << 20), 1100
READ = """
import resource, sys
from tunerhub import UserError, load_config
from tunerhub.data.sources import open_source
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (800 << 20),) * 2)
for name in sys.argv[1:]:
    try:
        load_config(name) if name.endswith("yaml") else list(open_source(name, "train", frozenset(["text"])).rows())
    except UserError as error:
        print(error)
"""


def packed(name, start):
    Path(name).write_bytes(gzip.compress(start) + gzip.compress(MEGABYTE) * MEGABYTES)
    return name


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["HERE"])
    book.save("small.xlsx")
    with zipfile.ZipFile("small.xlsx") as small, zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED, True, 1) as large:
        for name in small.namelist():
            before, found, after = small.read(name).partition(b"HERE")
            with large.open(name, "w") as file:
                file.writelines([before, *[MEGABYTE] * (MEGABYTES if found else 0), after])
    return "a.xlsx"


def references():
    hooks = [
        f"    h{depth}: {{type: export, to: '{f'${{train.hooks.h{depth - 1}.to}}' * 9}'}}" for depth in range(1, 11)
    ]
    Path("a.yaml").write_text("\n".join(["train:", "  hooks:", "    h0: {type: export, to: aaaaaaaaaa}", *hooks]))
    return "a.yaml"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_small_files_that_unfold_to_gigabytes_are_refused():
    starts = {"a.jsonl.gz": b'{"text": "', "a.json.gz": b'[{"text": "', "a.csv.gz": b"text\n", "a.txt.gz": b""}
    names = [*map(packed, starts, starts.values()), workbook(), references()]
    done = subprocess.run([sys.executable, "-c", READ, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, message in zip(names, done.stdout.splitlines(), strict=True):
        assert name in message and "limit" in message and "fits in memory" not in message


def test_a_conversation_too_long_to_encode_in_bounded_memory_is_refused(llama):
    with pytest.raises(UserError, match=r"row 1: .* 2,000,000"):
        prepared(llama, [chat("Q", "a " * 7_500_000)])
