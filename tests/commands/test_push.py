"""Uploads through both hubs' real clients, to a local server."""

import threading
from pathlib import Path

import pytest
from huggingface_hub import constants
from local_uploads import TOKEN, Uploads
from support import train

import tunerhub
from tunerhub.hub import upload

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


def fine_grained(kind, name, permission):
    scope = {"entity": {"type": kind, "name": name}, "permissions": ["repo.content.read", permission]}
    return {"auth": {"accessToken": {"role": "fineGrained", "fineGrained": {"global": [], "scoped": [scope]}}}}


def test_a_token_that_can_not_write_is_refused_before_any_work(cli, hub):
    usual = hub.account
    for account, reason in [
        ({"auth": {"accessToken": {"role": "read"}}}, "read-only"),
        (fine_grained("user", "me", "discussion.write"), "no write access"),
        (fine_grained("model", "me/other", "repo.write"), "no write access"),
        ({"name": "you"}, "can't make a repository under me"),
        ({"name": "you", "orgs": [{"name": "me", "roleInOrg": "read"}]}, "can't make a repository under me"),
    ]:
        hub.account = usual | account
        status, _, err = cli("export", "run", "--to", "a", "--push", "me/model")
        assert (status, reason in err, Path("a").exists(), hub.files) == (2, True, False, {}), err
    hub.account, hub.write_check, hub.files["me/model"], hub.private["me/model"] = usual, 403, {}, True
    status, _, err = cli("export", "run", "--to", "a", "--push", "me/model")
    assert (status, "does not let this token write" in err, Path("a").exists()) == (2, True, False), err


def test_a_token_that_may_write_passes_and_so_does_one_that_the_hub_says_nothing_of(hub):
    usual, destination = hub.account, upload.destination("me/model", "huggingface", False, False)
    for account in [
        fine_grained("user", "Me", "repo.write"),
        fine_grained("org", "me", "repo.contribute.write"),
        fine_grained("model", "me/model", "repo.write"),
        {"name": "you", "orgs": [{"name": "me", "roleInOrg": "contributor"}]},
        {"auth": None},
    ]:
        hub.account = usual | account
        assert destination.check() is False
    hub.write_check, hub.files["me/model"], hub.private["me/model"] = 404, {}, True
    assert destination.check() is True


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


@pytest.mark.slow
def test_a_gguf_export_is_uploaded_whole(cli, hub):
    status, _, err = cli("export", "run", "--to", "a", "--format", "gguf", "--push", "me/model")
    assert status == 0, err
    assert uploaded(hub) == written("a") and {"model.gguf", "Modelfile"} <= uploaded(hub).keys()
