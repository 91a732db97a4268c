"""What a run would take of one device's memory, from its config and its data. The planner is that of training."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch

from tunerhub.build import assemble
from tunerhub.build.configure import Configured, configure
from tunerhub.config.layers import Layer
from tunerhub.config.schema import Settings
from tunerhub.cpu import lanes
from tunerhub.data.examples import Example
from tunerhub.data.packing import Batch
from tunerhub.data.sampler import Sampler
from tunerhub.engines.footprint import Footprint, Sharding, footprint, placed, trained_as
from tunerhub.forward import needs, sketch
from tunerhub.forward.scorer import Scorer
from tunerhub.models import embeddings
from tunerhub.models.placement import Placement, choose_dtype
from tunerhub.optim.optimizers import Optimizer
from tunerhub.preprocessors.pipeline import Data
from tunerhub.training import fitting, memory, passes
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


@dataclass(frozen=True)
class Forecast:
    settings: Settings
    hardware: Hardware
    dtype: torch.dtype
    held: Footprint
    activations: int
    """All else at the peak."""
    process: int
    """On a CPU, what Python, the libraries and the tokenizer take of that."""
    steps: int
    passes: memory.Plan
    needs: needs.Needs
    longest: int

    @property
    def total(self) -> int:
        return self.held.total + self.activations

    @property
    def fits(self) -> bool:
        return self.has_room_for(self.activations - self.process)

    def has_room_for(self, a_pass: int) -> bool:
        return self.held.total + self.process + MARGIN * a_pass <= self.hardware.memory


def forecast(given: Sequence[Layer], hardware: Hardware, resume: bool = False) -> Forecast:
    with mock.patch.dict(os.environ, WORLD_SIZE=str(hardware.count)):  # Some batch sizes count for each rank.
        configured = configure(given, resume)
    config, data = assemble.encode(configured, assemble.Objects())
    assert configured.source is not None
    settings, options = configured.settings, configured.settings.train
    # One process that spreads its layers has the room of all the devices, and each holds its share.
    spread, ranks = (hardware.count, 1) if settings.model.device_map else (1, hardware.count)
    shardings = (choice.build().sharding(settings, ranks) for choice in options.hooks.values())
    sharding = next(filter(None, shardings), Sharding(ranks))
    dtype = choose_dtype(settings.model.dtype, hardware.device, configured.source.config)
    optimizer: Optimizer = options.optimizer.build()
    model = _tuned_sketch(configured, config, data, Placement(hardware.device, dtype), optimizer, sharding)
    held = footprint(model, optimizer, sharding, dtype)

    both = [data.train, *([data.val] if data.val else [])]
    lengths, longest = memory.Lengths.of(*both), max(one.longest for one in both)
    scorer = _scorer(model, settings, hardware.device, sharding, longest)
    needed = needs.estimate(model, scorer.route, dtype, hardware.device, longest)
    on_cpu = hardware.device.type == "cpu"
    process = psutil.Process().memory_info().rss if on_cpu else 0
    free = hardware.memory * spread - process - held.total
    chosen = fitting.choose_passes(scorer, options, needed, free, lengths, hardware.device.type)

    sampler = Sampler.of(options, len(data.train))
    steps = options.max_steps or options.max_epochs * sampler.steps_per_epoch
    shares = (share for update in _updates(data, sampler, steps) for share in passes.shares(scorer, update, ranks))
    peaks = [_by_lane(_work(scorer, share, sharding), needed, held) for share in shares if share]
    peak = sum(map(max, zip_longest(*peaks, fillvalue=0)))  # Each lane's thread keeps a heap of its own.
    if on_cpu:
        peak = int(peak * _HEAP_FACTOR)
    each = Footprint(*(part // spread for part in (held.weights, held.gradients, held.optimizer, held.to_come)))
    return Forecast(
        settings, hardware, dtype, each, peak // spread + process, process, steps, chosen, needed, lengths.largest
    )


def _tuned_sketch(
    configured: Configured, config: Any, data: Data, where: Placement, optimizer: Optimizer, sharding: Sharding
) -> Any:
    settings, source = configured.settings, configured.source
    assert source is not None
    # An adapter to continue has put its shape in the options, and its weights are not needed.
    new = {"init_from": None} if hasattr(settings.tuner.options, "init_from") else {}
    tuner = settings.tuner.component(settings.tuner.options.model_copy(update=new))
    assert isinstance(tuner, Tuner)
    model = sketch.model_of(config, settings.model, placed(where, tuner, optimizer))
    rows = [embeddings.size(model) - 1] if _trains_token_rows(data, model) else []
    with torch.device("meta"):
        model = tuner.tune(model, rows, replace(source, adapter=None), configured.family)
    is_rounded = sharding.rounds_weights(model, where.dtype)
    for weight in model.parameters():
        if is_rounded or weight.requires_grad:
            weight.data = weight.to(where.dtype if is_rounded else trained_as(weight.dtype, optimizer, where.dtype))
    return model


def _trains_token_rows(data: Data, model: Any) -> bool:
    """Whether tokens are added, or answers end with one that the base doesn't stop on."""
    known_ends = data.preprocessor.base_stop_ids
    has_new_end = bool(known_ends) and not data.stats.stop_ids <= set(known_ends)
    is_longer = len(data.preprocessor.tokenizer) > embeddings.size(model)
    return has_new_end or is_longer or any(plugin.named_tokens for plugin in data.plugins.values())


def _scorer(model: Any, settings: Settings, device: torch.device, sharding: Sharding, longest: int) -> Scorer:
    options = settings.train
    route = sketch.likely_route(model, options.packing, longest, memory.largest_budget(options, device.type).most)
    lean = fitting.may_be_lean(options, sharding)
    drops = any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules())
    width = lanes.offered(model, device) if lean and route.packed and not (sharding.stage or drops) else 1
    return Scorer(model, replace(route, lean=lean, lanes=width), bool(settings.trainer.build().options.router_loss))


def _updates(data: Data, sampler: Sampler, steps: int) -> Iterator[list[Example]]:
    """Some from all over the run, and the longest example of those that it will meet."""
    for step in np.unique(np.linspace(1, steps, _UPDATES_TRIED).astype(int)).tolist():
        yield list(data.train.select(sampler.update(step)))
    used = data.train.select(sampler.used_in(range(1, steps + 1)))
    yield [used[int(used.records["length"].argmax())]]


def _work(scorer: Scorer, share: list[Example], sharding: Sharding) -> passes.Work:
    if not sharding.stage:
        return passes.arrange(scorer, share, scorer.route.lanes)
    own = scorer.micro_batches(share)
    return passes.Work([own], recomputed=passes.too_large(scorer, own))


def _by_lane(work: passes.Work, needed: needs.Needs, held: Footprint) -> list[int]:
    """The peak of each. Lanes have gradients of their own, and the first holds the trunk throughout."""
    peaks = [
        max((needed.of(one.size, at in work.recomputed, _keys(one)) for at, one in enumerate(lane)), default=0)
        + held.gradients * (len(work.lanes) > 1)
        for lane in work.lanes
    ]
    peaks[0] += int(needed.kept.of(work.trunk.size, _keys(work.trunk))) if work.trunk else 0
    return peaks


def _keys(batch: Batch) -> float:
    """How many a query reads, on average."""
    if not batch.segments:
        return batch.input_ids.shape[1]
    return sum((len(one.path) - one.shared) * len(one.path) for one in batch.segments) / batch.size
