import signal
import socket
import sys

import openai
import pytest
from launching import TUNERHUB, outcome, started
from support import chat


def test_what_needs_no_model_is_refused_before_one_is_opened(cli, monkeypatch):
    def refused(*flags):
        status, out, err = cli("serve", "no-such/folder/here", *flags)
        assert (status, out) == (2, "")
        return err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refused("--port", port)
    assert "Set TUNERHUB_API_KEY" in refused("--host", "0.0.0.0", "--port", 0)
    monkeypatch.setenv("TUNERHUB_API_KEY", "two words")
    assert "may hold only" in refused("--port", 0)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[serve]'" in refused("--port", 0)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_ends_it_in_the_middle_of_an_answer(python, llama, number):
    with started([python, *TUNERHUB, "serve", llama, "--port", 0], TUNERHUB_API_KEY="secret") as process:
        line = next(line for line in process.stderr if "the API is at" in line)
        client = openai.OpenAI(base_url=line.split()[4].rstrip(","), api_key="secret", max_retries=0)
        stream = client.chat.completions.create(model=llama.name, n=128, seed=0, stream=True, **chat("one"))
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        process.send_signal(number)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert outcome(process) == (128 + number, "", "")
