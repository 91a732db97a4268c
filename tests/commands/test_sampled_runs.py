"""The result of a grpo or distill run is used without its reward's file or its teacher."""

import json
import shutil
from pathlib import Path

import pytest
from local_serve import serving
from sampled_support import prompts
from support import chat, train, write_rows

from tunerhub import registry
from tunerhub.build import teacher

pytestmark = pytest.mark.slow

REWARD = '''
import tunerhub

class Long(tunerhub.Reward):
    class Options(tunerhub.Reward.Options):
        judge: str = ""
        """Where it would ask."""

    def score(self, samples):
        return [float(len(sample.text)) for sample in samples]
'''


@pytest.mark.parametrize(("method", "is_gone"), [("grpo", False), ("grpo", True), ("distill", True)])
def test_every_command_opens_the_result_alone(cli, llama, chats, method, is_gone, monkeypatch, tmp_path):
    Path("private").mkdir()
    Path("private/mine.py").write_text(REWARD)
    shutil.copytree(llama, "private/wise")
    reward = {"type": "private/mine.py:Long", "weight": 0.5, "judge": "https://judge.invalid/?pass=hunter2"}
    options = {"grpo": {"rewards": {"long": reward}, "group_size": 2}, "distill": {"teacher": "private/wise"}}
    rows = write_rows("rows.jsonl", [{"prompt": row["question"]} for row in prompts(2)])
    train(llama, rows, {"trainer": {"type": method, "max_new_tokens": 3} | options[method]})
    if is_gone:
        shutil.rmtree("private")
    monkeypatch.setattr(registry, "_at_path", lambda name: pytest.fail(f"{name} was imported"))
    monkeypatch.setattr(teacher, "SavedModel", lambda name, layers: pytest.fail(f"{name} was opened"))

    short = ("--max-new-tokens", 2)
    for command in (
        ("export", "run", "--to", "out"),
        ("export", "run/checkpoints/step-000001", "--to", "merged", "--merge"),
        ("predict", "run", "--data", rows, "--to", "answers.jsonl", *short),
        ("chat", "run", "--prompt", "one", *short),
        ("config", "--model", "run"),
        ("report", "run"),
        ("train", "--model", "run", "--data", write_rows("chats.jsonl", chats[:2]), "--work-dir", "more"),
    ):
        status, _, err = cli(*command)
        assert status == 0, (command, err)
    assert all("prediction" in json.loads(line) for line in Path("answers.jsonl").read_text().splitlines())
    with serving("run") as server:
        answer = server.client.chat.completions.create(model="run", **chat("one"), max_tokens=2)
    assert answer.usage.completion_tokens

    card = Path("out/README.md").read_text()
    named = {"grpo": ["`trainer.rewards.long.type` | `mine.py:Long`", "`reward`"], "distill": ["teacher` | `wise`"]}
    assert all(text in card for text in [f"`trainer.type` | `{method}`", *named[method]])
    assert ("| `loss` |" in card) == (method == "distill") and "sampler" not in card
    for file in (*Path("out").iterdir(), *Path("merged").iterdir()):
        assert not any(word.encode() in file.read_bytes() for word in (str(tmp_path), "hunter2", "judge.invalid")), file
