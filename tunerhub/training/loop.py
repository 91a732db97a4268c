"""The one training loop: steps and hooks. How an update is computed is the executor's matter."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tunerhub import disk
from tunerhub.cpu import allocator
from tunerhub.data.store import Examples
from tunerhub.distributed import ranks
from tunerhub.errors import RunError, UserError, some
from tunerhub.runs.folder import finite
from tunerhub.runs.state import Update
from tunerhub.training import memory, saving
from tunerhub.training.executor import Outcome
from tunerhub.training.run import Run
from tunerhub.training.signals import Signals


def train(run: Run, signals: Signals) -> None:
    run.policy.begin(run.work_dir, run.writer.tuner, signals)
    with ranks.timed(), allocator.keeping_freed_memory(run.engine.device.type):
        if run.state.owes_evaluation:
            _finish_evaluation(run)
        while not (signals.agree() or run.is_over):
            run.metrics = {}
            run.checkpoint_wanted = False
            run.update = _step(run, signals)
            _tell_hooks(run)
            _remember_metrics(run, run.update.loss)
            if run.checkpoint_wanted or run.failure:
                saving.save_checkpoint(run)
            if run.failure:
                raise run.failure
    if signals.agreed:
        saving.save_checkpoint(run)
        raise signals.exception()


def _step(run: Run, signals: Signals) -> Update:
    started = time.perf_counter()
    step = run.step + 1
    with _saving_on_failure(run, signals):
        selected, position = run.feed.update(step, run.state.stream)
        prepared = run.executor.trainer.examples_for(selected, step, run.policy)
        if run.executor.vision and step < run.total_steps:
            run.executor.look_ahead(run.feed.update(step + 1, position).rows)
    outcome = run.executor.update(prepared.examples, step, run.schedule.factor(step))
    if not math.isfinite(outcome.grad_norm):
        raise _not_finite(step, outcome, selected)
    computed, peaks = zip(*ranks.gather((outcome.computed_tokens, memory.peak(run.engine.device))), strict=True)
    tokens = sum(map(len, prepared.examples))
    seconds = time.perf_counter() - started

    if position:
        _record_trained(run, selected)
    run.peak_memory = max(peaks)
    run.rollouts = prepared.rollouts
    run.state.step = step
    run.state.stream = position
    run.state.examples += len(selected)
    run.state.tokens += tokens
    run.state.target_tokens += sum(example.targets for example in prepared.examples)
    run.state.computed_tokens += sum(computed)
    run.state.train_seconds += seconds
    epoch = step / run.feed.steps_per_epoch
    measures = {**prepared.measures, **outcome.measures}
    return Update(step, epoch, outcome.loss, outcome.lr, outcome.grad_norm, tokens / seconds, measures)


def _record_trained(run: Run, rows: Examples) -> None:
    """For `eval`. A stored set's are all recorded at the start."""
    if run.is_main:
        with disk.writing(run.folder.trained), run.folder.trained.open("ab") as file:
            file.write(rows.identities.tobytes())


@contextmanager
def _saving_on_failure(run: Run, signals: Signals) -> Iterator[None]:
    """Such as of a stream's read or row, a reward or a server. The steps so far need not be made again."""
    try:
        yield
    except (RunError, UserError) as error:
        if not ranks.is_on_all(error):
            raise
        saving.save_checkpoint(run)
        if signals.agree():  # A sampler stops waiting for its server at a signal.
            raise signals.exception() from None
        raise


def _tell_hooks(run: Run) -> None:
    run.notify("after_step")
    if run.at_epoch_end:
        run.notify("after_epoch")
    has_evaluated = bool(run.metrics)
    if has_evaluated:
        run.notify("after_eval")
    run.agree()
    if run.is_over:
        run.notify("after_last_step")
        if run.metrics and not has_evaluated:
            run.notify("after_eval")
        run.agree()


def _finish_evaluation(run: Run) -> None:
    """One that failed before the checkpoint has now been made, at the start. It may make this step the best."""
    run.state.owes_evaluation = False
    if run.metrics:
        run.notify("after_eval")
        run.agree()
        _remember_metrics(run, run.state.metrics[run.step]["loss"])


def _remember_metrics(run: Run, loss: float | None) -> None:
    best = {step: row for step, row in run.state.metrics.items() if step == run.state.best_step}
    row = {"loss": loss} | {f"eval_{name}": value for name, value in run.metrics.items()}
    run.state.metrics = best | {run.step: finite(row)}


def _not_finite(step: int, outcome: Outcome, examples: Examples) -> RunError:
    what = "gradient" if math.isfinite(outcome.loss) else "loss"
    rows = some((str(examples.place(index)) for index in range(len(examples))), 4)
    return RunError(
        f"step {step}: the {what} is not finite, so the weights were left as they were. The step's rows: {rows}. "
        "A lower train.optimizer.lr, or a wider model.dtype, may help."
    )
