"""tunerhub's server in a thread of the test, and a tiny model that has learnt to call a tool."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai
from support import chat, train

from tunerhub.serving.access import Access
from tunerhub.serving.models import open_models
from tunerhub.serving.server import Server
from tunerhub.testing import tiny_model

TOOLS = [{"type": "function", "function": {"name": "sky"}}, {"type": "function", "function": {"name": "time"}}]
MARKUP = "<b>ça</b> <img src=x>"


def _calling(question, reasoning, results, answer):
    calls = [{"name": name, "arguments": {"city": "Oslo"} if name == "sky" else {}} for name in results]
    messages = [{"role": "user", "content": question}]
    messages.append({"role": "assistant", "reasoning_content": reasoning, "tool_calls": calls})
    messages += [{"role": "tool", "content": result} for result in results.values()]
    return {"tools": TOOLS, "messages": [*messages, {"role": "assistant", "content": answer}]}


def train_caller(folder):
    rows = [
        _calling("fox?", "Hm.", {"sky": "well"}, "It is well."),
        _calling("dog?", None, {"sky": "one", "time": "two"}, "One, two."),
        *[{"tools": TOOLS, **chat("Hello", "no")}] * 3,
        _calling(
            "Hello", None, {"time": "two"}, "Two."
        ),  # Less likely, so it is the answer only if a call is required.
        chat("one", "ça 猫 the fox. Answer: yes", "and?", "the dog"),
        chat("two", MARKUP),
    ]
    settings = {"tuner.type": "full", "train.optimizer.lr": 1e-2, "train.max_steps": 150, "train.batch_size": 8}
    train(tiny_model(folder / "base"), rows, settings, work_dir=folder / "caller")
    return folder / "caller"


@contextmanager
def serving(*models, key=None):
    access, served = Access("127.0.0.1", key), open_models(list(map(str, models)), [])
    with access.listen(0) as listener:
        server, url = Server(served, access), access.url(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=60) as client:
                client.models.list()
                yield SimpleNamespace(url=url, client=client, models=served, worker=server.worker, server=server)
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never came to that")
