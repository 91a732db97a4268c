"""Finding settings with which a run that doesn't fit would. Each is planned again in full before it is offered."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tunerhub import console
from tunerhub.commands.forecast import Forecast
from tunerhub.errors import UserError

Nodes = tuple[str, ...]
_SHORTEST = 256
_ZERO = "train.hooks.deepspeed.stage"


@dataclass(frozen=True)
class Advice:
    nodes: Nodes
    """For `--cfg`, after the user's own."""
    forecast: Forecast


def advise(found: Forecast, with_nodes: Callable[[Nodes], Forecast]) -> list[Advice]:
    """Those that change the result least come first. None holds all of an earlier one's nodes."""
    advice: list[Advice] = []

    def attempt(nodes: Nodes) -> Forecast | None:
        if not nodes or any(set(one.nodes) <= set(nodes) for one in advice):
            return None
        try:
            with console.silenced():
                tried = with_nodes(nodes)
        except UserError:  # Training would refuse it, too.
            return None
        if tried.fits:
            advice.append(Advice(nodes, tried))
        return tried

    automatic = tuple(_left_to_the_planner(found))
    misses: list[tuple[Nodes, Forecast]] = [((), found)]
    for change in [(), *_changes(found)]:
        tried = [(nodes, attempt(nodes)) for nodes in dict.fromkeys([change, (*change, *automatic)])]
        misses += [(nodes, miss) for nodes, miss in tried[-1:] if miss and not miss.fits]
    # Cutting rows loses data, so it is offered only with the first settings that it would save.
    for nodes, miss in misses:
        length = _length_that_fits(miss)
        if length and (cut := attempt((*nodes, f"preprocessor.sequence_length={length}"))) and cut.fits:
            break
    return advice


def _left_to_the_planner(found: Forecast) -> Iterator[str]:
    options = found.settings.train
    if options.gradient_checkpointing is False:
        yield "train.gradient_checkpointing=auto"
    if options.micro_batch_tokens != "auto":
        yield "train.micro_batch_tokens=auto"
    if options.packing == "off":
        yield "train.packing=auto"
    if found.settings.model.dtype == "fp32" and found.hardware.device.type != "cpu":
        yield "model.dtype=auto"


def _changes(found: Forecast) -> Iterator[Nodes]:
    tuner, several = found.settings.tuner, found.hardware.count > 1 and not found.settings.model.device_map
    is_adapter, bits = getattr(tuner.component, "continues_adapters", False), getattr(tuner.options, "bits", None)
    if several and not bits:  # ZeRO-3 would keep a quantised base whole, and add a part.
        yield from [(f"{_ZERO}=3",)] if is_adapter else [(f"{_ZERO}=2",), (f"{_ZERO}=3",)]
    if not is_adapter:
        yield from [("train.optimizer.type=adamw_8bit",), ("train.optimizer.type=adamw_bf16",), ("tuner.type=lora",)]
    if several and (bits or not is_adapter):
        yield ("tuner.type=lora", f"{_ZERO}=3")
    plain = tuple(f"tuner.{key}={off}" for key, off in (("dora", "false"), ("dropout", "0")) if _has(found, key))
    quantised = ("tuner.bits=4",) if bits == 8 else () if bits else ("tuner.type=qlora",)
    yield from (plain, quantised, (*quantised, *plain))


def _has(found: Forecast, option: str) -> bool:
    return bool(getattr(found.settings.tuner.options, option, None))


def _length_that_fits(found: Forecast) -> int | None:
    """The largest power of two below the longest example."""
    length = 1 << (found.longest - 1).bit_length() >> 1
    while length >= _SHORTEST:
        if found.has_room_for(found.needs.of(length, recompute=True)):
            return length
        length //= 2
    return None
