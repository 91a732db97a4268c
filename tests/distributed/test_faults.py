"""Launching, and what clusters do to a run: signals, dead and frozen ranks, cut links."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from launching import ON_RANKS, TORCHRUN, TUNERHUB, completed, free_port, outcome, started
from running_job import RUN, assert_as_in_one_process, job, mishap, wait_for  # noqa: F401
from safetensors.torch import load_file, save_file
from support import summary

import tunerhub
from tunerhub.testing import tiny_model

pytestmark = pytest.mark.slow

ZERO_3 = "train.hooks.deepspeed.stage=3"


def by_hand(stack, python, *arguments):
    """Two ranks with no launcher, which would end one when the other dies."""
    where = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [stack.enter_context(started([python, *TUNERHUB, *RUN, *arguments], RANK=rank, **where)) for rank in (0, 1)]


def test_a_signal_to_the_launcher_saves_and_other_launchers_go_on(python):
    with started([python, *TUNERHUB, *RUN, "--nproc-per-node", 2, "--cfg", mishap(1, 1, 2)]) as launcher:
        wait_for("run/mishap", launcher)
        launcher.send_signal(signal.SIGUSR1)
        status, out, err = outcome(launcher)
    assert (status, out, summary()["status"], summary()["engine"]) == (138, "", "stopped", "DDP"), err
    assert Path("run/checkpoints/step-000001").is_dir() and err.count("step 1/6") == 1 and "Traceback" not in err
    Path("run/mishap").unlink()
    again = ["-m", "tunerhub", *RUN, "--resume", "--cfg", ZERO_3, mishap(3, 1, "SIGHUP")]
    status, _, err = completed([python, *TORCHRUN, "--nproc-per-node", 2, *again])
    assert status != 0 and (summary()["steps"], summary()["status"]) == (3, "stopped"), err
    deepspeed = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators=2", f"--master_port={free_port()}"]
    status, out, err = completed([python, *deepspeed, "--module", *again[1:]])
    assert (status, out.count("finished after 6 steps"), summary()["world_size"]) == (0, 1, 2), err
    assert_as_in_one_process()


def test_the_launcher_waits_for_a_save_as_long_as_it_is_told_and_not_for_30_s(python):
    flags = ["--nproc-per-node=2", "--shutdown-timeout=0", "--cfg", mishap(1, 1, 20)]
    with started([python, *TUNERHUB, *RUN, *flags]) as launcher:
        wait_for("run/mishap", launcher)
        launcher.send_signal(signal.SIGTERM)
        status, _, err = outcome(launcher)
    assert (status, list(Path("run").glob("checkpoints/step-*"))) == (143, []), err


def test_a_mistake_is_said_once_and_a_restart_does_not_take_over_another_run(python):
    tunerhub.train("job.yaml", work_dir="run", cfg={"train.max_epochs": 1})
    status, out, err = completed([python, *TUNERHUB, *RUN, "--nproc_per_node=2", "--max-restarts", 1])
    assert (status, out, summary()["steps"]) == (2, "", 3)
    refusal = "error: run already holds a run. Continue it with --resume, or name another --work-dir."
    assert err.splitlines() == [refusal, "note: restarting the ranks. Restarts left after this one: 0.", refusal]


def test_the_reason_is_said_although_another_rank_has_left_first(python):
    slow = f"train.hooks.slow.type={ON_RANKS}:SlowToExplain"
    status, _, err = completed([python, *TUNERHUB, *RUN, "--nproc-per-node=2", "--cfg", slow])
    assert (status, err.count("refused on purpose")) == (2, 1), err


@pytest.mark.parametrize(
    ("what", "reason"),
    [
        ("SIGKILL", "rank 0 lost contact with another rank"),
        ("SIGSTOP", "rank 0 has not heard from rank 1 within train.timeout = 6 s"),
        ("600", "rank 0 gave up waiting for another rank in a step: train.timeout = 6 s"),
        ("raise", "rank 1: ConnectionResetError: Connection reset by peer, on purpose"),
    ],
)
def test_a_dead_frozen_stuck_or_failing_rank_ends_the_others(python, what, reason):
    with ExitStack() as stack:
        first, second = by_hand(stack, python, "--cfg", "train.timeout=6", mishap(3, 1, what))
        status, _, err = outcome(first, 120)
        assert (status, reason in err, "Traceback" in err) == (1, True, False), err
        assert summary()["status"] == "failed" and Path("run/checkpoints/step-000002").is_dir()
        if what in ("600", "raise"):
            status, _, err = outcome(second, 60)
            assert status == 1 and ("on purpose" if what == "raise" else reason) in err


def test_a_sampler_that_fails_on_one_rank_ends_both(python):
    sampler = f"{{type: '{ON_RANKS}:FailingAlone'}}"
    trainer = f"trainer={{type: grpo, rewards: {{length: {{}}}}, group_size: 2, max_new_tokens: 2, sampler: {sampler}}}"
    with ExitStack() as stack:
        results = [outcome(rank, 120) for rank in by_hand(stack, python, "--cfg", trainer)]
    assert [status for status, *_ in results] == [1, 1] and "it failed on purpose" in results[1][2], results


def test_a_weight_of_the_wrong_shape_which_only_rank_0_reads_ends_both_ranks(python):
    weights = load_file(file := tiny_model("misshapen") / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"][:5]}, file, {"format": "pt"})
    with ExitStack() as stack:
        results = [outcome(rank) for rank in by_hand(stack, python, "--model", "misshapen", "--cfg", ZERO_3)]
    assert all(status == 2 and "size mismatch for model.norm.weight" in err for status, _, err in results), results


def test_saving_does_not_count_against_the_timeout(python):
    with ExitStack() as stack:
        slow = f"train.hooks.slow.type={ON_RANKS}:SlowToSave"
        ranks = by_hand(stack, python, "--cfg", "train.timeout=6", "train.max_steps=1", slow)
        results = [outcome(rank) for rank in ranks]
    assert [status for status, *_ in results] == [0, 0] and results[1][1:] == ("", ""), results


class Nodes:
    """Two network namespaces, joined by a link."""

    def __init__(self, python):
        self.python = python
        self.names = [f"tunerhub{os.getpid()}{side}" for side in "ab"]

    def ip(self, *arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True)

    def launch(self, stack, *arguments):
        where = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "10.213.77.1", "--master-port", 29621]
        commands = [
            ["ip", "netns", "exec", name, self.python, *TUNERHUB, *RUN, *where, "--node-rank", rank]
            for rank, name in enumerate(self.names)
        ]
        return [stack.enter_context(started([*command, *arguments])) for command in commands]

    def link(self, state):
        self.ip("-n", self.names[1], "link", "set", "wire", state)


@pytest.fixture
def nodes(python, monkeypatch):
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces takes root and iproute2")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    nodes = Nodes(python)
    with ExitStack() as stack:
        for name in nodes.names:
            try:
                nodes.ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"this root may not make network namespaces: {error.stderr.decode().strip()}")
            stack.callback(nodes.ip, "netns", "del", name)
        near, far = (("wire", "netns", name) for name in nodes.names)
        nodes.ip("link", "add", *near, "type", "veth", "peer", "name", *far)
        for number, name in enumerate(nodes.names, 1):
            nodes.ip("-n", name, "addr", "add", f"10.213.77.{number}/24", "dev", "wire")
            for device in ("lo", "wire"):
                nodes.ip("-n", name, "link", "set", device, "up")
        yield nodes


def test_two_nodes_lose_a_worker_restart_and_match(nodes):
    with ExitStack() as stack:
        launchers = nodes.launch(stack, "--max-restarts", 1, "--cfg", ZERO_3, mishap(3, 1, "SIGKILL"))
        results = [outcome(launcher) for launcher in launchers]
    assert [status for status, *_ in results] == [0, 0], results
    assert "lost contact" in results[0][2] and "resuming from run/checkpoints/step-000002" in results[0][2]
    assert (summary()["engine"], summary()["world_size"]) == ("ZeRO-3", 2)
    assert_as_in_one_process()


def test_a_cut_link_ends_both_nodes_and_one_process_goes_on(nodes):
    with ExitStack() as stack:
        launchers = nodes.launch(stack, "--cfg", ZERO_3, "train.timeout=6", mishap(3, 0, 1))
        wait_for("run/mishap", *launchers)
        nodes.link("down")
        results = [outcome(launcher, 60) for launcher in launchers]
    assert all(status == 1 and "train.timeout = 6 s" in err and "Traceback" not in err for status, _, err in results), (
        results
    )
    tunerhub.train("job.yaml", work_dir="run", resume=True, cfg={"train.hooks.deepspeed": None})
    assert summary()["engine"] == "one process"
    assert_as_in_one_process()
