"""Choosing the path that a loaded model takes, and how much goes through it at once."""

from collections.abc import Sequence
from dataclasses import replace

from tunerhub.config.schema import TrainOptions
from tunerhub.data.examples import Examples
from tunerhub.engines.base import Engine
from tunerhub.loop import lanes
from tunerhub.models import compiling, memory, probe


def for_training(engine: Engine, options: TrainOptions, data: Sequence[Examples]) -> memory.Plan:
    model, state = engine.objective.scorer.model, engine.bytes_to_come()
    needs, largest = _route(engine, options, data), max(examples.largest for examples in data)
    free = memory.free_bytes(model, engine.device) - state
    chosen = memory.plan(options, needs, free, largest, engine.device.type, model.supports_gradient_checkpointing)
    memory.check_fits(chosen, needs, options, largest, state)
    memory.set_recomputation(model, chosen.recompute)
    engine.objective.scorer.budget = chosen.budget
    if options.compile:
        compiling.compile_blocks(model, engine.device)
    return chosen


def for_scoring(engine: Engine, options: TrainOptions, data: Examples) -> None:
    """With no backward pass, a layer's activations go as they do under gradient checkpointing."""
    scorer, options = engine.objective.scorer, options.model_copy(update={"gradient_checkpointing": True})
    needs, free = _route(engine, options, [data]), memory.free_bytes(scorer.model, engine.device)
    scorer.budget = memory.plan(options, needs, free, data.largest, engine.device.type, True).budget


def _route(engine: Engine, options: TrainOptions, data: Sequence[Examples]) -> memory.Needs:
    scorer, model = engine.objective.scorer, engine.objective.scorer.model
    longest = max(examples.longest for examples in data)
    most = max(memory.largest_budget(options, engine.device.type).most, *(examples.largest for examples in data))
    route = engine.call(lambda: probe.choose_route(model, data[0], options.packing, engine.dtype, longest, most))
    # ZeRO-3 needs each of an adapter's parts to be called, and the compiler makes savings of its own.
    partitioned = any(hasattr(one, "ds_id") for one in model.parameters())
    lean = options.packing != "off" and not options.compile and not partitioned
    width = lanes.offered(engine) if lean and route.packed else 1
    if width > 1 and engine.call(lambda: probe.draws_lots(model, data[0], route)):
        width = 1  # Threads would draw from the one generator in any order.
    scorer.route = replace(route, lean=lean, lanes=width)
    return memory.estimate(model, scorer.route, engine.dtype, engine.device, longest)
