"""A run's state to the disk and back."""

import json
from collections.abc import Mapping

from torch import Tensor

from tunerhub import disk
from tunerhub.distributed import ranks
from tunerhub.errors import RunError, some
from tunerhub.runs import shards
from tunerhub.runs.checkpoint import Checkpoint, Damaged
from tunerhub.training.gathering import save_from_parts
from tunerhub.training.run import Run


def save_checkpoint(run: Run) -> None:
    checkpoints = run.folder.checkpoints
    with ranks.timed(False):
        if run.step == 0 or ranks.on_main(lambda: run.step in checkpoints.steps()):
            return
        hooks: dict[str, dict[str, object]] = {}
        trainer_state: dict[str, Tensor] = {}

        def begin() -> None:
            with disk.writing(run.folder.metrics):
                disk.sync(run.folder.metrics)  # A resume keeps the rows up to its checkpoint, so they must be there.
            trainer_state.update(_trainer_state(run))
            hooks.update(_hook_states(run))

        ranks.on_main(begin)
        checkpoints.write(run.state, run.signature, hooks, run.engine, trainer_state, run.writer.describe)
        ranks.on_main(lambda: checkpoints.prune(run.keep_checkpoints, run.state.spared))


def restore(run: Run, checkpoint: Checkpoint) -> None:
    manifest = checkpoint.manifest
    run.engine.load_weights(checkpoint.weights())
    run.engine.load_optimizer_state(checkpoint.optimizer_state())
    run.state = manifest.state
    if run.total_steps > manifest.signature.total_steps:
        run.state.stop_reason = None
    for key, hook in run.hooks.items():
        saved = manifest.hooks.get(key)
        if saved and saved["class"] == type(hook).__qualname__:
            hook.load_state_dict(saved["state"])


def save_model(run: Run) -> int:
    """Write model/, and return the step whose weights it holds."""
    try:
        best = _earlier_best(run)
    except RunError:
        save_checkpoint(run)  # Or the last weights would be lost with the best.
        raise
    if best:
        run.engine.load_weights(best.weights())
    if run.engine.holds_masters:
        tensors = run.writer.tuner.saved(run.model)
        save_from_parts(run.engine, tensors, run.folder.gathered, lambda: run.writer.save(run.folder.model))
    else:
        for name, tensor in run.engine.weights():
            shards.check_finite(name, tensor)
        ranks.on_main(lambda: run.writer.save(run.folder.model))
    return best.manifest.state.step if best else run.step


def _earlier_best(run: Run) -> Checkpoint | None:
    step = run.state.best_step
    if not step or step == run.step:
        return None
    try:
        return run.folder.checkpoints.read(step)
    except Damaged as reason:
        best = run.folder.checkpoints.path(step)
        last = run.folder.checkpoints.path(run.step)
        error = RunError(
            f"the best checkpoint, {best}, is damaged ({reason}), so {run.folder.model} can't be written. Restore it "
            f"and resume, or take the last weights: {last} opens wherever a model does."
        )
        raise ranks.on_all(error) from reason


def _trainer_state(run: Run) -> Mapping[str, Tensor]:
    state = run.executor.trainer.state_dict()
    others = [name for name, value in state.items() if not isinstance(value, Tensor)]
    if others:
        raise RunError(f"the trainer's state_dict must return tensors, but has other values for {some(others)}.")
    return state


def _hook_states(run: Run) -> dict[str, dict[str, object]]:
    states: dict[str, dict[str, object]] = {}
    for key, hook in run.hooks.items():
        states[key] = {"class": type(hook).__qualname__, "state": hook.state_dict()}
        try:
            json.dumps(states[key])
        except TypeError as error:
            raise RunError(f"train.hooks.{key}: state_dict must return JSON values. {error}.") from error
    return states
