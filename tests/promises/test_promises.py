"""What was released keeps working. The files beside this one only ever grow: see docs/contributing.md."""

import json
import shlex
import shutil
from pathlib import Path

import promises
import pytest
from support import metrics, summary

from tunerhub.preprocessors.labelling import Labeller

STORED = sorted(Path(__file__).parent.glob("format-*/runs/*"))


def test_no_flag_or_node_is_gone_or_changed():
    assert sorted(promises.pinned() - promises.facts()) == []


def test_all_flags_and_nodes_are_pinned():
    assert sorted(promises.facts() - promises.pinned()) == [], "`make docs` pins these"


def test_there_are_stored_runs():
    assert {"sft", "dpo"} <= {run.name for run in STORED}


@pytest.mark.parametrize("stored", STORED, ids=lambda run: f"{run.parents[1].name}-{run.name}")
def test_a_stored_run_opens_resumes_and_exports(cli, stored):
    shutil.copytree(stored.parents[1], ".", dirs_exist_ok=True)
    run, expected = f"runs/{stored.name}", json.loads(Path("expected.json").read_text())[stored.name]

    def succeeds(*command):
        status, out, err = cli(*command)
        assert status == 0, err
        return out, err

    assert json.loads(succeeds("eval", run, "--json")[0])["metrics"]["loss"] == pytest.approx(
        expected["stored"], rel=1e-4
    )
    succeeds("report", run)
    succeeds("export", run, "--to", "before", "--merge")
    assert "resuming from" in succeeds("train", "--work-dir", run, "--resume", "--cfg", "train.max_steps=4")[1]
    assert [row["loss"] for row in metrics(run)] == pytest.approx(expected["losses"], rel=1e-4)
    assert summary(run)["metrics"]["eval_loss"] == pytest.approx(expected["last"], rel=1e-4)
    succeeds("export", run, "--to", "after", "--merge")


def test_a_stored_run_whose_examples_a_correction_changes_says_how_to_go_on(cli, monkeypatch):
    stored = next(run for run in STORED if run.name == "sft")
    shutil.copytree(stored.parents[1], ".", dirs_exist_ok=True)
    label = Labeller.label
    monkeypatch.setattr(Labeller, "label", lambda labeller, passage, everything: label(labeller, passage, True))
    status, _, err = cli("train", "--work-dir", "runs/sft", "--resume", "--cfg", "train.max_steps=4")
    assert status == 2 and "a correction has changed the examples" in err
    status, _, err = cli(*shlex.split(err.rpartition("start a new run: tunerhub")[2]))
    assert status == 0 and summary("runs/sft-2")["start"]["is_adapter"], err
