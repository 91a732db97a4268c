"""The docs' configs and code are run as they stand."""

import re
from pathlib import Path

import pytest
from support import load, train, write_rows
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


@pytest.mark.parametrize("text", blocks("data.md", "yaml"))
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
