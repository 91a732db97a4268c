"""The docs' configs and code are run as they stand."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import load, metrics, summary, train, write_rows
from transformers import AutoTokenizer

import tunerhub

DOCS = Path(__file__).parent.parent / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_listed_nodes_are_all_the_fixed_ones_with_their_defaults():
    [text] = blocks("configuration.md", "yaml")
    Path("a.yaml").write_text(text)
    defaults = tunerhub.load_config()
    assert tunerhub.load_config("a.yaml") == defaults
    assert all(f"\n  {key}:" in text for node in ("model", "dataset", "train") for key in defaults[node])


@pytest.mark.parametrize("text", blocks("data.md", "yaml") + blocks("hubs.md", "yaml"))
def test_a_config_is_valid(text):
    Path("a.yaml").write_text(text)
    assert tunerhub.load_config("a.yaml") != tunerhub.load_config()


def test_the_python_examples_run(llama, chats):
    api, hook = blocks("plugins.md", "python")
    Path("recipe.yaml").write_text("train: {batch_size: 5}")
    write_rows("chats.jsonl", chats)
    names = {
        "model_name": llama,
        "model": load(llama),
        "tokenizer": AutoTokenizer.from_pretrained(llama),
        "rows": chats,
    }
    exec(api, names)
    assert names["result"].steps == 4
    exec(hook, {"__name__": "notebook"})
    assert train(llama, chats, {"train.hooks.good_enough.loss": 99, "train.max_steps": 5}).steps == 1


@pytest.mark.slow
def test_the_example_package_builds_installs_passes_its_tests_and_trains(cli, llama, chats, monkeypatch):
    page = (DOCS / "plugin-package.md").read_text()
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL | re.MULTILINE):
        Path("package", name).parent.mkdir(parents=True, exist_ok=True)
        Path("package", name).write_text(content)
    site = str(Path("site").absolute())
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--disable-pip-version-check"]
    for command in (["pip", "install", *offline, "--target", site, "."], ["pytest"]):
        options = {"cwd": "package", "env": os.environ | {"PYTHONPATH": site}, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, "-m", *command], **options)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "2 passed" in done.stdout

    monkeypatch.syspath_prepend(site)
    write_rows("chats.jsonl", chats)
    [script] = blocks("plugin-package.md", "sh")
    lines = script.replace("\\\n", "").replace("MODEL", shlex.quote(str(llama))).splitlines()
    listed, explained, trained = (cli(*shlex.split(line)[1:]) for line in lines)
    assert "tunerhub-focal" in listed[1] and "to this power" in explained[1] and trained[0] == 0
    assert [row["lr"] for row in metrics()] == pytest.approx([2e-4 / step**0.5 for step in (1, 2, 3, 4)])
    assert summary()["versions"]["tunerhub-focal"] == "0.1.0"
