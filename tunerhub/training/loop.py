"""The one training loop. It names no back end and no objective."""

import hashlib
import math
import time
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tunerhub.cpu import host
from tunerhub.data.examples import Example
from tunerhub.distributed import ranks
from tunerhub.engines.base import Stepped
from tunerhub.errors import RunError, some
from tunerhub.models import placement
from tunerhub.runs.folder import finite
from tunerhub.runs.state import Update
from tunerhub.training import memory, saving
from tunerhub.training.passes import Pass, Work, divide, perform
from tunerhub.training.retrying import make_room
from tunerhub.training.run import Run
from tunerhub.training.signals import Signals


def train(run: Run, signals: Signals) -> None:
    with ranks.timed(), host.keeping_freed_memory():
        while not (signals.agree() or run.is_over):
            run.metrics, run.checkpoint_wanted = {}, False
            run.update = _step(run)
            _tell_hooks(run)
            _remember_metrics(run, run.update)
            if run.checkpoint_wanted:
                saving.save_checkpoint(run)
    if signals.agreed:
        saving.save_checkpoint(run)
        raise signals.exception()


def _gradients(
    run: Run, step: int, examples: Sequence[Example], work: Work, begun: list[Pass]
) -> list[dict[str, Tensor]]:
    """Each pass's share of the loss, and of whatever else the trainer measures."""
    engine, seed = run.engine, partial(_seed, run.engine.device, run.settings.train.seed, step, ranks.rank())
    total = run.objective.trainer.count(examples)  # Of the whole update, on all ranks.

    def make(one: Pass) -> dict[str, Tensor]:
        begun.append(one)
        seed(one.number)
        with engine.accumulating(last=one.last):
            output = engine.forward(one.batch)
            part = output.loss * one.counts / total  # A sum, never a mean of means.
            # Where the loss isn't finite its gradients may still be, and must not count as sound.
            one.backward(part * torch.where(part.isfinite(), 1.0, torch.nan))
        return {name: value * one.counts / total for name, value in output.measures.items()} | {"loss": part.detach()}

    seed(-1)  # For a trunk.
    return perform(engine, work, True, make)


def _update(run: Run, step: int, examples: Sequence[Example]) -> tuple[dict[str, float], Stepped, int]:
    """The loss and other measures, what the engine did, and how many tokens this rank computed."""
    while True:
        work, begun = divide(run.engine, examples), list[Pass]()
        try:
            shares = _gradients(run, step, examples, work, begun)
            break
        except RuntimeError as error:
            if not placement.is_out_of_memory(error):
                raise
        # Only outside that block does the error let go of the failed pass's tensors.
        make_room(run.engine, run.settings.train, work, begun[-1] if begun else None)
    names = dict.fromkeys(name for share in shares for name in share)
    sums = {name: sum(share.get(name, 0.0) for share in shares) for name in names}
    stepped = run.engine.step(run.schedule.factor(step))
    parts = ranks.gather({name: float(value) for name, value in sums.items()})
    means = {name: sum(part.get(name, 0.0) for part in parts) for name in max(parts, key=len)}
    return means, stepped, work.tokens


def _step(run: Run) -> Update:
    state, step, started = run.state, run.step + 1, time.perf_counter()
    chosen = run.data.train.select(run.sampler.update(step))
    examples = list(chosen)
    means, stepped, computed = _update(run, step, examples)
    while not math.isfinite(stepped.grad_norm):
        loss = means["loss"]
        # An overflow in fp16 repeats the update at a smaller scale, so that no rows are skipped.
        if not (math.isfinite(loss) and run.engine.back_off()):
            raise RunError(
                f"step {step}: the {'gradient' if math.isfinite(loss) else 'loss'} is not finite, so the weights were "
                f"left as they were. The step's rows: {some((str(chosen.place(at)) for at in range(len(chosen))), 4)}. "
                "A lower train.optimizer.lr, or a wider model.dtype, may help."
            )
        means, stepped, computed = _update(run, step, examples)
    used = ranks.gather((computed, memory.peak(run.engine.device)))
    tokens, seconds = sum(map(len, examples)), time.perf_counter() - started
    state.step, run.peak_memory = step, max(peak for _, peak in used)
    state.examples += len(examples)
    state.tokens += tokens
    state.target_tokens += sum(example.targets for example in examples)
    state.computed_tokens += sum(count for count, _ in used)
    state.train_seconds += seconds
    epoch, loss = step / run.sampler.steps_per_epoch, means.pop("loss")
    return Update(step, epoch, loss, stepped.lr, stepped.grad_norm, tokens / seconds, means)


def _tell_hooks(run: Run) -> None:
    run.notify("after_step")
    if run.at_epoch_end:
        run.notify("after_epoch")
    if evaluated := bool(run.metrics):
        run.notify("after_eval")
    run.agree()
    if run.is_over:
        run.notify("after_last_step")
        if run.metrics and not evaluated:
            run.notify("after_eval")
        run.agree()


def _seed(device: torch.device, *parts: int) -> None:
    """Dropout depends on these alone, so a checkpoint needs no random state."""
    # torch.manual_seed would also keep the seed, with a formatted traceback, for each kind of device that is absent.
    seed = int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        getattr(module, "manual_seed_all", module.manual_seed)(seed)


def _remember_metrics(run: Run, update: Update) -> None:
    kept = {step: row for step, row in run.state.metrics.items() if step == run.state.best_step}
    row = {"loss": update.loss} | {f"eval_{name}": value for name, value in run.metrics.items()}
    run.state.metrics = kept | {run.step: finite(row)}
