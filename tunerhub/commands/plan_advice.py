"""Finding settings with which a run that doesn't fit would. Each is planned again in full before it is offered."""

from collections.abc import Callable, Iterator

from tunerhub import console
from tunerhub.commands.plan import Forecast
from tunerhub.errors import UserError

Nodes = tuple[str, ...]
"""Words for `--cfg`, after the user's own."""
_SHORTEST = 256
_FEWEST_NEW_TOKENS = 64
_ZERO = "train.hooks.deepspeed.stage"
_FSDP = "train.hooks.fsdp"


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
    for change in _with_smaller_teacher(planned, [(), *_changes(planned)]):
        tried = attempt(change)
        if automatic:
            tried = attempt(change + automatic)
        if tried and not tried.fits:
            misses.append((change + automatic, tried))
    # A cut loses data or answers, so each kind is offered only with the first settings that it would save.
    for cuts in (_shorter_samples, _shorter_rows):
        for tried in (attempt((*nodes, cut)) for nodes, miss in misses for cut in cuts(miss)):
            if tried and tried.fits:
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
    hooks = planned.settings.train.hooks
    if "fsdp" in hooks:  # Copies of the model are all that is left to spread.
        sharded: list[Nodes] = [(f"{_FSDP}.shard_over=all",)]
    else:
        without_zero = ("train.hooks.deepspeed=null",) if "deepspeed" in hooks else ()
        sharded = [(*without_zero, f"{_FSDP}={{}}"), (f"{_ZERO}=3",)]
    if has_ranks and not bits:  # FSDP refuses a quantised base. ZeRO-3 would keep it whole, and add a part.
        if not is_adapter:
            yield (f"{_ZERO}=2",)
        yield from sharded
    if not is_adapter:
        yield from [("train.optimizer.type=adamw_8bit",), ("train.optimizer.type=adamw_bf16",), ("tuner.type=lora",)]
    if has_ranks and (bits or not is_adapter):
        yield from (("tuner.type=lora", *nodes) for nodes in sharded)
    turned_off = {"dora": "tuner.dora=false", "dropout": "tuner.dropout=0"}
    plain = tuple(node for option, node in turned_off.items() if getattr(tuner.options, option, None))
    quantised: Nodes = ()
    if not bits:
        quantised = ("tuner.type=qlora", *([f"{_FSDP}=null"] if "fsdp" in hooks else []))
    elif bits == 8:
        quantised = ("tuner.bits=4",)
    yield from (plain, quantised, quantised + plain)


def _with_smaller_teacher(planned: Forecast, changes: list[Nodes]) -> Iterator[Nodes]:
    """The teacher's precision changes what is learnt, so first come the changes alone."""
    yield from changes
    bits = getattr(planned.settings.trainer.options, "teacher_bits", 4) or 16
    if planned.teacher and bits > 8:
        yield ("trainer.teacher_bits=8",)
    if planned.teacher and bits > 4:
        yield from ((*change, "trainer.teacher_bits=4") for change in dict.fromkeys(changes))


def _shorter_rows(planned: Forecast) -> list[str]:
    lengths = _that_may_fit(planned, planned.longest, _SHORTEST, beside=planned.new_tokens)
    return [f"preprocessor.sequence_length={length}" for length in lengths[:1]]


def _shorter_samples(planned: Forecast) -> list[str]:
    """Several, since the sampler's cache may rule out the first."""
    lengths = _that_may_fit(planned, planned.new_tokens, _FEWEST_NEW_TOKENS, beside=planned.longest)
    return [f"trainer.max_new_tokens={length}" for length in lengths]


def _that_may_fit(planned: Forecast, below: int, least: int, beside: int) -> list[int]:
    """Powers of two, the largest first, for which a pass has room with `beside` more tokens."""
    lengths = (1 << power for power in reversed(range(max(0, below - 1).bit_length())))
    return [
        length
        for length in lengths
        if length >= least and planned.has_room_for(planned.needs.of(length + beside, recompute=True))
    ]
