"""The variables of other launchers, and nodes that wait for each other."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from launching import ON_RANKS, TUNERHUB, free_port, outcome, started
from support import PLAIN_SGD, load, summary, textbook, weight_gap, write_rows

import tunerhub
from tunerhub import RunError, UserError
from tunerhub.cli.arguments import parse
from tunerhub.config import yaml_text
from tunerhub.distributed import joining, launchers

MASTER = "MASTER_ADDR=127.0.0.1 MASTER_PORT=1234"
ADDRESS = "--master-addr=127.0.0.1 --master-port=1234"
RUN = [*TUNERHUB, "train", "job.yaml", "--work-dir", "run"]


@pytest.fixture
def environment(monkeypatch):
    """Replaces all variables of launchers, including what an earlier run in this process left."""

    def put(line):
        kept = {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"}
        monkeypatch.setattr(os, "environ", kept | dict(pair.split("=") for pair in line.split()))

    return put


@pytest.fixture
def job(llama, chats):
    nodes = {"model.name": str(llama), "dataset.train": write_rows("rows.jsonl", chats), "tuner": "full"}
    Path("job.yaml").write_text(yaml_text.dump(nodes | PLAIN_SGD | {"train.hooks.checkpoint.interval": 1}))


@pytest.mark.parametrize(
    ("variables", "typed", "flags"),
    [
        (
            f"NPROC_PER_NODE=2 NNODES=2 NODE_RANK=1 {MASTER}",
            "",
            f"--nproc-per-node=2 --nnodes=2 --node-rank=1 {ADDRESS}",
        ),
        (f"NPROC_PER_NODE=2 {MASTER}", "", "--nproc-per-node=2"),
        ("NPROC_PER_NODE=2", "--nproc_per_node 4", "--nproc-per-node=4"),
        (f"NODE_RANK=1 {MASTER}", "--nnodes 2", f"--nnodes=2 --node-rank=1 {ADDRESS}"),
        ("PET_NNODES=2 PET_NODE_RANK=1", "", "--nnodes=2 --node-rank=1"),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1", "--nnodes 2", "--nnodes=2 --node-rank=1"),
        ("WORLD_SIZE=2 RANK=1 NNODES=2 NPROC_PER_NODE=8", "", "--nproc-per-node=8 --nnodes=2 --node-rank=1"),
        ("NPROC_PER_NODE=1 NNODES=1 NODE_RANK=0", "", ""),
        ("NPROC_PER_NODE=2 TORCHELASTIC_RUN_ID=a", "", ""),
        ("NPROC_PER_NODE=2 WORLD_SIZE=2 RANK=1 LOCAL_RANK=1", "", ""),
        ("NPROC_PER_NODE=2 NNODES=2 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3", "", ""),
    ],
)
def test_variables_stand_for_flags_unless_the_ranks_are_started(environment, variables, typed, flags):
    environment(variables)
    arguments = parse(["train", *typed.split()])
    assert (set(arguments.launch), arguments.handler == "launch:launch") == (set(flags.split()), bool(flags))


def test_config_counts_the_ranks_that_the_variables_ask_for(cli, llama, environment):
    environment("NPROC_PER_NODE=2 NNODES=3")
    out = cli("config", "--json", "--model", llama, "--per_device_train_batch_size", 4)[1]
    assert json.loads(out)["train"]["batch_size"] == 24


@pytest.mark.parametrize(
    ("variables", "local"),
    [
        ("WORLD_SIZE=4 RANK=3 SLURM_LOCALID=1", 1),
        ("WORLD_SIZE=4 SLURM_NTASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1", 1),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1", 1),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1 SLURM_LOCALID=0", 1),
        ("PMI_SIZE=4 PMI_RANK=3 MPI_LOCALRANKID=1", 1),
        ("WORLD_SIZE=4 RANK=3 LOCAL_RANK=1 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=0", 1),
        ("WORLD_SIZE=4 RANK=3 SLURM_PROCID=0 SLURM_LOCALID=0", None),
    ],
)
def test_a_rank_knows_itself_under_any_launcher(environment, variables, local):
    environment(f"{variables} {MASTER}")
    assert (launchers.identity(), launchers.local_rank(3), launchers.planned_size()) == ((3, 4), local, 4)


@pytest.mark.parametrize(
    ("variables", "devices", "local"), [("", 8, 1), ("SLURM_LOCALID=5", 8, 5), ("SLURM_LOCALID=5", 1, 0)]
)
def test_a_rank_takes_its_own_device_among_those_that_it_sees(environment, monkeypatch, variables, devices, local):
    environment(variables)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: devices)
    store = torch.distributed.HashStore()
    for rank, node in enumerate(["elsewhere", repr(joining.node()), "elsewhere"]):
        store.set(f"start/node/{rank}", node)
    joining._place_on_node(store, "start", 3, 4)
    assert (os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]) == (str(local), "2")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("NPROC_PER_NODE=2 SLURM_STEP_NUM_TASKS=3", "srun started 3 copies of this command, but --nnodes"),
        ("NPROC_PER_NODE=8 WORLD_SIZE=2 RANK=1", "a launcher started 2 copies"),
        ("NODE_RANK=1", "NODE_RANK) is 1, but --nnodes (or NNODES) is 1"),
        (f"WORLD_SIZE=2 RANK=2 {MASTER}", "RANK is 2, but the 2 ranks"),
        ("WORLD_SIZE=2 RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=a", "MASTER_PORT is a"),
    ],
)
def test_variables_that_contradict_each_other_are_refused(cli, job, environment, variables, message):
    environment(variables)
    status, _, err = cli("train", "job.yaml")
    assert (status, message in err) == (2, True), err


def test_a_python_program_does_not_train_alone_where_several_are_asked_for(job, environment):
    environment("NPROC_PER_NODE=2 NNODES=2")
    with pytest.raises(UserError, match="NPROC_PER_NODE=2 NNODES=2, but this program runs as one process"):
        tunerhub.train("job.yaml")


def test_all_who_have_come_name_the_node_that_has_not(capsys):
    port = free_port()
    meetings = [joining.Meeting("node", own, 3, "127.0.0.1", port, 1, 2 - own / 2) for own in (0, 1)]
    with ThreadPoolExecutor() as pool:
        for own, attempt in enumerate([pool.submit(meeting.attend, meeting.number == 0) for meeting in meetings]):
            with pytest.raises(RunError, match=f"node {own} waited .* for node 2 at 127.0.0.1:{port}"):
                attempt.result()
    assert "node 0 is waiting for node 2" in capsys.readouterr().err


@pytest.mark.slow
def test_a_node_that_waits_says_for_whom_and_ctrl_c_ends_it(python, job):
    elastic = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=is_host=0"]
    ways = {
        "node 0 is waiting for node 1 at 127.0.0.1": ["--master-port", free_port()],
        "node 1 is waiting for node 0 at 127.0.0.1": ["--master-port", free_port(), "--node-rank", 1],
        "waiting for the other nodes at 127.0.0.1": elastic,
    }
    with ExitStack() as stack:
        nodes = [stack.enter_context(started([python, *RUN, "--nnodes", 2, *flags])) for flags in ways.values()]
        for node, message in zip(nodes, ways, strict=True):
            assert message in node.stderr.readline()
            node.send_signal(signal.SIGINT)
        first, second, (status, _, err) = (outcome(node, 30) for node in nodes)
        assert first == second == (130, "", "")
        assert status == 130 and "Traceback" not in err  # torch's store may log the connection that was cut short.
    assert not Path("run").exists()


@pytest.mark.slow
def test_nodes_started_by_variables_train_together_and_name_their_own_dead(python, job, llama, chats):
    mishap = f"train.hooks.mishap={{type: '{ON_RANKS}:Mishap', step: 2, rank: 1, what: SIGKILL}}"
    command = [python, *RUN, "--max-restarts", 1, "--cfg", mishap]
    shared = {"NPROC_PER_NODE": 1, "NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        nodes = [stack.enter_context(started(command, NODE_RANK=own, **shared)) for own in (0, 1)]
        results = [outcome(node) for node in nodes]
    assert [status for status, *_ in results] == [0, 0] and "rank 1 was ended by SIGKILL" in results[1][2], results
    assert summary()["world_size"] == 2 and weight_gap(load("run/model"), textbook(llama, chats)[0]) < 1e-5


@pytest.mark.slow
def test_the_tasks_of_srun_are_ranks(python, job, llama, chats):
    shared = {"SLURM_STEP_NUM_TASKS": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        tasks = [started([python, *RUN], SLURM_PROCID=own, SLURM_LOCALID=own, **shared) for own in (0, 1)]
        results = [outcome(task) for task in list(map(stack.enter_context, tasks))]
    assert [status for status, *_ in results] == [0, 0], results
    assert summary()["world_size"] == 2 and weight_gap(load("run/model"), textbook(llama, chats)[0]) < 1e-5
