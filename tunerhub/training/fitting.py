"""Choosing the path that a loaded model takes, and how much goes through it at once."""

from collections.abc import Sequence
from dataclasses import replace

from tunerhub.config.schema import TrainOptions
from tunerhub.cpu import lanes
from tunerhub.data.store import Examples
from tunerhub.engines.base import Engine
from tunerhub.engines.footprint import Sharding, footprint
from tunerhub.forward import compiling, needs, probe
from tunerhub.forward.scorer import Scorer
from tunerhub.optim.optimizers import Optimizer
from tunerhub.training import memory


def for_training(engine: Engine, optimizer: Optimizer, options: TrainOptions, data: Sequence[Examples]) -> memory.Plan:
    scorer, lengths = engine.objective.scorer, memory.Lengths.of(*data)
    needed = _route(engine, options, data)
    to_come = footprint(scorer.model, optimizer, engine.sharding, engine.dtype).to_come
    free = memory.free_bytes(scorer.model, engine.device) - to_come
    chosen = choose_passes(scorer, options, needed, free, lengths, engine.device.type)
    memory.check_fits(chosen, needed, options, lengths.largest, to_come)
    if options.compile:
        compiling.compile_blocks(scorer.model, engine.device)
    return chosen


def for_scoring(engine: Engine, options: TrainOptions, data: Examples) -> None:
    """With no backward pass, a layer's activations go as they do under gradient checkpointing."""
    scorer, options = engine.objective.scorer, options.model_copy(update={"gradient_checkpointing": True})
    needed, free = _route(engine, options, [data]), memory.free_bytes(scorer.model, engine.device)
    chosen = memory.plan(options, needed, free, memory.Lengths.of(data), engine.device.type, can_recompute=True)
    scorer.budget = scorer.agreed_budget = chosen.budget


def choose_passes(
    scorer: Scorer, options: TrainOptions, needed: needs.Needs, free: int, lengths: memory.Lengths, device_type: str
) -> memory.Plan:
    chosen = memory.plan(options, needed, free, lengths, device_type, scorer.model.supports_gradient_checkpointing)
    scorer.budget = scorer.agreed_budget = chosen.budget
    scorer.recompute_above = chosen.recompute_above
    return chosen


def may_be_lean(options: TrainOptions, sharding: Sharding) -> bool:
    """ZeRO-3 needs each of an adapter's parts to be called, and the compiler makes savings of its own."""
    return options.packing != "off" and not options.compile and sharding.stage < 3


def _route(engine: Engine, options: TrainOptions, data: Sequence[Examples]) -> needs.Needs:
    scorer, model = engine.objective.scorer, engine.objective.scorer.model
    longest = max(examples.longest for examples in data)
    most = max(memory.largest_budget(options, engine.device.type).most, *(examples.largest for examples in data))
    route = engine.call(lambda: probe.choose_route(model, data[0], options.packing, engine.dtype, longest, most))
    lean = may_be_lean(options, engine.sharding)
    width = lanes.offered(model, engine.device) if lean and route.packed and not engine.lockstep else 1
    if width > 1 and engine.call(lambda: probe.draws_lots(model, data[0], route)):
        width = 1  # Threads would draw from the one generator in any order.
    scorer.route = replace(route, lean=lean, lanes=width)
    return needs.estimate(model, scorer.route, engine.dtype, engine.device, longest)
