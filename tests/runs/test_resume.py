import json
import os
import resource
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from support import load, metrics, summary, train, weight_gap, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.runs import shards
from tunerhub.testing import tiny_model

pytestmark = pytest.mark.slow

RUN = {"train.batch_size": 3, "train.max_epochs": 3, "train.micro_batch_tokens": 120, "train.optimizer.lr": 1e-2}
DROPOUT = {"tuner.dropout": 0.2}


def interrupted_at(step, number=signal.SIGINT):
    """It happens once, although a resume has the hook too."""
    pending = [number]

    @tunerhub.register("hooks", "interrupt")
    class Interrupt(tunerhub.Hook):
        def after_step(self, run):
            if run.step == step and pending:
                os.kill(os.getpid(), pending.pop())

    return {"train.hooks.interrupt": {}}


def stop(model, data, step, *settings, **arguments):
    with pytest.raises(KeyboardInterrupt):
        train(model, data, *settings, interrupted_at(step), **arguments)


def curve(work_dir):
    return [{key: row[key] for key in ("step", "epoch", "loss", "lr", "grad_norm")} for row in metrics(work_dir)]


def saved_steps(work_dir="run"):
    return sorted(path.name for path in Path(work_dir, "checkpoints").iterdir())


@pytest.mark.parametrize(
    "cfg",
    [
        DROPOUT,
        {"tuner.type": "full"},
        DROPOUT | {"train.optimizer": {"type": "sgd", "momentum": 0.9}},
        {"tuner.type": "full", "train.optimizer.type": "adafactor"},
        {"tuner.type": "full", "train.optimizer.type": "adamw_8bit"},
        {"tuner.type": "full", "train.optimizer.type": "paged_adamw_8bit"},
        DROPOUT | {"tuner.type": "qlora"},
        DROPOUT | {"model.dtype": "fp16", "train.packing": "off"},
        {"preprocessor.plugins.special_tokens.words": ["fox lazy", "42"]},
    ],
    ids=str,
)
def test_a_run_stopped_at_step_7_resumes_to_the_same_bits(chats, cfg):
    model = tiny_model("model", attention_dropout=0.1)
    whole = train(model, chats, RUN, cfg, work_dir="whole")
    stop(model, chats, 7, RUN, cfg)
    assert (saved_steps(), summary()["status"]) == (["step-000007"], "stopped")
    resumed = train(model, chats, RUN, cfg, resume=True)
    for file in whole.model_dir.glob("*.safetensors"):
        assert file.read_bytes() == (resumed.model_dir / file.name).read_bytes()
    assert curve("run") == curve("whole")
    counts = ("steps", "examples", "tokens", "target_tokens", "computed_tokens")
    assert [resumed.summary[key] for key in counts] == [whole.summary[key] for key in counts]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_other_signals_save_and_exit_with_their_number(llama, chats, number):
    before = signal.getsignal(number)
    with pytest.raises(SystemExit) as stopped:
        train(llama, chats, RUN, interrupted_at(2, number), {"train.hooks.checkpoint": None})
    assert (stopped.value.code, saved_steps(), signal.getsignal(number)) == (128 + number, ["step-000002"], before)


def test_in_a_notebook_train_can_be_called_again_after_an_interrupt(llama, chats):
    whole = train(llama, chats, RUN, work_dir="whole")
    trainer = tunerhub.build_trainer(RUN | interrupted_at(4), model=llama, train_dataset=chats)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert weight_gap(load(trainer.train().model_dir), load(whole.model_dir)) == 0


def test_an_update_abandoned_half_way_leaves_no_trace(llama, chats):
    @tunerhub.register("trainers", "abrupt")
    class Abrupt(tunerhub.Trainer):
        passes = 0

        def loss(self, scores):
            self.passes += 1
            if self.passes == 9:
                raise KeyboardInterrupt
            return -scores.log_probs.sum()

    cfg = RUN | {"train.micro_batch_tokens": 1, "train.hooks.checkpoint.interval": 2}
    whole = train(llama, chats, cfg, work_dir="whole")
    trainer = tunerhub.build_trainer(cfg | {"trainer.type": "abrupt"}, model=llama, train_dataset=chats)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert weight_gap(load(trainer.train().model_dir), load(whole.model_dir)) == 0


def test_a_start_afresh_logs_no_step_twice(llama, chats):
    cfg = RUN | {"train.hooks.evaluation.at_start": True}
    stop(llama, chats, 2, cfg, val=chats[:1])
    shutil.rmtree("run/checkpoints")
    train(llama, chats, cfg, val=chats[:1], resume=True)
    assert [row["step"] for row in metrics(key="eval_loss")] == [0, 3, 6, 9]


def test_a_checkpoint_of_many_shards_resumes(llama, chats, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    whole = train(llama, chats, RUN, {"tuner.type": "full"}, work_dir="whole")
    stop(llama, chats, 4, RUN, {"tuner.type": "full"})
    assert len(list(Path("run/checkpoints/step-000004").glob("weights-*"))) > 3
    resumed = train(llama, chats, RUN, {"tuner.type": "full"}, resume=True)
    assert weight_gap(load(resumed.model_dir), load(whole.model_dir)) == 0


def test_layout_hooks_and_locations_may_change(llama, chats):
    data, cfg = write_rows("a.jsonl", chats), RUN | {"train.optimizer.type": "sgd"}
    whole = train(llama, data, cfg, work_dir="whole")
    stop(llama, data, 4, cfg, work_dir="first")
    shutil.move("first", "run")
    other = {"train.micro_batch_tokens": 1, "train.packing": "off", "train.hooks.logging.interval": 2}
    resumed = train(shutil.copytree(llama, "moved"), shutil.move(data, "b.jsonl"), cfg, other, resume=True)
    assert weight_gap(load(resumed.model_dir), load(whole.model_dir)) < 1e-6
    assert [row["step"] for row in metrics()] == [1, 2, 3, 4, 6, 8, 9]


@pytest.mark.parametrize(
    ("node", "value"),
    [
        ("train.batch_size", 2),
        ("train.seed", 1),
        ("train.optimizer.lr", 0.5),
        ("train.optimizer.type", "sgd"),
        ("train.lr_scheduler.type", "cosine"),
        ("tuner.rank", 4),
        ("preprocessor.system", "Be brief."),
        ("preprocessor.plugins.special_tokens", None),
        ("preprocessor.plugins.dedupe", {}),
        ("train.max_epochs", 2),
    ],
)
def test_a_change_that_resume_cannot_take_is_refused_by_name(llama, chats, node, value):
    stop(llama, chats, 2, RUN)
    with pytest.raises(UserError, match=node):
        train(llama, chats, RUN, {node: value}, resume=True)
    assert (saved_steps(), len(metrics())) == (["step-000002"], 2)


def test_other_data_or_other_weights_are_refused(llama, chats):
    stop(llama, chats, 2, RUN)
    with pytest.raises(UserError, match=r"dataset\.train now gives other examples"):
        train(llama, chats[::-1], RUN, resume=True)
    with pytest.raises(UserError, match=r"model\.name now gives other weights"):
        train(tiny_model("other", seed=1), chats, RUN, resume=True)


def test_a_finished_run_is_left_alone_and_can_be_made_longer(llama, chats):
    constant = RUN | {"train.lr_scheduler.type": "constant", "train.warmup_steps": 0}
    whole = train(llama, chats, constant, work_dir="whole")
    train(llama, chats, constant, {"train.max_steps": 4})
    files = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*.*") if path.name != ".lock"}
    assert train(llama, chats, constant, {"train.max_steps": 4}, resume=True).steps == 4
    assert files == {path: path.stat().st_mtime_ns for path in files}
    longer = train(llama, chats, constant, resume=True)
    assert weight_gap(load(longer.model_dir), load(whole.model_dir)) == 0
    assert curve("run") == curve("whole")


def test_a_finished_run_with_no_checkpoint_is_never_overwritten(llama, chats):
    cfg = RUN | {"train.hooks.checkpoint": None, "train.max_epochs": 1}
    train(llama, chats, cfg)
    assert train(llama, chats, cfg, resume=True).steps == 3
    with pytest.raises(UserError, match="has no checkpoint to go on from"):
        train(llama, chats, cfg, {"train.max_epochs": 2}, resume=True)


def test_resume_starts_afresh_in_an_empty_folder_and_needs_a_named_one(llama, chats):
    assert train(llama, chats, resume=True).steps == 1
    with pytest.raises(UserError, match="--resume needs the run's folder"):
        train(llama, chats, work_dir=None, resume=True)


def test_resume_alone_takes_the_runs_own_config(llama, chats, cli):
    stop(llama, write_rows("a.jsonl", chats), 2, RUN)
    assert cli("train", "--work-dir", "run", "--resume")[0] == 0
    assert [row["step"] for row in metrics()] == list(range(1, 10))


def test_a_folder_with_a_run_or_with_the_users_files_is_refused(llama, chats):
    train(llama, chats)
    with pytest.raises(UserError, match="already holds a run"):
        train(llama, chats)
    shutil.copytree(llama, "project/model")
    for resume in (False, True):
        with pytest.raises(UserError, match="not a run, but has a model"):
            train(llama, chats, work_dir="project", resume=resume)


def test_a_models_own_folder_is_refused(chats):
    with pytest.raises(UserError, match="holds a model"):
        train(tiny_model("model"), chats, work_dir="model")


def test_the_printed_command_resumes_whatever_the_default_file_says(llama, chats, cli, capsys):
    stop(llama, write_rows("a.jsonl", chats), 2, RUN, work_dir="my run")
    command = shlex.split(capsys.readouterr().err.rpartition("Go on with: tunerhub ")[2])
    Path("tunerhub.yaml").write_text("model: {name: other}")
    assert (cli(*command)[0], summary("my run")["steps"]) == (0, 9)


def test_a_project_folder_may_move_with_the_files_that_its_config_names(llama, chats, monkeypatch):
    Path("old").mkdir()
    Path("old/tokens.txt").write_text("<tool>")
    cfg = {"preprocessor.plugins.special_tokens.add": "tokens.txt", "model.tokenizer": "tokenizer"}
    shutil.copytree(llama, "old/tokenizer")
    monkeypatch.chdir("old")
    stop(llama, chats, 2, RUN, cfg)
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("new")))
    assert train(llama, chats, RUN, cfg, resume=True).steps == 9


def test_two_runs_cannot_share_a_folder(llama, chats):
    refusals = []

    @tunerhub.register("hooks", "intruder")
    class Intruder(tunerhub.Hook):
        def after_step(self, run):
            with pytest.raises(UserError, match="another run is using") as refusal:
                train(llama, chats, resume=True)
            refusals.append(refusal)

    assert train(llama, chats, {"train.hooks.intruder": {}}).status == "finished"
    assert len(refusals) == 1


def test_unnamed_runs_of_the_same_second_get_their_own_folders(llama, chats):
    trainers = [tunerhub.build_trainer(model=llama, train_dataset=chats[:1]) for _ in range(3)]
    assert {trainer.train().work_dir for trainer in trainers} == set(Path("runs").iterdir())
    assert len(list(Path("runs").iterdir())) == 3


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete", "manifest"])
def test_a_damaged_checkpoint_is_passed_over_and_kept(llama, chats, damage, capsys):
    cfg = RUN | {"train.hooks.checkpoint.interval": 2}
    whole = train(llama, chats, cfg, work_dir="whole")
    stop(llama, chats, 5, cfg)
    file = Path("run/checkpoints/step-000005", "state.json" if damage == "manifest" else "optimizer-00001.safetensors")
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flip" else content[:100])
    if damage == "delete":
        file.unlink()
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "lo')
    resumed = train(llama, chats, cfg, resume=True)
    assert "step-000005 is damaged" in capsys.readouterr().err
    assert weight_gap(load(resumed.model_dir), load(whole.model_dir)) == 0
    assert curve("run") == curve("whole")
    assert "damaged-step-000005" in saved_steps()


def test_a_checkpoint_of_a_newer_format_is_refused(llama, chats):
    stop(llama, chats, 2, RUN)
    manifest = Path("run/checkpoints/step-000002/state.json")
    assert json.loads(manifest.read_text())["format"] == 1
    manifest.write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="format 2, from a newer tunerhub"):
        train(llama, chats, RUN, resume=True)


def test_a_refused_write_is_a_clear_error_and_leaves_the_last_checkpoint_whole(llama, chats):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    @tunerhub.register("hooks", "fill_disk")
    class FillDisk(tunerhub.Hook):
        def after_step(self, run):
            if run.step == 4:
                resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))

    cfg = RUN | {"train.hooks.checkpoint": {"interval": 2, "keep": 1}}
    whole = train(llama, chats, cfg, work_dir="whole")
    try:
        with pytest.raises(tunerhub.RunError, match=r"could not write run/checkpoints/step-000004: .*too large"):
            train(llama, chats, cfg, {"train.hooks.fill_disk": {}})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (saved_steps(), summary()["status"]) == (["step-000002"], "failed")
    resumed = train(llama, chats, cfg, {"train.hooks.fill_disk": None}, resume=True)
    assert weight_gap(load(resumed.model_dir), load(whole.model_dir)) == 0


def test_a_template_that_reads_the_date_sees_the_same_day_on_resume(llama, chats):
    cfg = RUN | {"preprocessor.chat_template": "{{ strftime_now('%d %b %Y') }}" + BUILT_IN["chatml"]}
    stop(llama, chats, 2, cfg, {"preprocessor.date": "2020-02-29"})
    whole = train(llama, chats, cfg, {"preprocessor.date": "2020-02-29"}, work_dir="whole")
    assert weight_gap(load(train(llama, chats, cfg, resume=True).model_dir), load(whole.model_dir)) == 0
    assert weight_gap(load(train(llama, chats, cfg, work_dir="today").model_dir), load(whole.model_dir)) > 0
