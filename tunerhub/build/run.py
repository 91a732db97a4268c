"""Building a run. All that can be refused is refused before any weights load."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tunerhub import __version__, console
from tunerhub.build import feeding
from tunerhub.build.builder import Builder
from tunerhub.build.job import Job
from tunerhub.build.saved_model import SavedModel
from tunerhub.build.teacher import fingerprint, load_readout, open_teacher
from tunerhub.build.tuning import check_experts, tune_for_training
from tunerhub.config.schema import Choice, Settings
from tunerhub.cpu import products
from tunerhub.data.feed import Feed
from tunerhub.distributed import agreement, joining, ranks
from tunerhub.distributed.sharded import whole_shape
from tunerhub.engines.base import Engine, EngineChoice
from tunerhub.engines.footprint import placed
from tunerhub.engines.replicated import Replicated
from tunerhub.engines.snapshot import Snapshot
from tunerhub.errors import UserError
from tunerhub.models import dropout
from tunerhub.optim import groups
from tunerhub.optim.optimizers import Optimizer
from tunerhub.optim.schedules import Schedule, Timeline
from tunerhub.preprocessors import audit
from tunerhub.preprocessors.pipeline import Data
from tunerhub.runs import restarts, resuming, signature
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.signature import Signature
from tunerhub.training import evaluation, summary
from tunerhub.training.hook import Hook
from tunerhub.training.policy import LivePolicy
from tunerhub.training.run import Run


@dataclass(frozen=True)
class RunPlan:
    """A run as far as it can be built without its weights."""

    builder: Builder
    folder: RunFolder
    engine: Engine
    hooks: dict[str, Hook]
    data: Data
    feed: Feed
    schedule: Schedule
    signature: Signature
    teacher: SavedModel | None


def plan_run(job: Job, resume: bool) -> RunPlan:
    options = job.settings.train
    ranks.set_timeout(options.timeout)
    folder = _run_folder(options.work_dir, resume)
    checkpoint = ranks.on_main(lambda: folder.checkpoints.newest(verify=False))
    saved = checkpoint.manifest.signature if checkpoint else None
    if checkpoint:
        signature.check_settings(checkpoint.manifest.signature, job.config, checkpoint.path)

    hooks: dict[str, Hook] = {key: choice.build() for key, choice in options.hooks.items() if not _is_engine(choice)}
    engine = _build_engine(job.settings)
    groups.check(options)
    agreement.check_same(summary.versions(engine), "Install the same versions on every node.")
    agreement.check_same(signature.shared_by_ranks(job.config), "Give every node the same config.")

    with resuming.explaining(folder, checkpoint, job.config):
        builder = Builder(job)
        data, feed = feeding.open_data(builder, checkpoint)
    if getattr(job.objects.model, "dtype", None) != torch.float16:  # Such an object computes in fp16 regardless.
        engine.compute_in(builder.precision_on(engine.device))
    _check_router(builder)
    check_experts(builder)
    _check_hooks(hooks, builder, data)
    builder.trainer.check(job.settings, data)
    teacher = open_teacher(builder)

    schedule: Schedule = options.lr_scheduler.build()
    schedule.fit(Timeline.of(options, feed.total_steps, feed.steps_per_epoch))

    now = _signature(builder, teacher, data, feed.total_steps, saved)
    agreement.check_same(now.described(), "Give every node the same files.")
    ranks.on_main(lambda: resuming.check(folder, checkpoint, now, job.config, data))
    return RunPlan(builder, folder, engine, hooks, data, feed, schedule, now, teacher)


def build_run(plan: RunPlan) -> Run:
    builder, engine, data, settings = plan.builder, plan.engine, plan.data, plan.builder.settings
    audit.announce(audit.findings(data))
    optimizer: Optimizer = settings.train.optimizer.build()
    model = builder.load_model(
        engine,
        place=partial(placed, tuner=builder.tuner, optimizer=optimizer),
        tune=partial(tune_for_training, builder, engine, data, plan.signature),
        sample=data.train[0].text_ids.tolist(),
        seed=settings.train.seed,
    )
    if not any(weight.requires_grad for weight in builder.tuner.state(model).values()):
        raise UserError(f"tuner.type = {settings.tuner.name!r} left no weight to train.")
    if not builder.trainer.uses_dropout and dropout.turn_off(model):
        console.note(f"{settings.trainer.name} trains without dropout, since it compares with passes that have none.")
    builder.trainer.load_helpers()
    readout = load_readout(builder, plan.teacher, data.sets)
    executor = builder.build_executor(engine, model, builder.trainer, data.sets, optimizer, readout)
    run = Run(
        settings=settings,
        config=builder.job.config,
        data=data,
        feed=plan.feed,
        policy=LivePolicy(executor, data.preprocessor, Snapshot(engine) if builder.trainer.keeps_start else None),
        schedule=plan.schedule,
        hooks=plan.hooks,
        writer=builder.build_writer(model, data.preprocessor, builder.tuner),
        signature=plan.signature,
        folder=plan.folder,
    )
    _announce(run)
    return run


def engine_choice(settings: Settings) -> EngineChoice | None:
    """None for the default engine, in which each rank holds the whole model."""
    named = {key: choice for key, choice in settings.train.hooks.items() if _is_engine(choice)}
    if len(named) > 1:
        nodes = " and ".join(f"train.hooks.{key}" for key in named)
        raise UserError(f"{nodes} each name an engine, but a run has one. Set the others to null.")
    return next((choice.build() for choice in named.values()), None)


def _is_engine(choice: Choice) -> bool:
    return issubclass(choice.component, EngineChoice)


def _build_engine(settings: Settings) -> Engine:
    if settings.model.device_map and ranks.size() > 1:
        raise UserError(f"model.device_map is for one process, but there are {ranks.size()}. Set it to null.")
    choice = engine_choice(settings)
    return choice.engine(settings) if choice else Replicated(settings)


def _run_folder(work_dir: str | None, resume: bool) -> RunFolder:
    needs_name = {
        "--resume": resume,
        "--max-restarts": restarts.are_possible(),
        "a run on several nodes": len(set(ranks.gather(joining.node()))) > 1,
    }
    for what, holds in needs_name.items():
        if holds and not work_dir:
            raise UserError(f"{what} needs the run's folder. Name it with --work-dir, or as train.work_dir.")
    folder = RunFolder(Path(work_dir).expanduser()) if work_dir else RunFolder.unnamed()
    ranks.on_main(lambda: folder.check_usable(resume))
    agreement.check_shared(folder.path if work_dir else folder.path.parent)
    return folder


def _check_router(builder: Builder) -> None:
    has_router = hasattr(builder.model_config.get_text_config(), "output_router_logits")
    if not getattr(builder.settings.trainer.options, "router_loss", 0):
        return
    if not has_router:
        raise UserError("trainer.router_loss is set, but the model has no router.")
    if builder.classifies:
        raise UserError("trainer.router_loss is set, but transformers' classifiers don't compute that loss.")


def _check_hooks(hooks: dict[str, Hook], builder: Builder, data: Data) -> None:
    settings = builder.settings
    for key, hook in hooks.items():
        if hook.needs_samples and not np.any(builder.trainer.new_tokens(data.train)):
            raise UserError(
                f"train.hooks.{key} needs samples, but trainer.type = {settings.trainer.name!r} draws none in this "
                "run. Set the hook to null."
            )
        hook.check(settings, data)
        if not hook.watches():
            continue
        if data.val is None:
            raise UserError(f"train.hooks.{key} follows a validation metric. Set --val-data or dataset.val_size.")
        evaluation.check_metrics(hook.watches(), data.val, settings, data.labels)
        if not any(other.phase == "measure" for other in hooks.values()):
            raise UserError(f"train.hooks.{key} follows a validation metric, but train.hooks.evaluation is removed.")


def _signature(
    builder: Builder, teacher: SavedModel | None, data: Data, total_steps: int, saved: Signature | None
) -> Signature:
    config = builder.job.config
    examples = {"dataset.train": feeding.fingerprint(data), "dataset.val": data.val.fingerprint() if data.val else None}
    return Signature(
        settings={entry.node: entry.compared() for entry in signature.fixed_on_resume(config)},
        contents=signature.weights(builder.source, config.get("tuner.init_from")) | fingerprint(teacher) | examples,
        total_steps=total_steps,
        revision=builder.job.revision,
        version=__version__,
        learns_end_tokens=saved.learns_end_tokens if saved else True,
        pads_vocabulary=saved.pads_vocabulary if saved else True,
    )


def _announce(run: Run) -> None:
    engine, passes = run.engine, run.executor.memory_plan
    held_out = f", {len(run.data.val):,} for validation" if run.data.val else ""
    examples = "streamed examples" if run.data.stream else f"{len(run.data.train):,} examples"
    console.say(f"plan: {examples}{held_out}; {run.total_steps:,} steps")
    trained = sum(whole_shape(weight).numel() for weight in engine.trained.values())
    precision = str(engine.dtype).removeprefix("torch.")
    line = f"{run.settings.tuner.name}: {trained:,} weights train, on {engine.device} in {precision}; "
    line += f"{run.executor.scorer.path}, {passes} ({passes.free / 1e9:.1f} GB free)"
    if ranks.size() > 1:
        line += f"; {engine.name} on {ranks.size()} ranks"
    elif engine.lockstep:
        line += f"; {engine.name}"
    console.say(line)
    if engine.device.type == "cpu" and engine.dtype == torch.bfloat16 and not products.has_bf16():
        console.say("this processor has no instructions for bf16, so model.dtype=fp32 would be several times as fast.")
