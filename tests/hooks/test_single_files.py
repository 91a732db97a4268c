"""The hooks in hooks/ at the top of the repository."""

import ast
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from support import PLAIN_SGD, load, metrics, summary, train
from transformers import AutoTokenizer

import tunerhub
from tunerhub import RunError
from tunerhub.testing import check_hook

pytestmark = pytest.mark.slow

HOOKS = Path(__file__).parents[2] / "hooks"
SAMPLES, GUARD = f"{HOOKS}/samples.py:Samples", f"{HOOKS}/spike_guard.py:SpikeGuard"
WEBHOOK, SECRET = f"{HOOKS}/webhook.py:Webhook", "/T0/hunter2"


class Receiver(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        self.server.notices.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        if self.server.status is None:
            self.server.released.wait()
            return
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.notices, server.status, server.released = [], 200, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}{SECRET}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def failing(step, error=None):
    """The nodes of a hook that ends the run at a step."""

    @tunerhub.register("hooks", "failing")
    class Failing(tunerhub.Hook):
        def after_step(self, run):
            if run.step == step:
                raise error or RunError("the disk is on fire")

    return {"train.hooks.failing": {}}


MENDED = {"train.hooks.failing": None}


def scripted(*losses):
    """The nodes of a run with these losses."""

    @tunerhub.register("trainers", "scripted")
    class Scripted(tunerhub.Trainer):
        step = 0

        def loss(self, scores):
            return (scores.log_probs * 0 + losses[Scripted.step]).sum()

    @tunerhub.register("hooks", "prompter")
    class Prompter(tunerhub.Hook):
        def before_train(self, run):
            Scripted.step = run.step

        after_step = before_train

    return {"trainer.type": "scripted", "train": {"max_steps": len(losses), "batch_size": 1, "hooks.prompter": {}}}


@pytest.mark.parametrize("file", sorted(HOOKS.glob("*.py")), ids=lambda file: file.name)
def test_only_public_names_are_used(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.split(".")[0] not in sys.stdlib_module_names} == {"tunerhub", "pydantic"}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)]
    assert {node.attr for node in attributes if node.value.id == "tunerhub"} <= set(tunerhub.__all__)


def test_they_keep_the_contract_and_only_the_main_rank_sends(receiver, llama):
    check_hook(SAMPLES, {"interval": 3, "max_new_tokens": 2}, model=llama)
    check_hook(GUARD, {"window": 2, "factor": 1, "margin": 0, "action": "warn"}, model=llama)
    check_hook(WEBHOOK, {"url": receiver.url}, model=llama)
    # A whole run, one that crashes and resumes, one that fails at once, and then none from the other rank.
    assert [notice["status"] for _, notice in receiver.notices] == ["finished", "failed", "finished", "failed"]


def test_samples_are_the_models_answers_once_a_step_through_a_resume(llama, chats, capsys):
    prompts = ["Hello ${there}", "猫?"]
    nodes = {"train.hooks.samples": {"type": SAMPLES, "prompts": prompts, "interval": 2, "max_new_tokens": 5}}
    nodes |= PLAIN_SGD | {"train.max_steps": 5, "train.hooks.checkpoint.interval": 2}
    with pytest.raises(RunError):
        train(llama, chats, nodes, failing(4))
    with Path("run/samples.jsonl").open("a") as file:
        file.write('{"step": 1, "pro')
    train(llama, chats, nodes, MENDED, resume=True)
    rows = [json.loads(line) for line in Path("run/samples.jsonl").read_text().splitlines()]
    assert [(row["step"], row["prompt"]) for row in rows] == [(step, one) for step in (0, 2, 4, 5) for one in prompts]
    tokenizer = AutoTokenizer.from_pretrained(llama)
    for row, folder in ((rows[0], llama), (rows[-1], "run/model")):
        turn = [{"role": "user", "content": row["prompt"]}]
        ids = torch.tensor([tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]])
        output = load(folder).generate(input_ids=ids, max_new_tokens=5, do_sample=False)
        assert row["answer"] == tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
    out, err = capsys.readouterr()
    assert "step 5/5  '猫?' -> " in err and not out


def guard(**options):
    return {"train.hooks.guard": {"type": GUARD, "window": 3, "patience": 2, **options}}


def test_a_lasting_spike_fails_the_run_though_a_resume_comes_in_the_middle_of_it(llama, chats):
    nodes = scripted(2, 1, 2, 9, 2, 8, 9, 2) | guard() | {"train.hooks.checkpoint.interval": 1}
    with pytest.raises(RunError, match="on fire"):
        train(llama, chats, nodes, failing(7), {"train.hooks.guard.action": "warn"})
    with pytest.raises(RunError, match="step 7: the loss has spiked since step 6: it is 9, from 2"):
        train(llama, chats, nodes, MENDED, {"train.hooks.guard.action": "fail"}, resume=True)
    assert max(path.name for path in Path("run/checkpoints").iterdir()) == "step-000006"
    assert not Path("run/model").exists()


@pytest.mark.parametrize(
    ("losses", "action", "steps", "warnings"),
    [
        ((2, 2, 2, 9, 9, 9), "stop", 5, 1),
        ((2, 2, 2, 9, 9, 9, 9, 9, 9), "warn", 9, 1),
        ((0.01, 0.01, 0.01, 0.3, 0.4), "fail", 5, 0),
        ((1, 9, 9, 9), "fail", 4, 0),
    ],
)
def test_the_guards_actions_and_what_is_no_spike(llama, chats, capsys, losses, action, steps, warnings):
    assert train(llama, chats, scripted(*losses), guard(action=action)).steps == steps
    assert capsys.readouterr().err.count("warning: the loss has spiked") == warnings


def test_the_webhook_tells_of_each_end_and_its_url_is_written_nowhere(llama, chats, receiver, capsys, monkeypatch):
    nodes = {"train.hooks.notice.type": WEBHOOK, "train.max_steps": 3}
    with pytest.raises(RunError):
        train(llama, chats, nodes, {"train.hooks.notice.url": receiver.url}, failing(1))
    written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    monkeypatch.setenv("TUNERHUB_WEBHOOK_URL", receiver.url)
    with pytest.raises(KeyboardInterrupt):
        train(llama, chats, nodes, failing(2, KeyboardInterrupt()), resume=True)
    train(llama, chats, nodes, MENDED, resume=True)
    assert [(path, one["status"], one["step"], one["error"]) for path, one in receiver.notices] == [
        (SECRET, "failed", 1, "RunError: the disk is on fire"),
        (SECRET, "stopped", 2, None),
        (SECRET, "finished", 3, None),
    ]
    assert receiver.notices[-1][1]["loss"] == metrics()[-1]["loss"] and "on fire" in receiver.notices[0][1]["text"]
    written += b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"hunter2" not in written and "hunter2" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (500, "HTTP status 500"),
        (302, "HTTP status 302"),
        (None, "TimeoutError"),
        ("refused", "ConnectionRefusedError"),
        ("malformed", "InvalidURL"),
        ("no scheme", "will send nothing"),
    ],
)
def test_a_failing_webhook_changes_no_outcome(llama, chats, receiver, dead_url, capsys, fault, told):
    receiver.status = fault
    urls = {"refused": dead_url + SECRET, "malformed": f"{receiver.url} x", "no scheme": SECRET}
    nodes = {"train.hooks.notice": {"type": WEBHOOK, "url": urls.get(fault, receiver.url), "timeout": 0.3}}
    assert train(llama, chats, nodes).status == "finished"
    with pytest.raises(RunError, match="on fire"):
        train(llama, chats, nodes, failing(1), work_dir="failed")
    err = capsys.readouterr().err
    assert summary("failed")["status"] == "failed" and err.count(told) == 2 and "hunter2" not in err
