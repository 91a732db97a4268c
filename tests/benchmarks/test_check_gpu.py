"""`make check-gpu` must be known to work before it meets a GPU."""

import importlib
import json
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# Warm-up steps of 100 s, and then steps of a second.
OURS = {"laps": [[100, 10, 1], [200, 20, 2], [201, 30, 3], [202, 40, 4], [203, 50, 5]], "peak_memory_bytes": 10}
OURS |= {"trained": 7, "first_loss": 12.0, "dtype": "bfloat16"}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.fixture
def against(script, monkeypatch):
    """The contest's result, where `peer` stands in for the process of transformers with peft."""
    contest = script("contest")
    monkeypatch.setattr(contest, "PEERS", {"peft": ("peft",), "other": ("no_such_package",)})
    monkeypatch.setattr(contest, "_planned", lambda *given: None)

    def hold(peer):
        monkeypatch.setattr(contest, "_run", lambda job, deadline: OURS if job.contestant == "tunerhub" else peer(job))
        return contest.hold(Path("model"), "lora", "tools", 3, 0)

    return hold


@pytest.mark.slow
def test_the_smallest_part_runs_and_adds_to_the_earlier_ones(script, python, monkeypatch):
    monkeypatch.setattr(script("contest"), "PEERS", {"peft": ("peft",)})
    Path("check-gpu.json").write_text('{"parts": {"doctor": {"status": "failed"}}}')
    status = script("check_gpu").main(["tiny-lora-instruct"])
    parts = json.loads(Path("check-gpu.json").read_text())["parts"]
    assert status == 0 and list(parts) == ["doctor", "tiny-lora-instruct"], parts
    ours, peer = parts["tiny-lora-instruct"]["runs"].values()
    assert ours["first_loss"] == pytest.approx(peer["first_loss"], abs=0.01)
    assert ours["path"] == "packed path" and ours["computed_share"] < 0.6 and "time_ratio" in peer


def test_the_seeded_rows_have_the_real_workloads_shapes(script):
    workloads = script("workloads")
    tokens = {name: sum(len(row["input_ids"]) for row in workloads.epoch(name)) for name in workloads.shapes()}
    assert tokens == {"math": 7384, "instruct": 7207, "tools": 8796}  # As in docs/benchmarks.md.
    assert all(workloads.measured(workloads.epoch(name)) == shapes for name, shapes in workloads.shapes().items())


def test_a_peer_gets_the_fastest_setting_that_fits_and_is_timed_on_the_same_steps(script, against):
    def peer(job):
        if not job.checkpointing:
            raise script("contest").Failure("status 1: torch.OutOfMemoryError: CUDA out of memory.")
        return OURS | {"laps": [[1, 10, 1], [2, 20, 2], [5, 30, 3], [8, 40, 4]], "peak_memory_bytes": 15}

    found = against(peer)
    ours, peer, other = found["runs"].values()
    assert found["status"] == "ok" and ours["tokens_per_second"] == 10
    assert [peer[key] for key in ("rows_a_pass", "checkpointing", "time_ratio", "memory_ratio")] == [4, True, 3, 1.5]
    assert other == {"absent": "no_such_package is not installed"}


@pytest.mark.parametrize("reason", ["status 1: ImportError: no kernels", "status 1: RuntimeError: out of memory"])
def test_a_peer_that_never_runs_is_noted(script, against, reason):
    def peer(job):
        raise script("contest").Failure(reason)

    found = against(peer)
    assert found["status"] == "ok" and reason.rpartition(": ")[2] in found["runs"]["peft"]["error"]


@pytest.mark.parametrize("change", [{"first_loss": 12.1}, {"first_loss": float("nan")}, {"trained": 8}])
def test_a_peer_that_does_other_work_fails_the_part(against, change):
    found = against(lambda job: OURS | change)
    assert found["status"] == "failed" and "time_ratio" not in found["runs"]["peft"]


def test_parts_are_chosen_by_the_start_of_their_names_and_no_other_file_is_replaced(script):
    check_gpu = script("check_gpu")
    assert check_gpu.chosen(["8b-lora", "doctor"]) == ["8b-lora-math", "8b-lora-instruct", "8b-lora-tools", "doctor"]
    with pytest.raises(SystemExit, match="'8' is not a part"):
        check_gpu.chosen(["8"])
    Path("mine.json").write_text("[1]")
    with pytest.raises(SystemExit, match="something other than these results"):
        check_gpu.main(["doctor", "--to", "mine.json"])
    assert Path("mine.json").read_text() == "[1]"
