import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from report_support import HOSTILE, Page
from support import chat, load, metrics, stock_answer, train, write_rows
from transformers import AutoTokenizer

import tunerhub
from tunerhub.runs.report import charts, page

REPORT = {"train.hooks.report.max_new_tokens": 5, "train.optimizer.lr": 0.01, "train.batch_size": 3}


class Crash(tunerhub.Hook):
    def after_step(self, run):
        if run.step == 2:
            raise KeyboardInterrupt


@pytest.mark.slow
def test_the_page_has_the_curves_the_answers_the_audit_and_the_origins(cli, llama, chats):
    Path("a.yaml").write_text("tuner: {rank: 4}")
    val = write_rows("val.jsonl", [chats[1], chats[0]])
    nodes = [f"{node}={value}" for node, value in REPORT.items()] + ["train.hooks.evaluation.interval=1"]
    data = ("--data", write_rows("rows.jsonl", chats[1:]), "--val-data", val)
    status, out, _ = cli("train", "a.yaml", "--model", llama, *data, "--work-dir", "run", "--cfg", *nodes)
    found, tokenizer = Page(), AutoTokenizer.from_pretrained(llama)
    assert status == 0 and found.tags.count("svg") == 6 and all(link.startswith("#") for link in found.links)
    assert {"Training loss", "Validation loss", "Learning rate", "Gradient norm", "Tokens per second"} < {*found.texts}
    losses = [row["eval_loss"] for row in metrics(key="eval_loss")]
    assert found.after("Validation loss", 3) == [f"{losses[-1]:#.4g}", "better", f"from {losses[0]:#.4g} at step 1"]
    for title, folder in (("Before", llama), ("After", "run/model")):
        expected = stock_answer(load(folder), tokenizer, chats[0]["messages"][:-1], 5)
        ended = expected == stock_answer(load(folder), tokenizer, chats[0]["messages"][:-1], 6)
        [answer] = json.loads(Path("run/answers.json").read_text())["answers"]
        assert answer[title.lower()] == expected.strip() + "…" * (not ended)
        assert title in found.texts
    assert found.after("tuner.rank", 2) == ["4", "a.yaml"] and found.after("tuner.alpha", 2) == ["32", "default"]
    assert any("the training data has it too" in text for text in found.texts)

    assert f"{losses[0]:.4f} at step 1  ->  {losses[-1]:.4f} at step 3  better" in out and "run/report.html" in out
    commands = [shlex.split(line)[1:] for line in out.partition("next:\n")[2].splitlines()]
    assert [one[0] for one in commands] == ["eval", "chat", "export"]
    assert [cli(*one, *["--prompt", "a", "--max-new-tokens", 2] * (one[0] == "chat"))[0] for one in commands] == [0] * 3


def test_users_text_stays_text(cli, llama):
    name = "<b>$x$ & _"
    train(llama, [chat(HOSTILE, HOSTILE)], REPORT, {"preprocessor.system": HOSTILE}, work_dir=name)
    train(llama, [chat("a", "b")])
    assert cli("report", name, "run")[0] == 0
    for found in (Page(Path(name, "report.html")), Page("comparison.html")):
        assert not {"script", "img"} & set(found.tags) and HOSTILE in found.texts and name in found.texts


@pytest.mark.slow
def test_a_stopped_run_has_a_page_and_a_resume_keeps_the_first_answers_and_origins(cli, llama, chats):
    tunerhub.register("hooks", "crash")(Crash)
    hooks = {"train.hooks.crash": {}, "train.hooks.checkpoint.interval": 1}
    with pytest.raises(KeyboardInterrupt):
        train(llama, write_rows("rows.jsonl", chats), REPORT, hooks)
    before = Page().after("Before")
    assert "stopped" in Page().texts and "After" not in Page().texts
    assert cli("train", "--work-dir", "run", "--resume", "--cfg", "train.hooks.crash=null")[0] == 0
    assert Page().after("Before") == before and "After" in Page().texts
    assert Page().after("train.batch_size", 2) == ["3", "cfg"]


@pytest.mark.slow
def test_runs_are_ranked_with_the_settings_that_differ(cli, llama, chats):
    hook = {"train.hooks.evaluation.metrics": ["token_accuracy"], "train.max_steps": 6}
    results = {
        f"{name}/run": train(llama, chats, hook, {"train.optimizer.lr": rate}, work_dir=f"{name}/run", val=chats)
        for name, rate in (("slow", 1e-6), ("fast", 1e-2), ("between", 2e-3))
    }
    for metric, sign in (("loss", 1), ("token_accuracy", -1)):
        found = json.loads(cli("report", *results, "--json", "--metric", metric)[1])
        values = sorted((one.metrics[f"eval_{metric}"] for one in results.values()), key=lambda value: sign * value)
        assert [run["value"] for run in found["runs"]] == values
        assert found["runs"][0]["settings"] == {"train.optimizer.lr": 0.01}
    names = [text for text in Page("comparison.html").texts if text in results]
    assert names[0] == "fast/run" and Path("comparison.html").read_text().count(f"stroke: {charts.colour(2)}") >= 6
    train(llama, chats, val=chats[:2])
    assert "validated on different examples" in cli("report", "run", "fast/run")[2]
    assert "was not measured" in cli("report", "run", "--metric", "bleu")[2]
    assert "is not a run" in cli("report", "fast")[2]
    assert "could not write" in cli("report", "run", "--to", "run/config.yaml/x")[2]
    assert "is not a report" in cli("report", "run", "--to", "run/config.yaml")[2]
    assert cli("report", shutil.move("run", "moved"))[0] == 0 and "moved" in Page("moved/report.html").texts


def test_the_same_layers_in_another_spelling_are_no_difference(cli, llama, chats):
    spelt = ["up_proj", "self_attn.q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj"]
    for name, layers in (("all", "all-linear"), ("spelt", spelt), ("fewer", spelt[1:])):
        train(llama, chats[:1], {"tuner.target_modules": layers}, work_dir=name)
    for other, differing in (("spelt", []), ("fewer", ["tuner.target_modules"])):
        assert list(json.loads(cli("report", "all", other, "--json")[1])["runs"][0]["settings"]) == differing


def test_a_long_curve_is_small_and_keeps_its_spike():
    values = np.random.default_rng(0).random(200_000)
    values[123_457] = 900
    drawn = charts.curves([list(enumerate(values))], noisy=True)
    assert len(drawn) < 100_000 and ">750<" in drawn


def test_a_report_that_fails_costs_a_warning_and_changes_no_weight(llama, chats, monkeypatch, capsys):
    dropout = {"tuner.dropout": 0.3}
    train(
        llama, chats, {node: value for node, value in REPORT.items() if "report" not in node}, dropout, work_dir="plain"
    )
    monkeypatch.setattr(page, "write", lambda *_: 1 / 0)
    assert train(llama, chats, REPORT, dropout).status == "finished"
    assert "the run has no report (ZeroDivisionError" in capsys.readouterr().err
    assert len({Path(run, "model/adapter_model.safetensors").read_bytes() for run in ("run", "plain")}) == 1
