"""Real processes, and real signals from outside."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from launching import ON_RANKS
from sampled_support import grpo, prompts, talkative_model
from support import NO_REPORT, metrics, summary, write_rows

from tunerhub.testing import tiny_model

pytestmark = pytest.mark.slow


def facts(work_dir):
    rows = [{**row, "tokens_per_second": None} for row in metrics(work_dir, "step")]
    files = sorted(str(path.relative_to(work_dir)) for path in Path(work_dir).rglob("*"))
    weights = Path(work_dir, "model/adapter_model.safetensors").read_bytes()
    return rows, files, weights, [summary(work_dir)[key] for key in ("status", "steps", "tokens", "model_step")]


def test_a_run_killed_at_any_file_operation_resumes_to_the_same_folder(python, chats):
    llama = tiny_model("llama", num_hidden_layers=1)
    cfg = "train.batch_size=3 tuner.dropout=0.1 train.hooks.checkpoint.interval=2 train.hooks.checkpoint.keep=1"
    arguments = ["--model", llama, "--data", write_rows("a.jsonl", chats), "--cfg", "train.hooks.report=null"]
    arguments += ["tuner.target_modules=q_proj", *cfg.split()]
    driver = Path(__file__).with_name("kill_everywhere.py")
    done = subprocess.run([python, driver, *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    statuses = json.loads(Path("statuses.json").read_text())
    assert statuses.pop("unbroken") == [0]
    assert len(statuses) > 40
    assert "resuming from" in done.stderr
    for work_dir, status in statuses.items():
        assert status == [-signal.SIGKILL, 0], work_dir
        assert facts(work_dir) == facts("unbroken"), work_dir


def test_a_grpo_run_that_is_killed_between_two_updates_on_one_batch_resumes_to_the_same_folder(python):
    cfg = grpo(beta=0.1, updates_per_batch=3) | NO_REPORT | {"train.batch_size": 2, "train.optimizer.lr": 1e-2}
    Path("job.json").write_text(json.dumps(cfg | {"train.hooks.checkpoint.interval": 4}))
    command = [python, "-m", "tunerhub", "train", "job.json", "--model", talkative_model("model"), "--resume"]
    command += ["--data", write_rows("a.jsonl", prompts(6)), "--work-dir"]
    kill = ["--cfg", f"train.hooks.kill={{type: '{ON_RANKS}:Mishap', step: 7, what: SIGKILL}}"]
    ended = [subprocess.run([*command, *more], capture_output=True) for more in (["whole"], ["run", *kill], ["run"])]
    assert [done.returncode for done in ended] == [0, -signal.SIGKILL, 0]
    assert b"step-000004" in ended[-1].stderr
    Path("run/mishap").unlink()
    assert facts("run") == facts("whole")


def test_signals_from_outside_save_and_set_the_exit_status(python, llama, chats):
    data = write_rows("a.jsonl", chats)
    command = [python, "-m", "tunerhub", "train", "--model", llama, "--data", data, "--work-dir", "run"]
    command += ["--resume", "--cfg", "train.max_steps=100000", "train.hooks.checkpoint.interval=1h"]
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith("step "))
            process.send_signal(number)
            messages = process.stderr.read()
        assert process.returncode == 128 + number
        assert "Traceback" not in messages
        assert Path(f"run/checkpoints/step-{summary()['steps']:06}").is_dir()
        assert [row["step"] for row in metrics()] == list(range(1, summary()["steps"] + 1))


def test_ctrl_c_saves_although_it_also_ended_the_reader_of_the_output(python, llama, chats):
    command = [python, "-m", "tunerhub", "train", "--model", llama, "--data", write_rows("a.jsonl", chats)]
    command += ["--work-dir", "run", "--cfg", "train.max_steps=100000", "train.hooks.checkpoint=null"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step "))
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert (process.returncode, summary()["status"]) == (130, "stopped")
    assert Path(f"run/checkpoints/step-{summary()['steps']:06}").is_dir()
