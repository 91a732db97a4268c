"""Finding settings with which a run that doesn't fit would. Each is planned again in full before it is offered."""

from collections.abc import Callable, Iterator

from tunerhub import console
from tunerhub.commands.plan import Forecast
from tunerhub.errors import UserError

Nodes = tuple[str, ...]
"""Words for `--cfg`, after the user's own."""
_SHORTEST = 256
_ZERO = "train.hooks.deepspeed.stage"


def advise(planned: Forecast, with_nodes: Callable[[Nodes], Forecast]) -> dict[Nodes, Forecast]:
    """Those that change the result least come first. None holds all of an earlier one's nodes."""
    advice: dict[Nodes, Forecast] = {}

    def attempt(nodes: Nodes) -> Forecast | None:
        if not nodes or any(set(earlier) <= set(nodes) for earlier in advice):
            return None
        try:
            with console.silenced():
                tried = with_nodes(nodes)
        except UserError:  # Training would refuse it, too.
            return None
        if tried.fits:
            advice[nodes] = tried
        return tried

    automatic = tuple(_left_to_the_planner(planned))
    misses: list[tuple[Nodes, Forecast]] = [((), planned)]
    for change in [(), *_changes(planned)]:
        tried = attempt(change)
        if automatic:
            tried = attempt(change + automatic)
        if tried and not tried.fits:
            misses.append((change + automatic, tried))
    # Cutting rows loses data, so it is offered only with the first settings that it would save.
    for nodes, miss in misses:
        length = _length_that_fits(miss)
        cut = attempt((*nodes, f"preprocessor.sequence_length={length}")) if length else None
        if cut and cut.fits:
            break
    return advice


def _left_to_the_planner(planned: Forecast) -> Iterator[str]:
    options = planned.settings.train
    if options.gradient_checkpointing is False:
        yield "train.gradient_checkpointing=auto"
    if options.micro_batch_tokens != "auto":
        yield "train.micro_batch_tokens=auto"
    if options.packing == "off":
        yield "train.packing=auto"
    if planned.settings.model.dtype == "fp32" and planned.hardware.device.type != "cpu":
        yield "model.dtype=auto"


def _changes(planned: Forecast) -> Iterator[Nodes]:
    tuner = planned.settings.tuner
    has_ranks = planned.hardware.count > 1 and not planned.settings.model.device_map
    is_adapter = getattr(tuner.component, "continues_adapters", False)
    bits = getattr(tuner.options, "bits", None)
    if has_ranks and not bits:  # ZeRO-3 would keep a quantised base whole, and add a part.
        if not is_adapter:
            yield (f"{_ZERO}=2",)
        yield (f"{_ZERO}=3",)
    if not is_adapter:
        yield from [("train.optimizer.type=adamw_8bit",), ("train.optimizer.type=adamw_bf16",), ("tuner.type=lora",)]
    if has_ranks and (bits or not is_adapter):
        yield ("tuner.type=lora", f"{_ZERO}=3")
    turned_off = {"dora": "tuner.dora=false", "dropout": "tuner.dropout=0"}
    plain = tuple(node for option, node in turned_off.items() if getattr(tuner.options, option, None))
    quantised: Nodes = ()
    if not bits:
        quantised = ("tuner.type=qlora",)
    elif bits == 8:
        quantised = ("tuner.bits=4",)
    yield from (plain, quantised, quantised + plain)


def _length_that_fits(planned: Forecast) -> int | None:
    """The largest power of two below the longest example."""
    length = 1 << (planned.longest - 1).bit_length() >> 1
    while length >= _SHORTEST:
        if planned.has_room_for(planned.needs.of(length, recompute=True)):
            return length
        length //= 2
    return None
