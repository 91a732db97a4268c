"""Config -> tokenizer -> examples -> model -> tuner -> engine -> run. All that can be refused early is."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tunerhub import __version__, console
from tunerhub.build.configure import Configured
from tunerhub.build.pairing import check_pairing
from tunerhub.config.schema import Settings
from tunerhub.data.sampler import Sampler
from tunerhub.distributed import agreement, joining, ranks
from tunerhub.engines.base import Engine
from tunerhub.engines.footprint import placed
from tunerhub.engines.replicated import Replicated
from tunerhub.errors import UserError, some
from tunerhub.export.model_folder import ModelWriter
from tunerhub.forward.scorer import Route, Scorer
from tunerhub.generation import stopping
from tunerhub.models import embeddings, end_tokens, overflow, padding, quantised
from tunerhub.models.family import check_length, length_limit, needed_plugin
from tunerhub.models.placement import Placement, choose_dtype, whole_shape
from tunerhub.models.source import ModelSource
from tunerhub.optim.optimizers import Optimizer
from tunerhub.optim.schedules import Schedule, Timeline
from tunerhub.preprocessors import audit, pipeline
from tunerhub.runs import pins, restarts, resuming
from tunerhub.runs.folder import RunFolder
from tunerhub.trainers.base import Objective
from tunerhub.training import evaluation, fitting, summary
from tunerhub.training.hook import Hook
from tunerhub.training.run import Run
from tunerhub.tuners.base import Tuner
from tunerhub.tuners.full import Full


@dataclass(frozen=True)
class Objects:
    """What a Python caller passes in place of names."""

    model: Any = None
    tokenizer: Any = None
    train_rows: Iterable[Any] | None = None
    val_rows: Iterable[Any] | None = None


@dataclass(frozen=True)
class Plan:
    """A run as far as it can be prepared without its weights."""

    configured: Configured
    objects: Objects
    model_config: Any
    data: pipeline.Data
    sampler: Sampler
    schedule: Schedule
    hooks: dict[str, Hook]
    engine: Engine
    pins: pins.Pins
    folder: RunFolder
    resume: bool


def encode(configured: Configured, objects: Objects, validated_on: str | None = None) -> tuple[Any, pipeline.Data]:
    """The model's config and the examples. No weights are loaded."""
    settings, source, family = configured.settings, configured.source, configured.family
    if source is None:
        raise UserError("there is data but no model. Name one with --model, or as model.name.")
    if objects.train_rows is None and not settings.dataset.train:
        raise UserError("there is a model but no training data. Name it with --data, or as dataset.train.")
    if objects.tokenizer is None and not source.tokenizer.name:
        raise UserError("a model that is passed as an object needs a tokenizer too.")
    if objects.model is not None and settings.model.config_overrides:
        raise UserError("model.config_overrides can't change a model that is passed as an object. Pass its name.")
    config = family.load_config(source) if objects.model is None else objects.model.config
    tokenizer = family.load_tokenizer(source) if objects.tokenizer is None else objects.tokenizer
    known_ends = stopping.base_stop_ids(source, tokenizer, objects.model)
    is_adapter = getattr(settings.tuner.component, "continues_adapters", False)
    limit = length_limit(config, tokenizer)
    encoder = pipeline.build_encoder(settings, tokenizer, config, limit, known_ends if is_adapter else ())
    data = pipeline.prepare(settings, encoder, objects.train_rows, objects.val_rows, validated_on)
    check_pairing(settings, data.train)
    if len(data.stats.stop_ids) == 1 and data.stats.stop_ids.isdisjoint(known_ends):
        data.preprocessor.adopt_end_token(*data.stats.stop_ids)
    return config, data


def plan(configured: Configured, objects: Objects, resume: bool) -> Plan:
    settings, options = configured.settings, configured.settings.train
    ranks.set_timeout(options.timeout)
    folder = _folder(options.work_dir, resume)
    checkpoint = ranks.on_main(lambda: folder.checkpoints.newest(verify=False))
    if checkpoint:
        pins.check_settings(checkpoint.manifest.pins, configured.root, checkpoint.path)
    hooks: dict[str, Hook] = {key: choice.build() for key, choice in options.hooks.items()}
    engine = next(filter(None, (hook.engine(settings) for hook in hooks.values())), None) or Replicated(settings)
    agreement.check_same(summary.versions(engine), "Install the same versions on every node.")
    agreement.check_same(pins.common(configured.root), "Give every node the same config.")
    validated_on = checkpoint.manifest.pins.contents.get("dataset.val") if checkpoint else None
    with resuming.explaining(folder, checkpoint, configured.root):
        model_config, data = encode(configured, objects, validated_on)
    if getattr(objects.model, "dtype", None) != torch.float16:  # Such an object computes in fp16 whatever is chosen.
        engine.compute_in(choose_dtype(settings.model.dtype, engine.device, model_config.to_dict()))
    _check_hooks(hooks, settings, data)
    sampler = Sampler.of(options, len(data.train))
    pinned = _pins(configured, data, options.max_steps or options.max_epochs * sampler.steps_per_epoch)
    pinned = replace(pinned, learns_end_tokens=checkpoint.manifest.pins.learns_end_tokens if checkpoint else True)
    pinned = replace(pinned, pads_vocabulary=checkpoint.manifest.pins.pads_vocabulary if checkpoint else True)
    schedule: Schedule = options.lr_scheduler.build()
    schedule.fit(Timeline.of(options, pinned.total_steps, sampler.steps_per_epoch))
    agreement.check_same(pinned.described(), "Give every node the same files.")
    ranks.on_main(lambda: resuming.check(folder, checkpoint, pinned, configured.root, data))
    return Plan(configured, objects, model_config, data, sampler, schedule, hooks, engine, pinned, folder, resume)


def load(plan: Plan) -> Run:
    settings, engine, data = plan.configured.settings, plan.engine, plan.data
    audit.announce(audit.findings(data))
    tuner: Tuner = settings.tuner.build()
    optimizer: Optimizer = settings.train.optimizer.build()
    load_in, sample = (
        partial(_tuned_model, plan, tuner, optimizer),
        [*data.train[0].encoder_ids, *data.train[0].input_ids],
    )
    may_widen = settings.model.dtype == "auto" and plan.objects.model is None
    model = overflow.loaded_without(load_in, engine.dtype, sample, engine.running_as_loaded, may_widen)
    weights = tuner.state(model)
    if not any(weight.requires_grad for weight in weights.values()):
        raise UserError(f"tuner.type = {settings.tuner.name!r} left no weight to train.")
    trainer = settings.trainer.build()
    if trainer.options.router_loss and not hasattr(model.config.get_text_config(), "output_router_logits"):
        raise UserError("trainer.router_loss is set, but the model has no router.")

    both = [data.train, *([data.val] if data.val else [])]
    check_length(model, length_limit(plan.model_config, data.preprocessor.tokenizer), max(one.longest for one in both))
    objective = Objective(Scorer(model, Route(), bool(trainer.options.router_loss)), trainer).eval()
    engine.prepare(objective, tuner, optimizer, settings.train.max_grad_norm)
    passes = fitting.for_training(engine, optimizer, settings.train, both)

    trained = sum(whole_shape(weight).numel() for weight in weights.values() if weight.requires_grad)
    held_out = f", {len(data.val):,} for validation" if data.val else ""
    console.say(f"plan: {len(data.train):,} examples{held_out}; {plan.pins.total_steps:,} steps")
    console.say(
        f"{settings.tuner.name}: {trained:,} weights train, on {engine.device} in "
        f"{str(engine.dtype).removeprefix('torch.')}; {objective.scorer.route}, {passes} "
        f"({passes.free / 1e9:.1f} GB free)"
        + (f"; {engine.name} on {ranks.size()} ranks" if ranks.size() > 1 else f"; {engine.name}" * engine.lockstep)
    )
    writer = _writer(plan, model, tuner)
    parts = (plan.sampler, objective, engine, plan.schedule, plan.hooks, writer, plan.pins, plan.folder)
    return Run(settings, plan.configured.root, data, *parts)


def _writer(plan: Plan, model: Any, tuner: Tuner) -> ModelWriter:
    configured, preprocessor = plan.configured, plan.data.preprocessor
    source = configured.source
    assert source is not None
    plugin = needed_plugin(configured.family, source, model.config, preprocessor.tokenizer, tuner.continues_adapters)
    return ModelWriter(model, preprocessor, tuner, configured.settings, configured.description, source, plugin)


def _folder(work_dir: str | None, resume: bool) -> RunFolder:
    several_nodes = len(set(ranks.gather(joining.node()))) > 1
    needs = {"--resume": resume, "--max-restarts": restarts.are_possible(), "a run on several nodes": several_nodes}
    if not work_dir and (what := next((what for what, holds in needs.items() if holds), None)):
        raise UserError(f"{what} needs the run's folder. Name it with --work-dir, or as train.work_dir.")
    folder = RunFolder(Path(work_dir).expanduser()) if work_dir else RunFolder.unnamed()
    ranks.on_main(lambda: folder.check_usable(resume))
    agreement.check_shared(folder.path if work_dir else folder.path.parent)
    return folder


def _tuned_model(plan: Plan, tuner: Tuner, optimizer: Optimizer, dtype: torch.dtype) -> Any:
    plan.engine.compute_in(dtype)
    configured, data, tokenizer = plan.configured, plan.data, plan.data.preprocessor.tokenizer
    source, model = configured.source, plan.objects.model
    assert source is not None
    torch.manual_seed(configured.settings.train.seed)
    if model is None:
        placement = placed(Placement(plan.engine.device, dtype), tuner, optimizer)
        load_at = partial(configured.family.load_model, source, plan.model_config)
        model = plan.engine.load_model(load_at, placement, plan.model_config)
    elif not (getattr(model, "is_quantized", False) or hasattr(model, "hf_device_map")):
        model.to(plan.engine.device)
    if plan.objects.model is not None:
        agreement.check_same_weights(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("model.device_map left some weights offloaded, and those can't take part in training.")

    quantised.protect_four_bits(model)
    own_rows = embeddings.size(model)
    rows = {
        index
        for plugin in data.plugins.values()
        for index in plugin.edit_model(model, tokenizer, data.stats.control_ids)
    }
    if plan.objects.tokenizer is not None or configured.settings.model.tokenizer:
        rows.update(_not_in_base(configured, source, min(len(tokenizer), embeddings.size(model))))
    if data.stats.highest_id >= embeddings.size(model):
        raise UserError(
            f"the data has the token id {data.stats.highest_id}, but the model has only {embeddings.size(model)} "
            "embedding rows. The preprocessing plugin special_tokens adds rows; is it removed?"
        )
    rows.update(_prepare_end_tokens(plan, model, source))
    pads = plan.pins.pads_vocabulary and embeddings.size(model) > own_rows
    if pads and isinstance(tuner, Full):
        padding.add_rows(model)
    torch.manual_seed(configured.settings.train.seed)  # The adapter starts the same whatever was loaded or added.
    with plan.engine.tuning():
        tuned = tuner.tune(model, sorted(rows), source, configured.family)
        if pads and tuner.continues_adapters:
            padding.add_hidden_rows(model)
    return tuned


def _prepare_end_tokens(plan: Plan, model: Any, source: ModelSource) -> list[int]:
    """Returns the ids whose rows must train, because answers end with a token that the model did not stop on."""
    preprocessor, engine = plan.data.preprocessor, plan.engine
    unfamiliar = stopping.set_stop_tokens(model, preprocessor.tokenizer, plan.data.stats.stop_ids, source)
    ends = [index for index in unfamiliar if index not in preprocessor.base_stop_ids]
    if not (ends and plan.pins.learns_end_tokens):
        return []
    names = some(preprocessor.tokenizer.convert_ids_to_tokens(ends))
    console.note(f"answers end with {names}, which the model did not stop on, so that embedding trains too.")
    continues = source.adapter or getattr(plan.configured.settings.tuner.options, "init_from", None)
    if continues or model.config.is_encoder_decoder:
        return ends
    with engine.running_as_loaded(model):
        return ends + end_tokens.fit_rows(model, plan.data.train, [*ends, *preprocessor.base_stop_ids[:1]])


def _not_in_base(configured: Configured, source: ModelSource, size: int) -> range:
    """The ids that a tokenizer from elsewhere has beyond the base's own. An adapter must carry their rows."""
    try:
        own = configured.family.load_tokenizer(replace(source, tokenizer=source.base)) if source.base.name else None
    except UserError:
        own = None
    return range(0) if own is None else range(len(own), size)


def _check_hooks(hooks: dict[str, Hook], settings: Settings, data: pipeline.Data) -> None:
    for key, hook in hooks.items():
        hook.check(settings, data)
        if data.val is not None:
            evaluation.check_metrics(hook.watches(), data.val)
        if hook.watches() and data.val is None:
            raise UserError(f"train.hooks.{key} follows a validation metric. Set --val-data or dataset.val_size.")
        if hook.watches() and not any(other.phase == "measure" for other in hooks.values()):
            raise UserError(f"train.hooks.{key} follows a validation metric, but train.hooks.evaluation is removed.")


def _pins(configured: Configured, data: pipeline.Data, total_steps: int) -> pins.Pins:
    assert configured.source is not None
    contents = pins.weights(configured.source, configured.root.get("tuner.init_from")) | {
        "dataset.train": data.train.fingerprint(),
        "dataset.val": data.val.fingerprint() if data.val else None,
    }
    settings = {entry.node: entry.pinned() for entry in pins.fixed(configured.root)}
    return pins.Pins(settings, contents, total_steps, configured.revision, __version__)
