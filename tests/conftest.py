import os
from pathlib import Path

import pytest

# Each test gets an empty cache of examples, but downloaded models stay where they are.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")))

from support import conversations

from tunerhub import registry
from tunerhub.cli import main
from tunerhub.testing import tiny_model


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def chats():
    return conversations(9)


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("TUNERHUB_TEST_DATA")):
        pytest.skip("TUNERHUB_TEST_DATA does not name the folder of public data sets and templates")
    return Path(folder)


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Returns its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
