"""What a run would take of one device's memory, from its config and its data. The planner is that of training."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import psutil
import torch

from tunerhub.build import feeding, sketch
from tunerhub.build.builder import Builder
from tunerhub.build.job import configure
from tunerhub.build.peek import Asked
from tunerhub.build.run import engine_choice
from tunerhub.build.teacher import open_teacher
from tunerhub.commands.plan_samples import largest_update, longest_to_come, sampling_peak
from tunerhub.commands.plan_teacher import TeacherSketch
from tunerhub.config.schema import Settings
from tunerhub.data.examples import Example
from tunerhub.data.packing import Batch
from tunerhub.data.sampler import Sampler
from tunerhub.data.store import Examples
from tunerhub.distributed.sharded import note_gathered_as
from tunerhub.engines.footprint import Footprint, Sharding, footprint, placed, trained_as
from tunerhub.forward import needs
from tunerhub.generation.limits import Limits
from tunerhub.models import embeddings
from tunerhub.models.placement import Placement
from tunerhub.optim.optimizers import Optimizer
from tunerhub.preprocessors.pipeline import Data
from tunerhub.training import executor, memory
from tunerhub.training.passes import PassPlan, PassPlanner
from tunerhub.tuners.base import Tuner

# A run is said to fit only if a pass may take this many times its estimate, which also covers fragmentation.
MARGIN = 1.15
_UPDATES_TRIED = 32
# Freed tensors leave holes in the host's heap. With glibc it has come to 0.9 to 1.6 times the estimate.
_HEAP_FACTOR = 1.35


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    memory: int
    """What a run may take of one device."""
    count: int = 1
    per_node: int = 1


@dataclass(frozen=True)
class Forecast:
    settings: Settings
    hardware: Hardware
    dtype: torch.dtype
    held: Footprint
    teacher: int
    """How much of the weights is a teacher's."""
    activations: int
    """All else at the peak."""
    process: int
    """On a CPU, what Python, the libraries and the tokenizer take of that."""
    steps: int
    passes: memory.Plan
    needs: needs.Needs
    longest: int
    """Of the rows' own examples."""
    new_tokens: int
    """The most that the trainer samples after a prompt."""
    rows: Examples
    """Those of training."""

    @property
    def total(self) -> int:
        return self.held.total + self.activations

    @property
    def fits(self) -> bool:
        return self.has_room_for(self.activations - self.process)

    def has_room_for(self, a_pass: int) -> bool:
        return self.held.total + self.process + MARGIN * a_pass <= self.hardware.memory


def forecast(asked: Asked, hardware: Hardware, resume: bool = False) -> Forecast:
    builder = Builder(configure(asked, resume=resume))
    settings, trainer, device = builder.settings, builder.trainer, hardware.device
    if settings.dataset.streaming:
        feeding.expect_stream(builder)
    data = builder.training_data()
    sampler = builder.sampler_of(data)
    options, largest = builder.at_their_largest(trainer, data.sets)
    saved_teacher = open_teacher(builder)
    teacher = TeacherSketch(saved_teacher, device, options, largest) if saved_teacher else None

    # One process that spreads its layers has the room of all the devices, and each holds its share.
    spread = hardware.count if settings.model.device_map else 1
    ranks = hardware.count // spread
    engine = engine_choice(settings)
    sharding = engine.sharding(settings, ranks, hardware.per_node) if engine else Sharding(ranks)
    if engine:
        engine.check_model(builder.model_config, ranks)
    dtype = builder.precision_on(device)
    optimizer: Optimizer = options.optimizer.build()
    model = _tuned_sketch(builder, data, Placement(device, dtype), optimizer, sharding)
    held = footprint(model, optimizer, sharding, dtype)
    if device.type == "cpu" and sharding.by_layer:  # The host is the device.
        held = footprint(model, optimizer, replace(sharding, offload_optimizer=False, offload_param=False), dtype)
    teachers = teacher.weights if teacher else 0
    start = _snapshot_bytes(model, sharding) if trainer.keeps_start and device.type == "cpu" else 0
    held = replace(held, weights=held.weights + teachers + start + trainer.helper_bytes(device))

    lengths = memory.Lengths.of(*largest)
    longest = max(examples.longest for examples in largest)
    path = sketch.likely_path(model, options.packing, longest, memory.largest_budget(options, device.type).most)
    path = replace(path, saves_memory=executor.may_save_memory(options, sharding))
    needed = needs.estimate(model, path, dtype, device, longest, max(examples.pixel_values for examples in largest))
    process = psutil.Process().memory_info().rss if device.type == "cpu" else 0
    free = hardware.memory * spread - process - held.total
    passes = memory.plan(options, needed, free, lengths, device.type, model.supports_gradient_checkpointing)

    router_loss, lockstep = bool(trainer.options.router_loss), sharding.sums_each_pass
    planner = PassPlanner(path, passes.budget, passes.recompute_above, router_loss, lockstep)
    updates = [largest_update(builder, rows) for rows in _updates(data.train, largest[0], sampler)]
    shares = [share for update in updates for share in planner.shares(update, ranks) if share]
    if teacher:
        needed = teacher.beside(needed, embeddings.size(model))
    peak = _peak(_pass_plans(model, planner, shares, device, sharding), needed, held, device)
    if teacher:
        peak = teacher.peak(shares, free, students=peak)
    new_tokens = int(np.max(trainer.new_tokens(data.train)))
    if new_tokens:  # The sampler lets go of its cache before the update.
        peak = max(peak, sampling_peak(shares, model, needed, dtype, Limits.within(free, device), int(free / MARGIN)))
    return Forecast(
        settings=settings,
        hardware=hardware,
        dtype=dtype,
        held=Footprint(*(part // spread for part in astuple(held))),
        teacher=teachers // spread,
        activations=peak // spread + process,
        process=process,
        steps=sampler.total_steps,
        passes=passes,
        needs=needed,
        longest=memory.Lengths.of(*data.sets).largest,
        new_tokens=min(new_tokens, longest),
        rows=data.train,
    )


def _snapshot_bytes(model: Any, sharding: Sharding) -> int:
    """The host's copy of the weights that train, as the run began."""
    whole = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    return whole // sharding.ranks if sharding.splits_weights else whole


def _pass_plans(
    model: Any, planner: PassPlanner, shares: list[list[Example]], device: torch.device, sharding: Sharding
) -> list[PassPlan]:
    has_dropout = any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules())
    threads = 1 if has_dropout else executor.usable_threads(model, planner.path, device, sharding)
    return [planner.simple(share) if sharding.sums_each_pass else planner.cheapest(share, threads) for share in shares]


def _tuned_sketch(builder: Builder, data: Data, where: Placement, optimizer: Optimizer, sharding: Sharding) -> Any:
    settings = builder.settings
    # An adapter to continue has put its shape in the options, and its weights are not needed.
    new = {"init_from": None} if hasattr(settings.tuner.options, "init_from") else {}
    tuner = settings.tuner.component(settings.tuner.options.model_copy(update=new))
    assert isinstance(tuner, Tuner)
    model = sketch.model_of(builder.model_config, settings.model, placed(where, tuner, optimizer))
    rows = [embeddings.size(model) - 1] if _trains_token_rows(data, model) else []
    with torch.device("meta"):
        model = tuner.tune(model, rows, replace(builder.source, adapter=None), builder.family)
    is_rounded = sharding.rounds_weights(model, where.dtype)
    for weight in model.parameters():
        if is_rounded and not sharding.by_layer:
            weight.data = weight.to(where.dtype)
        elif weight.requires_grad:
            weight.data = weight.to(trained_as(weight.dtype, optimizer, where.dtype))
    if is_rounded:
        note_gathered_as(model, where.dtype)
    return model


def _trains_token_rows(data: Data, model: Any) -> bool:
    """Whether tokens are added, or answers end with one that the base doesn't stop on."""
    known_ends = data.preprocessor.base_stop_ids
    has_new_end = bool(known_ends) and not data.stats.stop_ids <= set(known_ends)
    is_longer = len(data.preprocessor.tokenizer) > embeddings.size(model)
    return has_new_end or is_longer or any(plugin.named_tokens for plugin in data.plugins.values())


def _updates(rows: Examples, largest: Examples, sampler: Sampler) -> Iterator[Examples]:
    """Some from all over the run, and of the rows that it will meet, the one that gives the longest example."""
    steps = sampler.total_steps
    for step in np.unique(np.linspace(1, steps, _UPDATES_TRIED).astype(int)).tolist():
        yield rows.select(sampler.update(step))
    lengths = np.where(sampler.used_in(range(1, steps + 1)), largest.records["length"], 0)
    yield rows.select(lengths.argmax(0, keepdims=True))
    if rows.bound:
        yield longest_to_come(rows)


def _peak(plans: list[PassPlan], needed: needs.Needs, held: Footprint, device: torch.device) -> int:
    peaks = [_peak_of_each_thread(plan, needed, held) for plan in plans]
    peak = sum(map(max, zip_longest(*peaks, fillvalue=0)))  # Each thread keeps a heap of its own.
    return int(peak * _HEAP_FACTOR) if device.type == "cpu" else peak


def _peak_of_each_thread(plan: PassPlan, needed: needs.Needs, held: Footprint) -> list[int]:
    """Threads have gradients of their own, and the first holds a shared prefix throughout."""
    own_gradients = held.gradients if len(plan.queues) > 1 else 0
    peaks = []
    for queue in plan.passes():
        sizes = (needed.of(one.batch.size, one.recomputes, _keys(one.batch), one.batch.held) for one in queue)
        peaks.append(max(sizes, default=0) + own_gradients)
    if plan.prefix:
        peaks[0] += int(needed.kept.of(plan.prefix.size, _keys(plan.prefix)))
    return peaks


def _keys(batch: Batch) -> float:
    """How many a query reads, on average."""
    if not batch.segments:
        return batch.input_ids.shape[1]
    return sum((len(segment.path) - segment.shared) * len(segment.path) for segment in batch.segments) / batch.size
