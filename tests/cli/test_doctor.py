"""The command and its processes, in fp32 alone. tests/doctor/ breaks the checks that one process makes."""

import json
import os
import shlex
import tempfile
from pathlib import Path

import pytest
import torch

from tunerhub.doctor import examination

pytestmark = pytest.mark.slow


@pytest.fixture
def doctor(cli, python, tmp_path, monkeypatch):
    """Runs the command for some kinds of checks, with `fault` executed in each worker. Checks come back by name."""
    monkeypatch.setattr(examination, "PRECISIONS", ("fp32",))
    monkeypatch.setattr(examination, "GRACE_SECONDS", 0.5)

    def run(*arguments, kinds=(), fault=""):
        for group in ("ALONE", "TOGETHER"):
            monkeypatch.setattr(examination, group, [kind for kind in getattr(examination, group) if kind in kinds])
        script, program = tmp_path / "faulty.py", tmp_path / "python"
        script.write_text(
            f"import os, sys\nfrom tunerhub.doctor import checks, worker\n{fault}\nworker.main(sys.argv[3:])"
        )
        program.write_text(f'#!/bin/sh\nexec {shlex.join([str(python), str(script)])} "$@"\n')
        program.chmod(0o755)
        monkeypatch.setenv("PYTHON_EXEC", str(program))
        status, out, _ = cli("doctor", "--json", *arguments)
        return status, {one["name"]: (one["status"], one["detail"]) for one in json.loads(out)["checks"]}

    return run


def statuses(checks):
    return [status for status, _ in checks.values()]


def test_a_sound_machine_passes_and_nothing_is_read_or_left_behind(cli, python, tmp_path, monkeypatch):
    monkeypatch.setattr(examination, "PRECISIONS", ("fp32",))
    (tmp_path / "tunerhub.yaml").write_text("no such node: 1")
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "home"))
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    status, out, _ = cli("doctor", "--json")
    found = json.loads(out)
    assert status == 0 and list(found) == ["versions", "devices", "checks"], out
    assert found["versions"]["torch"] == torch.__version__ and found["versions"]["cuda"] == torch.version.cuda
    assert found["devices"][-1]["device"] == "cpu"
    assert {one["name"]: one["status"] for one in found["checks"]} == {
        "device": "ok",
        **{f"{kind} fp32": "ok" for kind in ("lora", "qlora", "full", "packed", "resume")},
        "ranks": "skipped",
    }
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["home", "tunerhub.yaml"]


def test_the_text_has_a_line_for_each_version_device_and_check(cli, python, monkeypatch):
    monkeypatch.setattr(examination, "PRECISIONS", ())
    status, out, _ = cli("doctor")
    lines = {words[0]: words[1:] for line in out.splitlines() if (words := line.split())}
    assert status == 0 and lines["torch"] == [torch.__version__] and lines["cpu"][-1] == "GB"
    assert lines["device"][0] == "ok" and out.endswith("1 ok, 0 failed, 1 skipped\n")


def test_an_error_and_a_dead_process_each_fail_one_check(doctor):
    fault = (
        "checks._KINDS['lora'] = lambda exam: open(os.path.expanduser('~/absent'))\n"
        "checks._KINDS['qlora'] = lambda exam: print('last words', flush=True) or os.kill(os.getpid(), 9)"
    )
    status, checks = doctor(kinds=("lora", "qlora", "full"), fault=fault)
    assert status == 1 and statuses(checks) == ["ok", "failed", "failed", "ok", "skipped"]
    assert checks["lora fp32"][1].endswith("No such file or directory: '~/absent'")
    assert checks["qlora fp32"][1] == "the process was ended by a signal (Killed); it said: last words"


def test_a_device_that_an_error_leaves_unusable_gets_a_new_process(doctor):
    fault = (
        "def poison(exam):\n"
        "    worker._device_answers, checks._KINDS['full'] = lambda: False, poison\n"
        "    raise RuntimeError('an illegal memory access')\n"
        "checks._KINDS.update(lora=poison, full=lambda exam: 'sound')"
    )
    assert statuses(doctor(kinds=("lora", "full"), fault=fault)[1]) == ["ok", "failed", "ok", "skipped"]


def test_a_frozen_process_fails_its_check_and_is_ended(tmp_path, monkeypatch):
    (program := tmp_path / "python").write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid\nexec sleep 600\n")
    program.chmod(0o755)
    monkeypatch.setenv("PYTHON_EXEC", str(program))
    monkeypatch.setattr(examination, "PATIENCE_SECONDS", 1)
    first = examination.examine(1).checks[0]
    assert (first.status, first.detail) == ("failed", "the process gave no result within 1 s")
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


def test_a_gpu_that_torch_cannot_use_fails_and_nothing_passes_on_the_cpu_in_its_place(doctor):
    fault = "def refuse(name): raise worker.UserError('torch is built for the CPU')\n"
    fault += "checks.placement.choose_device = refuse"
    status, checks = doctor("--nproc-per-node", 2, kinds=("lora", "ddp"), fault=fault)
    assert status == 1 and statuses(checks) == ["failed", "skipped", "skipped"]
    assert checks["device"][1] == "torch is built for the CPU"


def test_ranks_agree_with_one_process(doctor):
    status, checks = doctor("--nproc-per-node", 2, kinds=("ddp", "fsdp", "zero-3"))
    assert status == 0 and list(checks) == ["device", "ranks", "ddp fp32", "fsdp fp32", "zero-3 fp32"]
    assert statuses(checks) == ["ok"] * 5


def test_ranks_that_part_ways_die_or_average_their_gradients_fail(doctor):
    fault = (
        "from tunerhub.engines import replicated, zero\n"
        "replicated.Replicated._sum_gradients = lambda engine: None\n"
        "checks._KINDS['zero-1'] = lambda exam: os.kill(os.getpid(), 9) if checks.ranks.rank() else ''\n"
        "import tunerhub.engines.zero.engine\n"
        "zero.engine.Zero.backward = lambda self, loss: self.engine.backward(loss)"
    )
    status, checks = doctor("--nproc-per-node", 2, kinds=("ddp", "zero-1", "zero-2"), fault=fault)
    assert status == 1 and statuses(checks) == ["ok", "ok", "failed", "failed", "failed"]
    assert checks["ddp fp32"][1] == "rank 1 ends with other weights than rank 0"
    assert "updates differ from those of one process" in checks["zero-2 fp32"][1]


def test_ranks_whose_sum_is_wrong_fail_before_they_train(doctor):
    fault = "checks.distributed.all_reduce = lambda values, group: None"
    status, checks = doctor("--nproc-per-node", 2, kinds=("ddp",), fault=fault)
    assert status == 1 and statuses(checks) == ["ok", "failed", "skipped"]
