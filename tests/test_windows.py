"""The commands under a simulation of Windows; see as_on_windows.py. No test here runs on Windows itself."""

import datetime
import gc
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from as_on_windows import refuse_what_is_in_use
from jinja2 import Template
from support import chat, load, metrics, summary, train, weight_gap, write_rows

from tunerhub import disk
from tunerhub.errors import UserError
from tunerhub.hub import locate
from tunerhub.preprocessors.renderer import on_date

TEXT = "北京 ☃ Ωmega"
# On Linux this is one file's name, but it is spelt as a path is on Windows.
HOOKS = r"C:\my hooks\hooks.py"
SOURCE = """
import signal, tunerhub

class Break(tunerhub.Hook):
    def after_step(self, run):
        if run.step == 2:
            signal.raise_signal(signal.SIGQUIT)

class Reader(tunerhub.Hook):
    def after_step(self, run):
        if run.step == 2:
            self.file = (run.work_dir / "checkpoints/step-000001/state.json").open("rb")
        if run.step == 3:
            self.file.close()
"""
STEPS = {"train.max_steps": 4, "train.batch_size": 2, "train.hooks.checkpoint.interval": 1}


@pytest.fixture
def windows(python):
    def run(*arguments, status=0, typed="", stdout=subprocess.PIPE, **variables):
        command = [python, Path(__file__).with_name("as_on_windows.py"), *arguments]
        options = {"stdout": stdout, "stderr": subprocess.PIPE, "env": os.environ | variables}
        done = subprocess.run(command, input=typed.encode(), **options)
        err = done.stderr.decode()
        assert done.returncode == status and "NO ENCODING" not in err and "Traceback" not in err, err
        return (done.stdout or b"").decode(), err

    return run


@pytest.fixture
def job(llama, chats):
    Path(HOOKS).write_text(SOURCE)
    write_rows("rows.jsonl", [chat(TEXT, TEXT), *chats])
    return ["--model", llama, "--data", "rows.jsonl", "--cfg", *(f"{node}={value}" for node, value in STEPS.items())]


@pytest.mark.slow
def test_a_run_stops_resumes_as_on_linux_and_its_result_is_used(windows, job, llama):
    run, nodes = "my 运行", [f"preprocessor.system={TEXT}", "train.hooks.report=null"]
    hook = f"train.hooks.stop.type={HOOKS}:Break"
    _, err = windows("train", *job, *nodes, hook, "--work-dir", run, status=131)
    assert "SIGBREAK: saving" in err and f'tunerhub train "{run}/config.yaml" --resume' in err
    windows("train", f"{run}/config.yaml", "--resume", "--cfg", "train.hooks.report.max_new_tokens=2")
    expected = train(llama, "rows.jsonl", STEPS, {"preprocessor.system": TEXT})
    assert weight_gap(load(f"{run}/model"), load(expected.model_dir)) == 0
    assert [row["loss"] for row in metrics(run)] == [row["loss"] for row in metrics()]
    assert Path(run, "report.html").is_file() and not list(Path(run).rglob("*kept*"))

    out, _ = windows("eval", run, "--data", "rows.jsonl", "--json")
    assert "loss" in out and json.loads(out)
    windows("export", run, "--to", "out", "--merge")
    windows("export", run, "--to", "out", "--overwrite")
    assert Path("out/adapter_config.json").is_file() and not list(Path().glob("*kept*"))


@pytest.mark.slow
def test_text_passes_through_pipes_whole(windows, job, llama, cli):
    assert TEXT in windows("preview", *job)[0]
    assert TEXT in windows("config", *job, f"preprocessor.system={TEXT}")[0]
    assert "lora" in windows("list")[0]
    command = ("chat", llama, "--max-new-tokens", "8")
    answer = windows(*command, typed=f"\ufeff{TEXT}\r\n")[0]
    assert answer.replace("\r\n", "\n") == cli(*command, "--prompt", TEXT)[1]


@pytest.mark.slow
def test_a_pipe_that_nobody_reads_ends_the_command_quietly(windows):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        assert windows("list", stdout=pipe, status=141)[1] == ""


@pytest.mark.slow
def test_a_checkpoint_that_is_open_is_deleted_later_and_unkept_examples_leave_nothing(windows, job):
    Path("temp").mkdir()
    nodes = [f"train.hooks.reader.type={HOOKS}:Reader", "train.hooks.checkpoint.keep=1", "train.hooks.report=null"]
    nodes += ["tuner=full", "dataset.cache_dir=rows.jsonl/no-folder"]
    _, err = windows("train", *job, *nodes, "--work-dir", "run", TMPDIR=str(Path("temp").absolute()))
    assert "step-000001 is in use" in err and "the examples are not cached" in err
    assert summary()["status"] == "finished" and not list(Path("temp").glob("tunerhub-*"))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000004"]


@pytest.mark.slow
def test_several_processes_are_refused_by_name(windows, job):
    assert "one process only" in windows("train", *job, "--nproc-per-node", "2", status=2)[1]
    assert "one process only" in windows("train", *job, status=2, WORLD_SIZE="2", RANK="0")[1]


def test_a_folder_moves_once_what_has_mapped_its_file_is_collected(monkeypatch):
    def replace(path, target):
        refuse_what_is_in_use("os.rename", (path, target, None))
        return path.rename(target)

    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "replace", replace)
    Path("old").mkdir()
    Path("old/weights").write_bytes(b"weights")
    model = [np.memmap("old/weights", mode="r")]
    model.append(model)
    gc.collect()  # The cycle is now old, so that no collection but a full one finds it.
    del model
    assert (disk.move(Path("old"), Path("new")) / "weights").read_bytes() == b"weights"


@pytest.mark.parametrize("name", [r"C:\models\absent", "C:/absent", "C://absent", r"runs\absent"])
def test_a_path_of_windows_is_not_looked_for_on_a_hub(name):
    with pytest.raises(UserError, match="there is no such folder"):
        locate(name, None, "model.name")


def test_a_templates_date_needs_no_more_than_windows_strftime():
    class Date(datetime.date):
        def strftime(self, form):
            assert "%-" not in form
            return super().strftime(form)

    source = on_date("{{ strftime_now('%-d %d %-m %-H') }}", Date(2025, 3, 7))
    assert Template(source).render() == "7 07 3 0"
