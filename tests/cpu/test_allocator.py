import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the cache is glibc's")

SCRIPT = """
import json, os, sys
from pathlib import Path
from tunerhub import cli

cli.allocator.GPU_DEVICES = [Path("gpu")]

def main():
    at_start = open("/proc/self/environ").read()
    seen = {"off": "tcache_count" in at_start, "for_children": os.environ.get("GLIBC_TUNABLES"), "parent": os.getppid()}
    print(json.dumps(seen | {"arguments": sys.argv[1:], "input": sys.stdin.read()}))

cli.main = main
cli.command()
"""


def seen(*arguments, **variables):
    Path("script.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"} | variables
    command = [sys.executable, *arguments]
    return json.loads(subprocess.run(command, input="rows", env=environment, text=True, capture_output=True).stdout)


def test_training_starts_again_as_the_same_process_with_its_arguments_and_input():
    arguments = ["train", "--cfg", "a=two words", "", "猫"]
    expected = {"off": True, "for_children": None, "parent": os.getpid(), "arguments": arguments, "input": "rows"}
    assert seen("script.py", *arguments) == expected


@pytest.mark.parametrize("command", [("script.py", "config"), ("-m", "cProfile", "-o", "out", "script.py", "train")])
def test_other_commands_and_a_profiled_one_are_not_started_again(command):
    assert seen(*command)["off"] is False


def test_a_machine_with_a_gpu_keeps_the_cache():
    Path("gpu").touch()
    assert seen("script.py", "train")["off"] is False


def test_the_collector_is_on_again_after_a_commands_imports():
    code = "import gc, tunerhub.cli; tunerhub.cli.main(['list', 'optimizers']); print(gc.isenabled())"
    assert subprocess.run([sys.executable, "-c", code], text=True, capture_output=True).stdout.endswith("True\n")


def test_the_users_own_tunables_stay():
    found = seen("script.py", "train", GLIBC_TUNABLES="glibc.malloc.arena_max=2")
    assert (found["off"], found["for_children"]) == (False, "glibc.malloc.arena_max=2")
