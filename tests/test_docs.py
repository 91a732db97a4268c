"""The docs' configs, commands and links are valid. test_how_to.py and test_plugin_docs.py run their examples."""

import json
import re
from pathlib import Path

import pytest
import reference
from jsonschema import Draft202012Validator
from omegaconf import OmegaConf
from pages import DOCS, ROOT, blocks, commands, write_files
from support import merged_alone

import tunerhub
from tunerhub import registry
from tunerhub.cli.arguments import parse
from tunerhub.compat.modelscope.translation import from_flag
from tunerhub.config import yaml_text
from tunerhub.config.layers import from_command_line, from_python

PAGES = sorted([ROOT / "README.md", *DOCS.rglob("*.md"), *ROOT.glob("plugins/*/README.md")])
SCHEMA = Draft202012Validator(json.loads((ROOT / "configs" / "schema.json").read_text()))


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
def test_a_pages_configs_and_commands_are_valid(page, monkeypatch):
    if page.name == "extras.md":  # It names a file that it shows.
        write_files(page)
    else:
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def check_command(arguments):
    """Its flags have parsed. Its nodes and names must exist too."""
    flags = [from_flag(flag, value) for flag, value in arguments.modelscope]
    merged_alone([*flags, from_command_line(getattr(arguments, "cfg", None) or ())]).root.build()
    for name in getattr(arguments, "metrics", None) or ():
        registry.resolve("metrics", name)
    if hasattr(arguments, "name"):
        registry.resolve(arguments.kind, arguments.name)
    assert all(Path(file).exists() for file in getattr(arguments, "files", ()) if file.startswith("configs/"))
