"""Uploads through both hubs' real clients, to a local server."""

import threading
from pathlib import Path

import pytest
from huggingface_hub import constants
from local_uploads import TOKEN, Uploads
from support import train

import tunerhub

HUBS = pytest.mark.parametrize("prefix", ["", "modelscope://"])


@pytest.fixture
def hub(monkeypatch, llama, chats):
    train(llama, chats)
    with Uploads() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", "no-token")
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.url)
        for name in ("HF_TOKEN", "MODELSCOPE_API_TOKEN"):
            monkeypatch.setenv(name, TOKEN)
        yield server
        server.shutdown()


def uploaded(hub):
    return {name: content for name, content in hub.files["me/model"].items() if name != ".gitattributes"}


def written(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.slow
@HUBS
def test_an_upload_is_private_whole_and_replaces_nothing_unasked(cli, hub, prefix):
    assert cli("export", "run", "--to", "quiet")[0] == 0 and not hub.requests
    status, out, err = cli("export", "run", "--to", "a", "--push", f"{prefix}me/model")
    assert status == 0 and "which is private" in out, err
    assert hub.private["me/model"] and uploaded(hub) == written("a")
    assert not any(TOKEN.encode() in content for content in written("a").values())
    again = ("export", "run", "--to", "b", "--merge", "--push", f"{prefix}me/model")
    assert "--overwrite" in cli(*again)[2] and not Path("b").exists()
    assert cli(*again, "--overwrite")[0] == 0
    assert uploaded(hub) == written("b") and "adapter_config.json" not in uploaded(hub)


@HUBS
def test_a_public_repository_must_be_asked_for(cli, hub, prefix):
    assert cli("export", "run", "--to", "a", "--push", f"{prefix}me/model", "--public")[0] == 0
    assert hub.private == {"me/model": False}
    status, _, err = cli("export", "run", "--to", "b", "--push", f"{prefix}me/model", "--overwrite")
    assert status == 2 and "exists and is public" in err


@HUBS
def test_a_bad_login_is_found_first_and_a_failed_upload_keeps_the_export(cli, hub, prefix, monkeypatch):
    command, hub.full = ("export", "run", "--to", "a", "--push", f"{prefix}me/model"), True
    for token, message in (("", "needs a login"), ("hf_wrong", "can't be uploaded to")):
        monkeypatch.setenv("MODELSCOPE_API_TOKEN" if prefix else "HF_TOKEN", token)
        status, _, err = cli(*command)
        assert status == 2 and message in err and "hf_wrong" not in err and not Path("a").exists()
    monkeypatch.setenv("MODELSCOPE_API_TOKEN" if prefix else "HF_TOKEN", TOKEN)
    status, _, err = cli(*command)
    assert status == 1 and "the export is whole in a" in err and Path("a/README.md").exists()


@pytest.mark.slow
def test_the_hook_uploads_except_in_a_trial_and_is_checked_before_training(hub, llama, chats):
    hook = {"train.hooks.export": {"merge": True, "push": "me/model"}}
    train(llama, chats, hook, {"dataset.limit": 2}, work_dir="trial")
    assert not hub.requests and Path("trial/export").is_dir()
    train(llama, chats, hook, work_dir="real")
    assert uploaded(hub) == written("real/export")
    with pytest.raises(tunerhub.UserError, match="me/model already holds"):
        train(llama, chats, hook, work_dir="late")
    assert not Path("late").exists()


def test_a_deletion_that_modelscope_refuses_is_a_failure_that_names_the_files(cli, hub):
    assert cli("export", "run", "--to", "a", "--push", "modelscope://me/model")[0] == 0
    hub.refuses_deletions = True
    status, _, err = cli("export", "run", "--to", "b", "--merge", "--push", "modelscope://me/model", "--overwrite")
    assert status == 1 and "did not delete adapter_config.json, adapter_model.safetensors" in err
