"""Hub ids, through the real clients and a server on this machine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import chat, pairs, prepared, summary, write_rows

from tunerhub.testing import tiny_model

pytestmark = pytest.mark.slow

# `datasets` would also ask the hub's viewer, which is another host.
COMMAND = (
    "import datasets, sys, tunerhub.cli; datasets.config.USE_PARQUET_EXPORT = False; sys.exit(tunerhub.cli.main())"
)


@pytest.fixture
def hub(warm_hub, warm):
    warm_hub.reset()
    warm_hub.python = warm
    return warm_hub


def tunerhub(hub, *arguments):
    return subprocess.run(
        [hub.python, "-c", COMMAND, *arguments], env=hub.environment(), capture_output=True, text=True
    )


def push_set(hub, files):
    for name, text in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(text)
    hub.push("me/set", Path("set"))


def line(prompt):
    return json.dumps({"prompt": prompt, "completion": "A"}) + "\n"


def previewed(done):
    assert done.returncode == 0, done.stderr
    return [tuple(json.loads(row).values()) for row in done.stdout.splitlines()]


def card(file, option):
    return f"---\nconfigs:\n- config_name: default\n  data_files: {file}\n  {option}\n---\n"


def test_a_plugin_fetches_a_models_shards_and_tokenizer(hub, chats):
    hub.push("me/model", Path(__file__).parents[1] / "plugins/tunerhub-chatglm/tests/data/chatglm3-6b")
    done = tunerhub(hub, "train", "--model", "me/model", "--data", write_rows("a.jsonl", chats), "--work-dir", "run")
    assert (done.returncode, summary()["examples"]) == (0, len(chats)), done.stderr
    assert list(hub.cache.rglob("config.json")) and not list(hub.cache.rglob("expected.safetensors"))


def test_a_hub_data_set_keeps_its_text_and_gives_the_right_split(hub, llama):
    Path("set").mkdir()
    Path("set/train.csv").write_text("prompt,completion\nNA,007\nNone,1.50\n")
    Path("set/test.csv").write_text("prompt,completion\nQ,A\n")
    hub.push("me/set", Path("set"))
    done = tunerhub(hub, "preview", "--json", "--model", llama, "--data", "me/set", "--val-data", "me/set")
    assert done.returncode == 0, done.stderr
    found = [tuple(json.loads(line).values()) for line in done.stdout.splitlines()]
    assert found == pairs(prepared(llama, [chat("NA", "007"), chat("None", "1.50")]).train)
    assert done.stderr == "data: 3 rows read as prompt/completion\n"
    missing = tunerhub(hub, "preview", "--model", llama, "--data", "me/sett")
    assert missing.returncode == 2 and "'me/sett' is not a file or folder" in missing.stderr


def test_several_subsets_are_one_source_and_text_is_streamed_by_lines(hub, llama):
    listed = "".join(f"- config_name: {name}\n  data_files: {name}.txt\n" for name in "abc")
    push_set(hub, {"README.md": f"---\nconfigs:\n{listed}---\n", "a.txt": "1\n2\n", "b.txt": "3\n", "c.txt": "4\n"})
    one, two, four = pairs(prepared(llama, [{"text": text} for text in "124"]).train)

    def shown(options, *nodes):
        data = f"dataset.train=[{{name: me/set, subset: [c, a], {options}}}]"
        return previewed(tunerhub(hub, "preview", "--json", "--model", llama, "--cfg", data, *nodes))

    assert shown("sample: 6") == [four, four, one, one, two, two]
    assert shown("format: lines", "dataset.streaming=true", "train.max_steps=1") == [four, one, two]


def test_a_run_resumes_on_its_own_commit_after_the_branch_has_moved(hub, chats):
    first = tiny_model("first")
    (first / "configuration.json").write_text('{"train": {"batch_size": 3}}')
    commit = hub.push("me/model", first)
    data = write_rows("a.jsonl", chats)
    arguments = ["train", "--model", "me/model", "--data", data, "--work-dir", "run", "--resume"]
    assert tunerhub(hub, *arguments).returncode == 0
    hub.push("me/model", tiny_model("second", seed=1))
    done = tunerhub(hub, *arguments, "--cfg", "train.max_epochs=2")
    assert (done.returncode, summary()["steps"]) == (0, 6), done.stderr
    config = json.loads(Path("run/model/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("me/model", commit)
    assert commit in Path("run/config.yaml").read_text()
    missing = tunerhub(hub, "train", "--model", "me/modle", "--data", "a.jsonl")
    assert missing.returncode == 2 and "neither a folder nor a model on the hub" in missing.stderr


def test_a_gated_model_says_how_to_get_in(hub, llama, chats):
    hub.push("me/gated", llama)
    done = tunerhub(hub, "train", "--model", "me/gated", "--data", write_rows("a.jsonl", chats))
    expected = "error: model.name = 'me/gated' is gated. Accept its terms on the hub, then run `hf auth login`.\n"
    assert (done.returncode, done.stderr, Path("runs").exists()) == (2, expected, False)


def test_a_prefix_and_an_adapters_record_pick_hugging_face_whatever_the_hub_is(hub, llama, chats):
    Path("set").mkdir()
    write_rows("set/train.jsonl", chats)
    hub.push("me/set", Path("set"))
    commit = hub.push("me/model", llama)
    common = ["--data", "huggingface://me/set", "--cfg", "hub=modelscope"]
    done = tunerhub(hub, "train", "--model", "huggingface://me/model", "--work-dir", "run", *common)
    assert (done.returncode, summary()["examples"]) == (0, len(chats)), done.stderr
    config = json.loads(Path("run/model/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("me/model", commit)
    again = tunerhub(hub, "preview", "--model", "run", *common)
    assert again.returncode == 0, again.stderr


@pytest.mark.parametrize(
    "files",
    [
        {"en/train.jsonl": line("en"), "fr/train.jsonl": line("fr")},
        {"README.md": card("a.csv", "column_names: [prompt, completion]"), "a.csv": "en,A\nfr,A\n"},
        {
            "README.md": card("a.json", "field: kept"),
            "a.json": f'{{"data": [{line("no")}], "kept": [{line("en")}, {line("fr")}]}}',
        },
    ],
    ids=["one name in two folders", "column_names", "field"],
)
def test_a_hub_set_gives_the_rows_that_its_files_and_its_card_describe(hub, llama, files):
    push_set(hub, files)
    found = previewed(tunerhub(hub, "preview", "--json", "--model", llama, "--data", "me/set"))
    assert found == pairs(prepared(llama, [chat("en", "A"), chat("fr", "A")]).train)


def test_a_streamed_set_whose_later_file_fails_is_one_message(hub, llama):
    files = {"a.csv": "Q,A\n", "b.csv": "R,A\n"}
    push_set(hub, files | {"README.md": card("[a.csv, b.csv]", "column_names: [prompt, completion]")})
    hub.forbidden.add("b.csv")
    done = tunerhub(hub, "preview", "--model", llama, "--cfg", "dataset.train=[{name: me/set, limit: 2}]")
    assert done.returncode == 2 and "the hub did not supply it" in done.stderr, done.stderr


def test_a_lone_test_split_is_not_trained_on_unasked(hub, llama):
    push_set(hub, {"test.jsonl": line("Q")})
    done = tunerhub(hub, "preview", "--model", llama, "--data", "me/set")
    assert done.returncode == 2 and "{name: me/set, split: test}" in done.stderr


def test_only_what_is_read_is_fetched_and_only_what_was_fetched_works_offline(hub, llama):
    push_set(hub, {f"train-{shard}.jsonl": line(shard) * 30 for shard in "abc"})
    command = ("preview", "--json", "--model", llama, "--cfg")
    limited = "dataset.train=[{name: me/set, limit: 1}]"
    found = previewed(tunerhub(hub, *command, limited))
    assert len(found) == 1 and [path.name for path in hub.cache.rglob("train-*")] == ["train-a.jsonl"]
    offline = [sys.executable, "-c", COMMAND, *command]
    options = {"env": hub.environment() | {"HF_HUB_OFFLINE": "1"}, "capture_output": True, "text": True}
    assert previewed(subprocess.run([*offline, limited], **options)) == found
    assert "the hub did not supply it" in subprocess.run([*offline, "dataset.train=me/set"], **options).stderr
