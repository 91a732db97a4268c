"""The docs are the promise for Python names: each one is shown, exists as written, and its examples run."""

import ast
import inspect
import json
import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from pages import DOCS, ROOT, blocks, commands, write_files
from support import (
    PLAIN_SGD,
    chat,
    load,
    metrics,
    summary,
    textbook_example,
    textbook_loss,
    train,
    weight_gap,
    write_rows,
)
from transformers import AutoTokenizer

import tunerhub
from tunerhub import registry, testing
from tunerhub.component import Component
from tunerhub.config import yaml_text

FOR_DEVELOPERS = ("architecture.md", "benchmarks.md", "contributing.md")
USER_DOCS = "\n".join(
    page.read_text() for page in (ROOT / "README.md", *DOCS.rglob("*.md")) if page.name not in FOR_DEVELOPERS
)
MODULES = {"tunerhub": tunerhub, "tunerhub.testing": testing}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def documented_members():
    """A table that is headed "In `Owner`" has members in its first column: `name`, `name = value` or `name(...)`."""
    members = {}
    for owner, rows in re.findall(r"^\| In `([\w.]+)` \|.*\n\|[-|]+\n((?:\|.*\n)+)", USER_DOCS, re.MULTILINE):
        for row in rows.splitlines():
            members.setdefault(owner, []).extend(re.findall("`(.*?)`", row.split("|")[1]))
    return members


MEMBERS = documented_members()


def has_member(owner, name):
    """Also a field without a default, or an attribute that a method sets."""
    if hasattr(owner, name) or any(name in inspect.get_annotations(base) for base in getattr(owner, "__mro__", ())):
        return True
    nodes = ast.walk(ast.parse(inspect.getsource(owner)))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return f"self.{name}" in map(ast.unparse, stored)


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters if parameter.name != "self"]


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_shown(module):
    shown = set(re.findall(r"(?:`|\btunerhub\.)(\w+)", USER_DOCS))
    for imported in re.findall(r"^from tunerhub import (.*)", USER_DOCS, re.MULTILINE):
        shown.update(imported.split(", "))
    assert [name for name in MODULES[module].__all__ if name not in shown] == []


def test_every_base_class_has_a_table_of_members():
    public = [getattr(tunerhub, name) for name in tunerhub.__all__]
    bases = [cls for cls in public if Component in getattr(cls, "__bases__", ())]
    assert {cls.kind for cls in bases} == set(registry.NOUNS)
    assert [cls.__name__ for cls in bases if cls.__name__ not in MEMBERS] == []


@pytest.mark.parametrize("title", MEMBERS)
def test_documented_members_exist_as_written(title):
    owner = MODULES.get(title) or getattr(tunerhub, title)
    for written in MEMBERS[title]:
        name, rest = re.fullmatch(r"(\w+)(.*)", written).groups()
        assert name == title or has_member(owner, name), written
        if rest.startswith("("):
            function = owner if name == title else getattr(owner, name)
            assert arguments_of(function) == arguments_of(eval(f"lambda {rest[1:-1]}: None")), written
        elif rest:
            assert getattr(owner, name) == ast.literal_eval(rest.removeprefix(" = ")), written


def test_a_hook_is_given_the_documented_types(llama, chats):
    given = []

    @tunerhub.register("hooks", "looking")
    class Looking(tunerhub.Hook):
        def after_step(self, run):
            given.append(run)

    result = train(llama, write_rows("chats.jsonl", chats), {"train.hooks.looking": {}, "tuner.rank": 2})
    [run] = given
    example = run.data.train[0]
    objects = [result, run, run.settings, run.update, run.data, run.data.stats, run.data.train, example]
    for thing in [*objects, example.sequences[0], run.data.preprocessor]:
        [title] = [title for title in MEMBERS if title not in MODULES and isinstance(thing, getattr(tunerhub, title))]
        names = {re.match(r"\w+", written)[0] for written in MEMBERS[title]} - {title}
        assert [name for name in names if not hasattr(thing, name)] == []
    assert (run.settings.tuner.name, run.settings.tuner.options.rank) == ("lora", 2)
    assert str(run.data.train.place(0)).endswith("chats.jsonl, line 1")
    assert {"level", "message", "rows", "first"} <= vars(run.data.stats.findings[0]).keys()


@pytest.mark.slow
def test_the_python_examples_run(llama, chats):
    api, hook = blocks("plugins.md", "python")
    Path("recipe.yaml").write_text("train: {batch_size: 5, hooks: {report: null}}")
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


def install_in_place(monkeypatch):
    """What an editable install leaves behind. test_how_to.py builds and installs a real wheel."""
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    folder = Path("src", f"{project['name'].replace('-', '_')}-{project['version']}.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(Path("src").absolute())


@pytest.mark.slow
def test_the_example_package_passes_its_tests_and_trains(cli, llama, chats, monkeypatch, tmp_path):
    write_files("plugin-package.md")
    install_in_place(monkeypatch)
    Path("tunerhub.yaml").write_text("train: {hooks: {report: null}}")
    its_tests = runpy.run_path("tests/test_focal.py")
    its_tests["test_the_contracts"]()
    its_tests["test_the_loss_is_below_cross_entropy"](tmp_path)

    write_rows("chats.jsonl", chats)
    [script] = blocks("plugin-package.md", "sh")
    script = script.replace("MODEL", shlex.quote(str(llama)))
    listed, explained, trained = (cli(*words[1:]) for words in commands(script))
    assert "tunerhub-focal" in listed[1] and "to this power" in explained[1] and trained[0] == 0
    assert [row["lr"] for row in metrics()] == pytest.approx([2e-4 / step**0.5 for step in (1, 2, 3, 4)])
    assert summary()["versions"]["tunerhub-focal"] == "0.1.0"


@pytest.fixture
def extras_page(monkeypatch):
    write_files("extras.md")
    testing.tiny_model(MODEL)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("weighted", None)


def rows_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def weighted_loss(model, rows):
    """On stock transformers, one unpadded row at a time."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    total = targets = 0
    for row in rows:
        ids, labels = textbook_example(tokenizer, chat(row["prompt"], row["completion"]))
        count = int((labels != -100).sum())
        total = total + row["weight"] * count * textbook_loss(model, [(ids, labels)])
        targets += count
    return total / targets


def weighted_textbook(epochs):
    model = load(MODEL)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rows = rows_of("rows.jsonl")
    for batch in [rows[:2], rows[2:]] * epochs:
        weighted_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def succeeds(cli, *arguments):
    status, out, err = cli(*arguments)
    assert status == 0, err
    return out


@pytest.mark.parametrize("named_by", ["register", "file"])
def test_the_weighted_loss_trains_resumes_and_evaluates_as_a_textbook_does(cli, extras_page, named_by):
    nodes = PLAIN_SGD | {"tuner": "full", "train.batch_size": 2}
    Path("sgd.yaml").write_text(yaml_text.dump(nodes))
    job = ["job.yaml", "sgd.yaml"]
    if named_by == "register":
        runpy.run_path("weighted.py", run_name="weighted")
        job = ["sgd.yaml", "--model", MODEL, "--data", "rows.jsonl", "--val-data", "held-out.jsonl"]
        job += ["--cfg", "trainer.type=weighted_loss"]

    succeeds(cli, "train", *job, "--work-dir", "run")
    assert weight_gap(load("run/model"), weighted_textbook(epochs=1)) < 1e-5
    assert "resuming from" in cli("train", "--work-dir", "run", "--resume", "--cfg", "train.max_epochs=2")[2]
    expected = weighted_textbook(epochs=2)
    assert weight_gap(load("run/model"), expected) < 1e-5

    flags = []
    for _ in range(2 if named_by == "file" else 0):
        status, _, err = cli("eval", "run", *flags)
        assert status == 2 and "never runs a file" in err
        flags += shlex.split(re.search("add (--cfg .*?); or", err)[1])
    for file, data in {"held-out.jsonl": [], "rows.jsonl": ["--data", "rows.jsonl"]}.items():
        loss = json.loads(succeeds(cli, "eval", "run", "--json", *data, *flags))["metrics"]["loss"]
        assert loss == pytest.approx(weighted_loss(expected, rows_of(file)).item(), rel=1e-4)


def test_the_python_of_the_extras_page_runs(extras_page):
    Path("tunerhub.yaml").write_text("train: {hooks: {report: null}}")
    names = {}
    exec(blocks("extras.md", "python")[1], names)
    result = names["result"]
    expected = weighted_loss(load(result.model_dir), rows_of("held-out.jsonl")).item()
    assert result.metrics["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_the_commands_of_the_extras_page_run(cli, extras_page):
    [script] = blocks("extras.md", "sh")
    preview, training, evaluation = (words[1:] for words in commands(script))
    assert "extras: {'weight': 2.0}" in succeeds(cli, *preview)
    succeeds(cli, *training, "--cfg", "train.hooks.report=null")
    expected = weighted_loss(load("runs/weighted/model"), rows_of("held-out.jsonl")).item()
    assert json.loads(succeeds(cli, *evaluation, "--json"))["metrics"]["loss"] == pytest.approx(expected, rel=1e-5)

    status, _, err = cli(*training, "--work-dir", "other", "--cfg", "preprocessor={type: chat, ignore: [weight]}")
    assert status == 2 and "needs the extra 'weight'" in err
