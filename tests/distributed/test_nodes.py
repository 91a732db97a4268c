"""Whatever happens to one node ends or restarts the whole job."""

import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from launching import TUNERHUB, free_port, outcome, started
from running_job import RUN, assert_as_in_one_process, job, mishap, wait_for  # noqa: F401
from support import summary

pytestmark = pytest.mark.slow


def numbered(conf="timeout=120"):
    port = free_port()
    return [["--master-port", port, "--node-rank", node, "--rdzv-conf", conf] for node in (0, 1)]


def elastic():
    where = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    return [[*where, f"--rdzv-conf=is_host={int(node == 0)},last_call_timeout=8"] for node in (0, 1)]


@contextmanager
def two_nodes(python, own_flags, *flags, nnodes=2):
    command = [python, *TUNERHUB, *RUN, "--nnodes", nnodes, "--max-restarts", 2]
    with ExitStack() as stack:
        yield [stack.enter_context(started([*command, *own, *flags])) for own in own_flags]


@pytest.mark.parametrize(("meeting", "node"), [(numbered, 0), (numbered, 1), (elastic, 1)])
def test_a_signal_to_any_node_saves_and_ends_all(python, meeting, node):
    with two_nodes(python, meeting(), "--cfg", mishap(1, 1, 3)) as nodes:
        wait_for("run/mishap", *nodes)
        nodes[node].send_signal(signal.SIGUSR1)
        results = [outcome(one, 60) for one in nodes]
    assert [status for status, *_ in results] == [138, 138], results
    said = results[1 - node][2]
    assert f"was stopped by signal {signal.SIGUSR1}, so the job ends" in said and "Traceback" not in said
    assert (summary()["status"], summary()["steps"]) == ("stopped", 1) and Path("run/checkpoints/step-000001").is_dir()


def test_a_job_that_may_have_fewer_nodes_goes_on_without_one(python):
    with two_nodes(python, elastic(), "--cfg", mishap(1, 1, 3), nnodes="1:2") as nodes:
        wait_for("run/mishap", *nodes)
        nodes[1].send_signal(signal.SIGTERM)
        results = [outcome(one) for one in nodes]
    assert [status for status, *_ in results] == [0, 143] and summary()["world_size"] == 1, results
    assert_as_in_one_process()


@pytest.mark.parametrize("fails", ["once", "always"])
def test_a_rank_that_fails_before_it_joins_restarts_or_ends_all(python, fails):
    """The other node's rank is still waiting for it, and notices nothing."""
    way_out = f'[ -e failed ] && exec {python} "$@"' if fails == "once" else ""
    (broken := Path("broken").absolute()).write_text(f"#!/bin/sh\n{way_out}\ntouch failed\nexit 3\n")
    broken.chmod(0o755)
    host, other = ([python, *TUNERHUB, *RUN, "--nnodes=2", "--max-restarts=1", *own] for own in numbered())
    with started(host) as first, started(other, PYTHON_EXEC=broken) as second:
        results = [outcome(one, 120) for one in (first, second)]
    if fails == "once":
        assert [status for status, *_ in results] == [0, 0], results
        assert_as_in_one_process()
    else:
        assert [status for status, *_ in results] == [3, 3] and "node 1 ended with status 3" in results[0][2], results


@pytest.mark.parametrize("node", [0, 1])
def test_a_node_that_dies_whole_ends_the_others(python, node):
    with two_nodes(python, numbered("timeout=10"), "--cfg", mishap(3, node, 60)) as nodes:
        wait_for("run/mishap", *nodes)
        for process in [nodes[node], *nodes[node].children(recursive=True)]:
            process.kill()
        status, _, said = outcome(nodes[1 - node], 90)
    reason = "node 1 has been silent for 10 s" if node else "the host's launcher has ended"
    assert (status, reason in said, "Traceback" in said) == (1, True, False), said


def test_the_ranks_of_a_launcher_that_is_killed_save_and_end_the_job(python):
    """That node starts a real Python, since the warm one's processes don't outlive their parents."""
    flags = ["--nnodes=2", "--max-restarts=1", "--cfg", mishap(1, 1, 3)]
    host, other = ([*TUNERHUB, *RUN, *own, *flags] for own in numbered("timeout=10"))
    with started([sys.executable, *other], PYTHON_EXEC=sys.executable) as second, ExitStack() as stack:
        assert "is waiting for node 0" in second.stderr.readline()
        first = stack.enter_context(started([python, *host]))
        wait_for("run/mishap", first, second)
        second.kill()
        (status, _, said), (_, _, orphans) = (outcome(one, 90) for one in (first, second))
    assert status == 1 and "node 1 has been silent" in said and "the launcher of rank 1 has died" in orphans
    assert (summary()["status"], summary()["steps"]) == ("stopped", 1) and Path("run/checkpoints/step-000001").is_dir()
