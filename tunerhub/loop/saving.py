"""A run's state to the disk and back."""

import json

from tunerhub import console, disk
from tunerhub.errors import RunError
from tunerhub.loop import shards
from tunerhub.loop.checkpoint import Checkpoint, Damaged
from tunerhub.loop.run import Run


def save_checkpoint(run: Run) -> None:
    checkpoints = run.folder.checkpoints
    if run.step == 0 or run.step in checkpoints.steps():
        return
    with disk.writing(run.folder.metrics):
        disk.sync(run.folder.metrics)  # A resume keeps the rows up to its checkpoint, so they must be there.
    checkpoints.write(run.state, run.pins, _hook_states(run), run.engine, run.writer.describe)
    checkpoints.prune(run.keep_checkpoints, run.state.spared)


def restore(run: Run, checkpoint: Checkpoint) -> None:
    manifest = checkpoint.manifest
    run.engine.load_weights(checkpoint.weights())
    run.engine.load_optimizer_state(checkpoint.optimizer_state())
    run.state = manifest.state
    if run.total_steps > manifest.pins.total_steps:
        run.state.stop_reason = None
    for key, hook in run.hooks.items():
        if (saved := manifest.hooks.get(key)) and saved["class"] == type(hook).__qualname__:
            hook.load_state_dict(saved["state"])


def save_model(run: Run) -> int:
    """Write model/, and return the step whose weights it holds."""
    step = run.state.best_step or run.step
    if step != run.step:
        try:
            run.engine.load_weights(run.folder.checkpoints.read(step).weights())
        except Damaged as reason:
            console.warn(f"the best checkpoint, of step {step}, is lost ({reason}); saving the last weights instead.")
            step = run.step
    for name, tensor in run.engine.weights():
        shards.check_finite(name, tensor)
    run.writer.save(run.folder.model)
    return step


def _hook_states(run: Run) -> dict[str, dict[str, object]]:
    states: dict[str, dict[str, object]] = {}
    for key, hook in run.hooks.items():
        states[key] = {"class": type(hook).__qualname__, "state": hook.state_dict()}
        try:
            json.dumps(states[key])
        except TypeError as error:
            raise RunError(f"train.hooks.{key}: state_dict must return JSON values. {error}.") from error
    return states
