"""ModelScope ids, through its real client and a server on this machine."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from local_modelscope import ModelScope
from safetensors.torch import load_file
from support import PLAIN_SGD, chat, load, metrics, pairs, prepared, textbook, train, weight_gap, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.hub import locate
from tunerhub.testing import tiny_model

pytestmark = pytest.mark.slow

MODEL, SET = "modelscope://me/model", "modelscope://me/set"
DESCRIBING = {"config.json", "generation_config.json", "tokenizer_config.json"}
TOKENIZER = {"tokenizer.json", "chat_template.jinja"}
LEAVES_A_MARK = "open('ran', 'w').close()\n"


@pytest.fixture(autouse=True)
def hub(monkeypatch, dead_url):
    """The client's endpoint. Looking up any other address is refused, and fails the test."""
    resolve, strays = socket.getaddrinfo, []

    def only_ours(host, port, *arguments, **options):
        if f"http://{host}:{port}" not in (server.url, dead_url):
            strays.append((host, port))
            raise OSError(f"the tests don't own {host}:{port}")
        return resolve(host, port, *arguments, **options)

    with ModelScope() as server:
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(socket, "getaddrinfo", only_ours)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    assert not strays


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def table(*answers):
    return "prompt,completion\n" + "".join(f"Q,{answer}\n" for answer in answers)


def weights(run):
    return {name: one.tolist() for name, one in load_file(f"{run}/model/adapter_model.safetensors").items()}


def test_each_command_fetches_only_what_it_needs_and_runs_none_of_it(hub, cli, llama, chats):
    bundle = {"train": {"batch_size": 3}, "plugins": ["./setup.py"], "allow_remote": True}
    extras = dict.fromkeys(("pytorch_model.bin", "consolidated.safetensors", "original/tokenizer.model"), "unused")
    extras |= dict.fromkeys(("ms_wrapper.py", "setup.py", "tokenizer.py", "../escaped.model"), LEAVES_A_MARK)
    commit = hub.push("me/model", contents(llama) | extras | {"configuration.json": json.dumps(bundle)})
    arguments = ["--model", MODEL, "--data", write_rows("a.jsonl", chats)]
    status, out, _ = cli("config", "--json", *arguments)
    assert (status, json.loads(out)["train"]["batch_size"], json.loads(out)["model"]["revision"]) == (0, 3, commit)
    assert set(hub.served) == DESCRIBING | {"configuration.json"}
    hub.served.clear()
    status, out, err = cli("preview", "--json", *arguments)
    assert [tuple(json.loads(line).values()) for line in out.splitlines()] == pairs(prepared(llama, chats).train)
    assert set(hub.served) == TOKENIZER
    assert all(line.startswith(("note: ", "data: ")) for line in err.splitlines()), err
    hub.served.clear()
    assert cli("train", *arguments)[0] == 0
    assert hub.served == ["model.safetensors"] and not Path("ran").exists()
    assert not list(locate(MODEL, None, "model.name").download("*").parent.glob("escaped*"))


def test_training_is_the_textbooks_and_the_adapter_opens_with_stock_peft_and_again_here(hub, llama, chats):
    hub.push("me/model", llama)
    train("me/model", chats, PLAIN_SGD, {"hub": "modelscope"})
    assert weight_gap(load("run/model"), textbook(llama, chats, lora=True)[0]) < 1e-5
    expected = load("run/model")(torch.arange(9)[None]).logits
    # As on another machine, after the branch has moved, and with the default hub.
    hub.push("me/model", tiny_model("other", seed=1))
    shutil.rmtree(os.environ["MODELSCOPE_CACHE"])
    again = tunerhub.build_trainer({"model.name": "run"}, train_dataset=chats).model
    torch.testing.assert_close(again(torch.arange(9)[None]).logits, expected)


def test_an_edit_of_the_base_in_pefts_config_beats_the_record(hub, llama, chats):
    hub.push("me/model", llama)
    path = train(MODEL, chats).model_dir / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(llama)}))
    hub.revisions.clear()
    shutil.rmtree(os.environ["MODELSCOPE_CACHE"])
    assert train("run", chats, work_dir="next").status == "finished"


def test_an_adapter_its_base_and_a_tokenizer_come_from_the_hub(hub, llama, chats):
    files = contents(train(llama, chats).model_dir)
    expected = load("run/model")(torch.arange(9)[None]).logits
    config = json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": "me/model"}
    hub.push("me/adapter", files | {"adapter_config.json": json.dumps(config), "adapter_model.bin": "unused"})
    hub.push("me/model", llama)
    hub.push("me/words", {name: files[name] for name in (*TOKENIZER, "tokenizer_config.json")})
    by_name = {"model.name": "modelscope://me/adapter"}
    by_init = {"hub": "modelscope", "model": {"name": llama, "tokenizer": "me/words"}, "tuner.init_from": "me/adapter"}
    for cfg in (by_name, by_init):
        model = tunerhub.build_trainer(cfg, train_dataset=chats).model
        torch.testing.assert_close(model(torch.arange(9)[None]).logits, expected)
    assert "adapter_model.bin" not in hub.served and hub.served.count("tokenizer.json") == 3


@pytest.mark.parametrize("layout", ["shards", "bin"])
def test_other_layouts_of_weights_load(hub, llama, chats, layout):
    folder = Path(shutil.copytree(llama, "model", ignore=shutil.ignore_patterns("model.safetensors")))
    if layout == "shards":
        load(llama).save_pretrained(folder, max_shard_size="40KB")
    torch.save(load(llama).state_dict(), folder / "pytorch_model.bin")
    hub.push("me/model", folder)
    model = tunerhub.build_trainer({"model.name": MODEL, "tuner.type": "full"}, train_dataset=chats).model
    assert weight_gap(model, load(llama)) == 0
    assert ("pytorch_model.bin" in hub.served) == (layout == "bin")


def test_a_repositorys_code_is_fetched_only_with_trust(hub, llama, chats):
    config = json.loads((llama / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.Config"}
    hub.push("me/model", contents(llama) | {"config.json": json.dumps(config), "own.py": LEAVES_A_MARK})
    with pytest.raises(UserError, match=r"runs only with model\.trust_remote_code=true"):
        prepared(MODEL, chats)
    assert "own.py" not in hub.served
    tunerhub.load_config(cfg={"model": {"name": MODEL, "trust_remote_code": True}})
    assert "own.py" in hub.served and not Path("ran").exists()


def test_a_run_resumes_and_repeats_on_its_own_commit(hub, cli, llama, chats, monkeypatch):
    commit = hub.push("me/model", llama)
    hub.push("me/set", {"train.jsonl": Path(write_rows("a.jsonl", chats)).read_text()}, "dataset")
    monkeypatch.setenv("TUNERHUB_HUB", "modelscope")
    train("me/model", "me/set", PLAIN_SGD)
    hub.push("me/model", tiny_model("other", seed=1))
    with monkeypatch.context() as patch:
        patch.delenv("TUNERHUB_HUB")
        assert cli("train", "run/config.yaml", "--work-dir", "repeat")[0] == 0
    assert weights("repeat") == weights("run") and commit in Path("run/config.yaml").read_text()
    with pytest.raises(UserError, match=r"model\.name now gives other weights"):
        train("me/model", "me/set", PLAIN_SGD, {"train.max_epochs": 2, "model.revision": "master"}, resume=True)
    train("me/model", "me/set", PLAIN_SGD, {"train.max_epochs": 2}, resume=True)
    history = textbook(llama, chats, epochs=2, lora=True)[1]
    assert [row["loss"] for row in metrics()] == pytest.approx([loss for loss, _ in history], abs=1e-4)


def test_where_no_commit_can_be_told_the_digests_still_refuse_other_weights(hub, llama, chats):
    for files in (contents(llama) | {"old.txt": "x"}, llama):  # No file names a commit that only deletes.
        hub.push("me/model", files)
    train(MODEL, chats)
    assert "revision: master" in Path("run/config.yaml").read_text()
    hub.push("me/model", tiny_model("other", seed=1))
    with pytest.raises(UserError, match=r"model\.name now gives other weights"):
        train(MODEL, chats, {"train.max_epochs": 2}, resume=True)


def test_revisions_are_kept_apart_and_share_what_is_the_same(hub, llama):
    first = hub.push("me/model", llama, tag="v1.0")
    edited = hub.push("me/model", contents(llama) | {"README.md": "new"})
    other = tiny_model("other", seed=1)
    last = hub.push("me/model", other)
    found = [locate(MODEL, revision, "model.name") for revision in ("v1.0", edited, None)]
    assert [one.commit for one in found] == [first, edited, last]
    stored = [(one.download("*.safetensors") / "model.safetensors").read_bytes() for one in found]
    assert stored == [contents(folder)["model.safetensors"] for folder in (llama, llama, other)]
    assert found[0].identity() == found[1].identity() != found[2].identity()
    assert hub.served.count("model.safetensors") == 2


def test_an_older_clients_folder_is_neither_used_nor_overwritten(hub, llama):
    older = Path(os.environ["MODELSCOPE_CACHE"], "models/me/model")
    shutil.copytree(tiny_model("other", seed=1), older)
    before = contents(older)
    hub.push("me/model", llama)
    folder = locate(MODEL, None, "model.name").download("*")
    assert contents(folder) == contents(llama) and contents(older) == before


def test_what_is_cached_works_offline(hub, llama, chats, dead_url, monkeypatch, capsys):
    hub.push("me/model", llama)
    hub.push("me/set", {"train.csv": table("a", "b"), "test.csv": table("c")}, "dataset")
    train(MODEL, SET)
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", dead_url)
    train(MODEL, SET, work_dir="offline")
    assert weights("offline") == weights("run") and "ModelScope can't be reached" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"test\.csv could not be fetched from ModelScope"):
        prepared(MODEL, SET, {"dataset.val": SET})
    with pytest.raises(UserError, match=r"ModelScope did not supply it .* no cached copy of 'master'"):
        prepared("modelscope://me/unseen", chats)


def test_a_private_model_needs_the_token_which_is_written_nowhere(hub, cli, llama, chats, monkeypatch):
    hub.push("me/model", llama)
    hub.tokens["me/model"] = "ms-hunter2"
    arguments = ["train", "--model", MODEL, "--data", write_rows("a.jsonl", chats)]
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "ms-hunter1")
    status, _, refusal = cli(*arguments)
    assert status == 2 and "is private or gated" in refusal and "MODELSCOPE_API_TOKEN" in refusal
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "ms-hunter2")
    status, out, err = cli(*arguments)
    assert status == 0 and "ms-hunter" not in refusal + out + err
    assert not [path for path in Path().rglob("*") if path.is_file() and b"ms-hunter" in path.read_bytes()]


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"model.name": "modelscope://me/modle"}, "model.name = 'modelscope://me/modle' is neither a local path nor a"),
        ({"model.revision": "v9"}, "has no revision 'v9' on ModelScope"),
        ({"model.name": "modelscope://../model"}, "nor a ModelScope id"),
        ({"model.name": "modelscop://me/model"}, "Did you mean 'modelscope://'"),
        ({"model.name": "me/model", "hub": "modelscop"}, r"hub = 'modelscop' \(from cfg\)"),
        ({"model.name": "modelscope://me/bare"}, "modelscope://me/bare has no weights"),
        ({"dataset.train": "modelscope://me/model"}, "dataset.train: 'modelscope://me/model' .* nor a data set"),
    ],
)
def test_a_wrong_name_is_explained(hub, llama, chats, cfg, message):
    hub.push("me/model", llama)
    hub.push("me/bare", {name: one for name, one in contents(llama).items() if name != "model.safetensors"})
    with pytest.raises(UserError, match=message):
        tunerhub.build_trainer({"model.name": MODEL, "dataset.train": write_rows("a.jsonl", chats)} | cfg)


def test_the_variable_is_the_weakest_layer_and_is_checked(cli, monkeypatch):
    monkeypatch.setenv("TUNERHUB_HUB", "modelscope")
    assert (tunerhub.load_config().hub, tunerhub.load_config(cfg={"hub": "huggingface"}).hub) == (
        "modelscope",
        "huggingface",
    )
    monkeypatch.setenv("TUNERHUB_HUB", "ms")
    status, _, err = cli("train", "--model", "me/model", "--data", "a.jsonl")
    assert status == 2 and "hub = 'ms' (from TUNERHUB_HUB)" in err and "modelscope" in err


def test_without_the_client_the_error_names_the_extra(chats, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(UserError, match="extra `modelscope`"):
        prepared(MODEL, chats)


def test_processes_that_start_together_download_each_file_once(hub, llama):
    big = os.urandom(8 << 20)
    hub.push("me/model", contents(llama) | {"model.safetensors": big})
    script = (
        "import hashlib, modelscope_hub; from tunerhub.hub import locate; print(flush=True); input();"
        f"found = locate({MODEL!r}, None, ''); found.pretrained(weights=True);"
        "print(hashlib.sha256((found.folder / 'model.safetensors').read_bytes()).hexdigest())"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    ranks = [subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) for _ in range(3)]
    assert all(rank.stdout.readline() for rank in ranks)
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert {rank.communicate() for rank in ranks} == {(hashlib.sha256(big).hexdigest() + "\n", "")}
    assert sorted(hub.served) == sorted(DESCRIBING | TOKENIZER | {"model.safetensors"})


def manifest(**subsets):
    listed = {name: {split: {"meta": file, "file": ""} for split, file in one.items()} for name, one in subsets.items()}
    return {"set.json": json.dumps(listed)}


CARD = """---
license: mit
configs:
- config_name: 2020
  data_files: "old/*.csv"
- config_name: main
  default: true
  data_files:
  - {split: train, path: ["new/**/p-*.csv"]}
  - {split: validation, path: held.csv}
- {config_name: folder, data_dir: old}
---
"""
CARDED = {"README.md": CARD, "new/p-1.csv": table(1), "new/a/p-0.csv": table(0), "held.csv": table("held")}
CARDED |= {"old/a.csv": table("old"), "set.json": "{}"}
TWO = {"a.csv": table("007", "1.50", "NA"), "b.csv": table("b")}
MANY = {f"data/train-{number:03}.csv": table(number) for number in range(205)}


@pytest.mark.parametrize(
    ("files", "options", "answers"),
    [
        (TWO | manifest(default={"train": "a.csv", "test": "b.csv"}), {}, ["007", "1.50", "NA"]),
        (TWO | manifest(default={"train": "a.csv", "test": "b.csv"}), {"split": "test"}, ["b"]),
        (TWO | manifest(x={"train": "a.csv"}, y={"train": "b.csv"}), {"subset": "y"}, ["b"]),
        ({"b.csv": table("b")} | manifest(default={"train": ""}), {"split": "train"}, ["b"]),
        ({"set.json": '[{"prompt": "Q", "completion": "rows"}]', "dataset_infos.json": "{}"}, {}, ["rows"]),
        (CARDED, {}, ["0", "1"]),
        (CARDED, {"split": "validation"}, ["held"]),
        (CARDED, {"subset": "2020"}, ["old"]),
        (CARDED, {"subset": "folder"}, ["old"]),
        (CARDED, {"subset": ["2020", "main"]}, ["old", "0", "1"]),
        ({"README.md": "---\nconfigs:\n- default\n---\n", "b.csv": table("b"), "notes.txt": "no"}, {}, ["b"]),
        (
            {"en/train.csv": table("en"), "zh/train.csv": table("猫"), "zh/test.csv": table("t")},
            {"subset": "zh"},
            ["猫"],
        ),
        ({"train.csv": table("a"), "set.py": LEAVES_A_MARK}, {}, ["a"]),
        (MANY, {}, list(map(str, range(205)))),
    ],
)
def test_a_data_set_gives_the_right_rows_with_their_text(hub, llama, files, options, answers):
    hub.push("me/set", files, "dataset")
    expected = prepared(llama, [chat("Q", answer) for answer in answers])
    assert pairs(prepared(llama, [{"name": SET} | options]).train) == pairs(expected.train)
    assert not Path("ran").exists()
    rows = sum(files[name].count("\nQ,") for name in hub.served)
    assert rows <= len(answers), "another split was fetched"


def test_modelscopes_flags_pick_the_splits_and_a_revision_its_rows(hub, cli, llama):
    hub.push("modelscope/set", TWO | manifest(default={"train": "b.csv", "test": "a.csv"}), "dataset", tag="v1")
    hub.push("modelscope/set", TWO | manifest(default={"train": "a.csv", "test": "b.csv"}), "dataset")
    status, _, err = cli("train", "--model", llama, "--train_dataset_name", "set", "--val_dataset_name", "set")
    assert status == 0 and "3 examples, 1 for validation" in err
    assert len(prepared(llama, [{"name": "modelscope://modelscope/set", "revision": "v1"}]).train) == 1


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"set.py": LEAVES_A_MARK, "README.md": "Hi"}, {}, "only the loading script set.py, which tunerhub never runs"),
        (TWO | manifest(x={"train": "a.csv"}, y={"train": "b.csv"}), {}, "has the subsets x, y. Name one"),
        (CARDED, {"subset": "mian"}, "has no subset 'mian'. Did you mean 'main'"),
        (TWO, {"subset": "zh"}, "has no subset 'zh'"),
        (CARDED, {"split": "dev"}, "has no split 'dev', but has train, validation"),
        (TWO, {"revision": "v2"}, "has no revision 'v2'"),
        ({"set.json": '{"default": {"train": {"file": "a.zip"}}}'}, {}, "from 'a.zip', which is not in its repository"),
        ({"README.md": "---\nconfigs:\n- data_files: [{split: a}]\n---\n"}, {}, "in its README can't be read"),
        ({"train.jsonl": '{"text": "a"}\n{"text": '}, {}, "modelscope://me/set/train.jsonl, line 2"),
    ],
)
def test_a_data_set_that_cannot_be_read_is_explained(hub, llama, files, options, message):
    hub.push("me/set", files, "dataset")
    with pytest.raises(UserError, match=message):
        prepared(llama, [{"name": SET} | options])
    assert not Path("ran").exists()


def test_a_data_set_file_keeps_each_entrys_hub_whatever_the_runs_is():
    loads = [{"dataset_name": "me/set", "hub": "huggingface"}, {"dataset_name": "set"}]
    Path("mix.json").write_text(json.dumps([{"dataset": one, "column_mapping": {}, "usage": "train"} for one in loads]))
    found = tunerhub.load_config(cfg={"hub": "modelscope", "dataset_json_file": "mix.json"}).dataset.train
    assert [entry["name"] for entry in found] == ["huggingface://me/set", "modelscope://modelscope/set"]


def test_a_streamed_set_is_fetched_a_file_at_a_time(hub, llama):
    files = {f"train-{number:02}.csv": table(*range(200 * number, 200 * (number + 1))) for number in range(20)}
    hub.push("me/set", files, "dataset")
    assert train(llama, SET, {"dataset.streaming": True, "dataset.shuffle_buffer": 9, "train.max_steps": 1}).steps == 1
    assert 8 <= len(hub.served) <= 17
