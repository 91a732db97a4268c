"""Only what tunerhub wrote, and nobody has changed, is ever deleted or replaced."""

import json
import shutil
from pathlib import Path

import pytest
from support import summary, train, write_rows

import tunerhub
from tunerhub.commands import provenance

LONGER = ("--resume", "--cfg", "train.max_epochs=2")


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.fixture
def run(llama, chats):
    train(llama, write_rows("a.jsonl", chats), {"train.batch_size": 4})


def test_a_runs_config_belongs_to_the_folder_that_holds_it(cli, run):
    shutil.copytree("run", "copy")
    before = contents("run")
    assert cli("train", "copy/config.yaml", *LONGER)[0] == 0
    assert contents("run") == before and summary("copy")["steps"] == 6


@pytest.mark.parametrize("flags", [(), ("--resume",)])
def test_a_folder_with_our_names_in_it_is_not_a_run(cli, llama, chats, flags):
    for name in ("model/weights.bin", "config.yaml", "checkpoints/step-000100/state.pt"):
        put(f"own/{name}")
    before = contents("own")
    status, _, err = cli("train", "--model", llama, "--data", write_rows("a.jsonl", chats), "--work-dir", "own", *flags)
    assert status == 2 and "own is not a run" in err and "--resume" not in err
    assert contents("own") == before


@pytest.mark.parametrize("command", [("--work-dir", "typo", "--resume"), ("empty.yaml",)])
def test_the_quickstart_never_stands_in_for_what_is_missing(cli, command):
    put("empty.yaml", "")
    status, _, err = cli("train", *command)
    assert status == 2 and ("typo is not a run" in err or "neither a model nor data is named in empty.yaml" in err)
    assert not Path("typo").exists() and not Path("runs").exists()


def test_config_shows_a_file_that_is_only_a_part_of_a_run(cli):
    put("part.yaml", "tuner: {rank: 4}")
    shown = json.loads(cli("config", "part.yaml", "--json")[1])
    assert (shown["tuner"]["rank"], shown["model"]["name"]) == (4, None)


def test_on_a_resume_the_runs_own_config_lies_beneath_what_is_typed(cli, run):
    Path("a.jsonl").rename("moved.jsonl")
    status, _, err = cli("train", "--work-dir", "run", "--data", "moved.jsonl", *LONGER)
    assert (status, summary()["steps"]) == (0, 6), err


def test_a_longer_run_keeps_what_the_user_has_put_in_its_folders(cli, run):
    for name in ("run/model/NOTES.md", "run/checkpoints/step-000003/NOTES.md", "run/checkpoints/step-000009/theirs.pt"):
        put(name)
    assert cli("train", "--work-dir", "run", *LONGER, "train.hooks.checkpoint.keep=1")[0] == 0
    assert Path("run/model/NOTES.md").read_text() == "mine"
    assert list(contents("run").values()).count(b"mine") == 3


def test_a_longer_run_does_not_replace_a_model_that_was_edited(cli, run):
    put("run/model/chat_template.jinja", "{{ messages }}")
    before = contents("run")
    status, _, err = cli("train", "--work-dir", "run", *LONGER)
    assert status == 2 and "chat_template.jinja" in err and contents("run") == before


def test_an_edited_export_is_not_overwritten(cli, run):
    assert cli("export", "run", "--to", "out")[0] == 0
    put("out/README.md")
    before = contents("out")
    status, _, err = cli("export", "run", "--to", "out", "--overwrite")
    assert status == 2 and "README.md" in err and contents("out") == before


@pytest.fixture
def during_export(monkeypatch):
    def arrange(action):
        write = provenance.write_card

        def write_card(*arguments, **options):
            monkeypatch.setattr(provenance, "write_card", write)
            action()
            write(*arguments, **options)

        monkeypatch.setattr(provenance, "write_card", write_card)

    return arrange


def test_a_file_that_appears_during_an_export_stays(cli, run, during_export):
    during_export(lambda: put("out/notes.txt"))
    status, _, err = cli("export", "run", "--to", "out")
    assert status == 2 and "notes.txt" in err and contents("out") == {"out/notes.txt": b"mine"}


def test_of_two_exports_to_one_folder_the_later_is_refused(cli, run, during_export):
    later = []
    during_export(lambda: later.append(cli("export", "run", "--to", "out", "--merge")))
    assert cli("export", "run", "--to", "out")[0] == 0
    assert later[0][0] == 2 and Path("out/adapter_config.json").exists() and not Path("out/config.json").exists()


def test_a_damaged_best_checkpoint_fails_the_run_and_the_others_stay_whole(llama, chats):
    class Damaging(tunerhub.Hook):
        def after_step(self, run):
            if run.step == 1:
                run.save_checkpoint(best=True)
            if run.is_over:
                next(Path("run/checkpoints/step-000001").glob("weights-*")).write_bytes(b"damaged")

    tunerhub.register("hooks", "damaging")(Damaging)
    with pytest.raises(tunerhub.RunError, match=r"the best checkpoint, run/checkpoints/step-000001, is damaged"):
        train(llama, chats, {"train.batch_size": 4, "train.hooks.damaging": {}})
    assert summary()["status"] == "failed" and not Path("run/model").exists()
    assert tunerhub.load_model("run/checkpoints/step-000003")
