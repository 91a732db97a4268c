"""The docs' configs and code are run as they stand."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import reference
from jsonschema import Draft202012Validator
from omegaconf import OmegaConf
from support import load, merged_alone, metrics, summary, train, write_rows
from transformers import AutoTokenizer

import tunerhub
from tunerhub import registry
from tunerhub.cli.arguments import parse
from tunerhub.compat.modelscope.translation import from_flag
from tunerhub.config import yaml_text
from tunerhub.config.layers import from_command_line, from_python

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = sorted([ROOT / "README.md", *DOCS.glob("*.md"), *ROOT.glob("plugins/*/README.md")])
SCHEMA = Draft202012Validator(json.loads((ROOT / "configs" / "schema.json").read_text()))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_listed_nodes_are_all_the_fixed_ones_with_their_defaults():
    [text] = blocks("configuration.md", "yaml")
    Path("a.yaml").write_text(text)
    defaults = tunerhub.load_config()
    assert tunerhub.load_config("a.yaml") == defaults
    assert all(f"\n  {key}:" in text for node in ("model", "dataset", "train") for key in defaults[node])


def test_the_generated_files_are_fresh():
    assert [path.name for path, text in reference.files().items() if path.read_text() != text] == [], "run `make docs`"


def test_the_schema_takes_the_defaults_and_refuses_mistakes():
    assert SCHEMA.is_valid(merged_alone([]).root.as_dict())
    assert SCHEMA.is_valid({"tuner": "qlora", "dataset": {"train": "a.csv", "val": "${dataset.train}"}})
    wrong = [{"modle": {}}, {"tuner": {"type": "lora", "bits": 4}}, {"train": {"hooks": {"checkpoint": {"keep": "x"}}}}]
    assert not any(map(SCHEMA.is_valid, wrong))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_configs_commands_and_links_are_valid(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for text in blocks(page, "yaml"):
        merged_alone([from_python(page.name, yaml_text.load(text, page.name))]).root.build()
        SCHEMA.validate(OmegaConf.to_container(OmegaConf.create(text)))
    for script in blocks(page, "sh"):
        for words in commands(script):
            if words[0] == "make":
                assert re.search(rf"^{words[1]}:", Path("Makefile").read_text(), re.MULTILINE)
            elif words[0] == "tunerhub" and page.name != "plugin-package.md":  # Its own test runs those.
                check_command(parse(words[1:]))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert linked.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in titles),
        ]


def commands(script):
    lines = script.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def check_command(arguments):
    """Its flags have parsed. Its nodes and names must exist too."""
    flags = [from_flag(flag, value) for flag, value in arguments.modelscope]
    merged_alone([*flags, from_command_line(getattr(arguments, "cfg", None) or ())]).root.build()
    for name in getattr(arguments, "metrics", None) or ():
        registry.resolve("metrics", name)
    if hasattr(arguments, "name"):
        registry.resolve(arguments.kind, arguments.name)
    assert all(Path(file).exists() for file in getattr(arguments, "files", ()) if file.startswith("configs/"))


@pytest.mark.slow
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
def test_the_example_package_builds_installs_passes_its_tests_and_trains(cli, python, llama, chats, monkeypatch):
    page = (DOCS / "plugin-package.md").read_text()
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL | re.MULTILINE):
        Path("package", name).parent.mkdir(parents=True, exist_ok=True)
        Path("package", name).write_text(content)
    site = str(Path("site").absolute())
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--disable-pip-version-check"]
    for command in (["pip", "install", *offline, "--target", site, "."], ["pytest"]):
        options = {"cwd": "package", "env": os.environ | {"PYTHONPATH": site}, "capture_output": True, "text": True}
        done = subprocess.run([python, "-m", *command], **options)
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
