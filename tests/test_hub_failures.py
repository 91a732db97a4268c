"""A hub that is out of reach, a proxy that refuses, and Xet's storage failing. All are servers on this machine."""

import json
import os
import shutil
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
from launching import completed
from local_hub import RefusingProxy
from support import summary, write_rows

pytestmark = pytest.mark.slow

INPUT = ("--model", "me/model", "--data", "a.jsonl")
TRAIN = ("train", *INPUT, "--work-dir", "run", "--cfg", "train.hooks.report=null")
LOADED = {"config.json", "generation_config.json", "tokenizer*", "chat_template.jinja", "model.safetensors"}


@pytest.fixture
def hub(warm_hub, llama, chats):
    """With a model whose bundle makes three steps of the nine chats."""
    write_rows("a.jsonl", chats)
    Path(shutil.copytree(llama, "model"), "configuration.json").write_text('{"train": {"batch_size": 3}}')
    warm_hub.reset()
    warm_hub.push("me/model", Path("model"))
    yield warm_hub
    warm_hub.reset()


@pytest.fixture
def command(python, hub):
    def run(*arguments, first="pass"):
        """`first` is code to run before. The hub's client has read its variables by then."""
        imports = "import sys, tunerhub.cli; from huggingface_hub import constants, snapshot_download"
        program = f"{imports}; {first}; sys.exit(tunerhub.cli.main())"
        return completed([python, "-c", program, *arguments], HF_XET_CACHE=Path("xet").absolute())

    return run


@pytest.fixture
def proxy(monkeypatch):
    """It takes only what goes to an https address, as a firewall may let the hub through but not its storage."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingProxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@127.0.0.1:{server.server_port}")
        yield
        server.shutdown()


def offline_with(files):
    return f"snapshot_download('me/model', allow_patterns={sorted(files)}); constants.HF_HUB_OFFLINE = True"


def the_error(outcome):
    status, _, err = outcome
    assert status == 2 and "Traceback" not in err and "secret" not in err, err
    [line] = [line for line in err.splitlines() if line.startswith("error: ")]
    return line


@pytest.mark.parametrize(
    ("file", "subject"),
    [("config.json", "model.name"), ("tokenizer.json", "the tokenizer of"), ("model.safetensors", "the weights of")],
)
def test_a_proxys_refusal_is_one_message_whatever_was_being_fetched(command, hub, proxy, file, subject):
    hub.on_https.add(file)
    line = the_error(command(*TRAIN))
    assert subject in line and "ProxyError: 407" in line and "check the proxy that HTTPS_PROXY names" in line


def test_a_proxys_refusal_of_a_data_set_is_one_message(command, hub, proxy, chats):
    Path("set").mkdir()
    write_rows("set/train.jsonl", chats)
    hub.push("me/set", Path("set"))
    hub.on_https.add("train.jsonl")
    no_viewer = "import datasets; datasets.config.USE_PARQUET_EXPORT = False"
    line = the_error(command("preview", "--model", "model", "--data", "me/set", first=no_viewer))
    assert "dataset.train" in line and "check the proxy that HTTPS_PROXY names" in line


def test_a_proxys_refusal_of_modelscope_is_one_message(cli, llama, proxy, dead_url, monkeypatch):
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", dead_url.replace("http:", "https:"))
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    line = the_error(cli("preview", "--model", llama, "--data", "modelscope://me/set"))
    assert "check the proxy that HTTPS_PROXY names" in line


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_failure_of_xet_is_one_message_with_the_way_around_it(command, hub, file):
    hub.on_xet.add(file)
    line = the_error(command(*TRAIN, first="constants.HF_HUB_DISABLE_XET = False"))
    assert "403" in line and "HF_HUB_DISABLE_XET=1" in line


def test_a_template_that_fails_to_download_is_not_taken_for_absent(command, hub):
    hub.forbidden.add("chat_template.jinja")
    assert "did not supply it" in the_error(command("preview", *INPUT))


def test_offline_another_tools_cache_opens_and_the_bundle_that_it_lacks_is_named(command):
    status, _, err = command(*TRAIN, first=offline_with(LOADED))
    assert status == 0 and summary()["steps"] != 3, err
    assert err.count("warning: me/model has a configuration.json, but it is not in the cache") == 1


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja"])
def test_offline_a_cache_that_lacks_what_decides_the_tokens_is_refused(command, file):
    line = the_error(command(*TRAIN, first=offline_with(LOADED - {file})))
    assert f"the cache lacks {file}." in line and "hf download me/model" in line


def test_offline_a_cached_bundle_is_used_and_a_second_template_is_not_missed(command, hub):
    Path("model/chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    hub.push("me/model", Path("model"))
    status, _, err = command(*TRAIN, first=offline_with({*LOADED, "configuration.json"}))
    assert (status, summary()["steps"], "not in the cache" in err) == (0, 3, False), err
