"""One start of a run, from taking its folder to leaving a summary there, however it ends."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Literal

from tunerhub import console, owned
from tunerhub.config import yaml_text
from tunerhub.config.tree import Entry
from tunerhub.cpu import allocator
from tunerhub.data.examples import Example
from tunerhub.distributed import ranks
from tunerhub.errors import RunError, Stopped, UserError
from tunerhub.runs import restarts, resuming
from tunerhub.runs.checkpoint import Checkpoint
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.saved import Result
from tunerhub.training import loop, saving, signals, summary
from tunerhub.training.run import Run


def execute(run: Run, resume: bool) -> Result:
    with ExitStack() as lock:
        result = ranks.on_main(lambda: _claim(run, resume, lock))
        if result:
            return result
        start = run.folder.checkpoints.newest()
        ranks.on_main(lambda: _check_start(run, start))
        seconds = _prepare_trainer(run, start)
        if start:
            saving.restore(run, start)
            console.say(f"resuming from {start.path}")
        elif resume:
            console.note(f"{run.folder.path} has no checkpoint, so the run starts from the beginning.")
        run.status = "running"
        run.metrics = {}
        run.error = run.failure = None
        run.state.train_seconds += seconds
        restarts.record(run.folder)
        with signals.held() as held, ranks.training(lambda: _failed(run)):
            ranks.on_main(lambda: _begin(run))
            _train(run, held)
    return ranks.on_main(run.folder.result)


def _claim(run: Run, resume: bool, lock: ExitStack) -> Result | None:
    folder = run.folder
    lock.enter_context(folder.locked())
    folder.check_free(resume)  # Another run may have come and gone while the model loaded.
    return resuming.finished(folder, run.signature, run.config)


def _check_start(run: Run, checkpoint: Checkpoint | None) -> None:
    resuming.check(run.folder, checkpoint, run.signature, run.config, run.data)
    run.folder.check_model_replaceable()
    if run.status != "ready" and not checkpoint:
        raise UserError("this trainer stopped before its first checkpoint. Build a new one to start again.")


def _prepare_trainer(run: Run, start: Checkpoint | None) -> float:
    """Before a checkpoint's weights are loaded, so that a run made longer still has its first ones as a reference."""
    started = time.perf_counter()
    trainer = run.executor.trainer
    saved = start.trainer_state() if start else None
    if saved:
        trainer.load_state_dict(saved)

    def to_come() -> Iterator[Example]:
        steps = range(start.manifest.state.step + 1 if start else 1, run.total_steps + 1)
        yield from run.feed.to_come(steps)
        yield from run.data.val or ()

    with allocator.keeping_freed_memory(run.engine.device.type):
        trainer.prepare(to_come(), run.executor.log_probs)
    return time.perf_counter() - started


def _begin(run: Run) -> None:
    summary.write(run)  # First of all files, because it is what marks the folder as a run.
    owned.write_text(run.folder.config, yaml_text.dump(run.config.as_dict(Entry.saved, secrets=False)), "# {}")
    start = run.config.get("tuner.init_from") or run.settings.model.name
    run.folder.write_trained(run.data.train, RunFolder.behind(start) if start else None)
    run.folder.rewind(run.step)


def _train(run: Run, held: signals.Signals) -> None:
    try:
        with ranks.reporting():
            run.notify("before_train")
            ranks.on_main(lambda: run.folder.checkpoints.prune(run.keep_checkpoints, run.state.spared))
            loop.train(run, held)
            model_step = saving.save_model(run)
            run.status = "finished"
            summary.write(run, model_step)
    except BaseException as error:
        run.error = error
        _failed(run, "stopped" if isinstance(error, KeyboardInterrupt | Stopped) else "failed")
        raise
    finally:
        run.notify("after_train")
        if run.status != "finished":
            _say_how_to_resume(run)
        if held.agreed and isinstance(sys.exception(), KeyboardInterrupt | Stopped):
            ranks.gather(None)  # A launcher ends the other ranks as soon as one has left.
    summary.write(run, model_step, hooks_done=True)


def _say_how_to_resume(run: Run) -> None:
    steps = run.folder.checkpoints.steps()
    if not steps:
        return
    command = console.command_line("tunerhub", "train", str(run.folder.config), "--resume")
    console.say(f"the last checkpoint is of step {steps[-1]}. Go on with: {command}")
    if ranks.size() > 1:
        console.say(f"add the launch flags to go on with {ranks.size()} ranks.")


def _failed(run: Run, status: Literal["stopped", "failed"] = "failed") -> None:
    run.status = status
    with suppress(RunError):  # A full disk may be why it failed.
        summary.write(run)
