"""torch is imported where it is used: the process that hands tests to the workers would keep them waiting for it."""

import functools
import gc
import os
import socket
import threading
from pathlib import Path

import pytest
from launching import warm_python
from local_hub import Hub

from tunerhub import registry
from tunerhub.cli import main

# Each test gets an empty cache of examples, but downloaded models stay where they are.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")))
# ModelScope's client reads these once. It is not to wait between retries, nor to ask which cloud it runs in.
os.environ.update(MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS="1", MODELSCOPE_DOWNLOAD_MAX_RETRIES="0")
os.environ.update(MODELSCOPE_DOWNLOAD_INTRA_CLOUD="false")


@pytest.fixture(scope="session")
def dead_url():
    """A port of our own that refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, dead_url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", dead_url)
    for name in ("MODELSCOPE_HOME", "MODELSCOPE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / ".cache" / name.lower()))
    for name in ("TUNERHUB_HUB", "TUNERHUB_WEBHOOK_URL", "TUNERHUB_API_KEY", "MODELSCOPE_API_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only a power cut could tell.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # What the libraries make as they are imported is there to stay.
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Slow tests go first, so that parallel workers finish together. Only one needs a warm Python."""
    for item in [item for item in items if "warm" in item.fixturenames]:
        item.add_marker(pytest.mark.xdist_group("warm"))
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_runtest_logstart():
    """Or each search for cycles would walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def warm_hub(tmp_path_factory):
    """The hub that the warm Python knows. Its clients read the address on import."""
    with Hub(tmp_path_factory.mktemp("hub") / "cache") as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(scope="session")
def warm(warm_hub):
    with warm_python(warm_hub.environment()) as program:
        yield program


@pytest.fixture
def python(warm, monkeypatch):
    """Starts at once, and torchrun's ranks do too. A test of what happens on import uses `sys.executable`."""
    monkeypatch.setenv("PYTHON_EXEC", str(warm))
    return warm


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tunerhub.testing import tiny_model

    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    from local_serve import train_caller

    folder = tmp_path_factory.mktemp("caller")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / ".cache"))
        return train_caller(folder)


@pytest.fixture(scope="session")
def chats():
    from support import conversations

    return conversations(9)


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("TUNERHUB_TEST_DATA")):
        pytest.skip("TUNERHUB_TEST_DATA does not name the folder of public data sets and templates")
    return Path(folder)


@pytest.fixture
def divided(monkeypatch):
    """Two cores, with threads and a shared prefix wherever they are allowed. Gives the list of each update's plan."""
    import torch

    from tunerhub.training.executor import Executor
    from tunerhub.training.passes import PassPlan

    made, threads, own = [], torch.get_num_threads(), Executor._try_gradients
    monkeypatch.setattr(PassPlan, "cost", lambda plan, usual: -len(plan.queues) - bool(plan.prefix))
    monkeypatch.setattr(Executor, "_try_gradients", lambda *given: made.append(given[2]) or own(*given))
    torch.set_num_threads(2)
    yield made
    torch.set_num_threads(threads)


@pytest.fixture
def true_fp32():
    """Some containers turn TF32 on, which has only the digits of fp16."""
    import torch

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    yield
    torch.set_float32_matmul_precision(before)
    torch.cuda.empty_cache()


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Returns its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    from gguf_support import Ollama

    with Ollama().at(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a family's tiny image-text model."""
    import transformers
    from image_support import tiny_seeing_model

    @functools.cache
    def folder_of(family):
        if family == "smolvlm" and getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
            pytest.skip("this release of transformers needs torchvision for SmolVLM's processor")
        return tiny_seeing_model(tmp_path_factory.mktemp(family), family)

    return folder_of
