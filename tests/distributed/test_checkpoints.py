"""Three ranks that save and resume together. All the cases but the kills share one launch."""

import contextlib
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from launching import TUNERHUB, free_port, launch_folder, outcome, run_cases, started
from safetensors.torch import load_file
from support import NO_REPORT, conversations, load, metrics, summary, weight_gap, write_rows
from transformers import AutoModelForCausalLM

import tunerhub
from tunerhub import owned
from tunerhub.testing import tiny_model

pytestmark = pytest.mark.slow

RANKS = range(3)
HOOKS = Path(__file__).with_name("saving_hooks.py")
STORED = Path(__file__).parents[1] / "promises" / "format-1"
BASE = NO_REPORT | {
    "tuner.type": "full",
    "train.batch_size": 3,
    "train.max_steps": 3,
    "train.optimizer": {"type": "adamw", "lr": 1e-3, "eps": 1e-4},
    "train.hooks.checkpoint.interval": 2,
}
BF16 = {"model.dtype": "bf16"}


def zero(stage, **options):
    return {"train.hooks.deepspeed": {"stage": stage, **options}}


def hook(name, **options):
    return {f"train.hooks.{name.lower()}": {"type": f"{HOOKS}:{name}", **options}}


ENGINES = {"ddp": {}, "zero-1": zero(1), "zero-2": zero(2), "zero-3": zero(3), "fsdp": {"train.hooks.fsdp": {}}}
EXACT = ENGINES | {
    "bf16-1": BF16 | zero(1),
    "bf16-2": BF16 | zero(2, offload_optimizer=True),
    "bf16-3": BF16 | zero(3, offload_optimizer=True, offload_param=True),
    "bf16-fsdp": BF16 | {"train.hooks.fsdp": {"offload": True}},
    "8-bit": {"train.optimizer": {"type": "adamw_8bit"}},
}
FAILURES = {
    "nan": (2, zero(3), "RunError: rank 2: ", "/exp_avg_sq is no longer finite, so it was not saved"),
    "full_disk": (
        1,
        zero(3),
        "RunError: rank 1: could not write",
        "step-000003: File too large. What was saved before",
    ),
    "other_disk": (1, {}, "RunError: could not write", "step-000003: rank 0 can't see all of weights-"),
}
# The rank, its call, which one of those, and whether the checkpoint has its name by then.
KILLS = [
    (1, "_open", 1, False),
    (2, "swap", 5, False),
    (1, "checksum", 2, False),
    (0, "move", 1, False),
    (0, "move", 2, True),
]
LAST = len(KILLS) + 3
KILLED = zero(3) | {"train.max_steps": LAST, "train.hooks.checkpoint.interval": 1, "train.hooks.checkpoint.keep": 1}


def case(name, *settings, **others):
    cfg = {node: value for one in (BASE, *settings) for node, value in one.items()}
    return {"model": "odd", "data": "rows.jsonl", "work_dir": name, "cfg": cfg} | others


def make_job():
    """Three ranks divide neither its rows nor its tensors."""
    tiny_model("odd", hidden_size=34, num_attention_heads=1, num_key_value_heads=1, num_hidden_layers=1)
    write_rows("rows.jsonl", conversations(9))


def all_cases():
    cases = {}
    for name, engine in EXACT.items():
        cases[name] = case(name, engine, hook("Counting"), hook("Forking"))
        cases[f"{name}-resumed"] = case(f"{name}-resumed", engine, {"train.hooks.forking": None}, resume=True)
    for what, (rank, engine, *_) in FAILURES.items():
        failing = hook("Failing", rank=rank, step=3, what=what)
        cases[what] = case(what, engine, failing, {"train.hooks.checkpoint.keep": 1})
    cases["read-only"] = case("read-only", zero(2), hook("Counting"), hook("Failing", rank=1, step=1, what="read_only"))
    cases["best-damaged"] = case("best-damaged", zero(2), hook("Damaging", shard="optimizer-00002.safetensors"))
    tunerhub.train(**case("damaged", {"train.hooks.checkpoint.interval": 1}))
    shutil.rmtree("damaged/model")
    Path("damaged/checkpoints/step-000003/weights-00001.safetensors").write_bytes(b"short")
    cases["damaged"] = case("damaged", resume=True)
    shutil.copytree(STORED, "stored")
    for name, engine in (("sft", zero(3)), ("dpo", zero(2))):
        longer = engine | {"train.max_steps": 4}
        cases[f"stored-{name}"] = {"cwd": "stored", "work_dir": f"runs/{name}", "resume": True, "cfg": longer}
    return cases


@pytest.fixture(scope="module")
def launched(tmp_path_factory, warm):
    with launch_folder(tmp_path_factory) as folder:
        make_job()
        tunerhub.train(**case("alone"))
        run_cases(all_cases(), len(RANKS), 900, warm, ["--standalone"], PYTHON_EXEC=warm)
    return folder


@pytest.fixture
def inside(isolated, launched, monkeypatch):
    monkeypatch.chdir(launched)


def outcomes(name, key="outcome"):
    return [json.loads(Path(f"{name}.{rank}.json").read_text())[key] for rank in RANKS]


def counted(name, key):
    return [json.loads(Path(name, f"bytes.{rank}").read_text()).get(key, 0) for rank in RANKS]


def shard_files(name, step, stem="*"):
    return sorted(Path(name, f"checkpoints/step-{step:06}").glob(f"{stem}-*.safetensors"))


def stored(name, step, stem="*"):
    return {key: tensor for file in shard_files(name, step, stem) for key, tensor in load_file(file).items()}


def assert_equal(first, second, within=0.0):
    assert first and first.keys() == second.keys()
    torch.testing.assert_close(first, second, rtol=0, atol=within)


def left_in(name):
    return sorted(path.name for path in Path(name, "checkpoints").iterdir())


@pytest.mark.parametrize("name", EXACT)
def test_the_shards_hold_the_whole_weights_and_stock_transformers_opens_them(inside, name):
    assert outcomes(name) == ["finished"] * 3
    folder = Path(name, "checkpoints/step-000003")
    assert_equal(stored(name, 3, "weights"), load_file(f"{name}/gathered.2"))
    assert weight_gap(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), load(f"{name}/model")) == 0
    assert json.loads((folder / "state.json").read_text())["format"] == 1 and not owned.foreign(folder)


@pytest.mark.parametrize("name", ENGINES)
def test_the_checkpoint_is_that_of_one_process(inside, name):
    assert_equal(stored(name, 3), stored("alone", 3), within=1e-5)


@pytest.mark.parametrize("name", EXACT)
def test_a_resume_is_exact(inside, name):
    assert "resuming from" in outcomes(f"{name}-resumed", "said")[0]
    assert_equal(stored(f"{name}-resumed", 3), stored(name, 3))


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("work", ["wrote", "summed", "verified", "read"])
def test_each_byte_is_one_ranks_work_and_the_shares_are_even(inside, name, work):
    total = sum(file.stat().st_size for file in shard_files(f"{name}-resumed", 3))
    shares = counted(f"{name}-resumed", work)
    assert sum(shares) == pytest.approx(total, rel=0.03 if work == "read" else 0)  # Headers and counters are apart.
    assert max(shares) < 0.45 * total


def test_ranks_that_have_copies_send_nothing(inside):
    assert counted("ddp", "sent") == [0, 0, 0] and all(counted("zero-3", "sent"))


@pytest.mark.parametrize("what", FAILURES)
def test_one_ranks_failure_reaches_all_and_leaves_the_last_checkpoint(inside, what):
    [message] = set(outcomes(what))
    assert message.startswith(FAILURES[what][2]) and FAILURES[what][3] in message
    assert (left_in(what), summary(what)["status"]) == (["step-000002"], "failed")
    tunerhub.train(**case(what, {"train.hooks.failing": None, "train.hooks.deepspeed": None}, resume=True))
    assert_equal(stored(what, 3), stored("alone", 3), within=1e-5)


def test_a_rank_that_may_only_read_the_folder_leaves_its_share_to_the_others(inside):
    assert [bool(count) for count in counted("read-only", "wrote")] == [True, False, True]
    assert_equal(stored("read-only", 3), stored("zero-2", 3))


def test_damage_that_one_rank_finds_makes_all_pass_over_the_checkpoint(inside):
    said = outcomes("damaged", "said")[0]
    assert outcomes("damaged") == ["finished"] * 3
    assert "weights-00001.safetensors has changed" in said and "resuming from damaged/checkpoints/step-000002" in said
    assert_equal(stored("damaged", 3), stored("alone", 3), within=1e-5)


def test_a_damaged_best_checkpoint_fails_on_all_ranks_and_the_last_is_kept(inside):
    [message] = set(outcomes("best-damaged"))
    assert "is damaged (optimizer-00002.safetensors has changed" in message
    assert_equal(stored("best-damaged", 3), stored("zero-2", 3))


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_ranks_resume_a_released_versions_checkpoint(inside, name):
    expected = json.loads((STORED / "expected.json").read_text())[name]["losses"]
    assert "resuming from" in outcomes(f"stored-{name}", "said")[0]
    assert [row["loss"] for row in metrics(f"stored/runs/{name}")] == pytest.approx(expected, rel=1e-4)


def test_eval_and_export_open_what_ranks_saved(inside, cli):
    checkpoints = [f"{name}/checkpoints/step-000003" for name in ("zero-3", "alone")]
    losses = [
        json.loads(cli("eval", one, "--data", "rows.jsonl", "--json")[1])["metrics"]["loss"] for one in checkpoints
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert cli("export", checkpoints[0], "--to", "exported", "--dtype", "fp32")[0] == 0
    assert weight_gap(load("exported"), load("zero-3/model")) == 0


def test_a_kill_of_any_rank_during_a_save_loses_nothing(python):
    """Each start saves one checkpoint, and is killed while it saves the next."""
    make_job()

    def start(work_dir, **dying):
        Path("job.json").write_text(json.dumps(BASE | KILLED | hook("Dying", **dying)))
        command = [python, *TUNERHUB, "train", "job.json", "--model", "odd", "--data", "rows.jsonl", "--resume"]
        where = {"WORLD_SIZE": len(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        with contextlib.ExitStack() as stack:
            ranks = [
                stack.enter_context(started([*command, "--work-dir", work_dir], RANK=one, **where)) for one in RANKS
            ]
            statuses, _, said = zip(*map(outcome, ranks), strict=True)
        assert "damaged" not in said[0]
        return statuses, said[0]

    saved = 0
    for rank, call, nth, is_named in KILLS:
        statuses, said = start("run", rank=rank, step=saved + 2, call=call, nth=nth)
        assert statuses[rank] == -signal.SIGKILL and all(statuses), said
        assert not saved or f"resuming from run/checkpoints/step-{saved:06}" in said
        saved += 1 + is_named
        newest = max(Path("run/checkpoints").glob("step-*"))
        assert newest.name == f"step-{saved:06}" and not owned.foreign(newest)
    for work_dir in ("run", "unbroken"):
        assert start(work_dir, rank=0, step=0, call="move", nth=1)[0] == (0, 0, 0)
    assert left_in("run") == [f"step-{LAST:06}"]
    assert_equal(stored("run", LAST), stored("unbroken", LAST))
    assert [row["loss"] for row in metrics()] == [row["loss"] for row in metrics("unbroken")]
