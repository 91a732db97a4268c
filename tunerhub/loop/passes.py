"""Which forward passes this rank makes for a set of examples, and making them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar

from torch import Tensor

from tunerhub import console
from tunerhub.compat.transformers import is_checkpointing
from tunerhub.config.schema import TrainOptions
from tunerhub.data import packing, spreading
from tunerhub.data.examples import Example
from tunerhub.data.packing import PASS_TOKENS, Batch
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.errors import RunError
from tunerhub.loop import lanes
from tunerhub.models import memory
from tunerhub.models.trunk import Trunk

Value = TypeVar("Value")

# A token's time in a lane, against its time when the cores share each operation.
LANE_COST = 0.8
# What it is worth in time to hold one token less.
EXCESS_COST = 0.25


class Pass(NamedTuple):
    batch: Batch
    number: int
    counts: bool
    """False for a filler, which only keeps this rank in step with the others."""
    last: bool
    backward: Callable[[Tensor], None]


class Work(NamedTuple):
    lanes: list[list[Batch]]
    trunk: Batch | None = None
    fillers: int = 0
    """How many of the last passes are fillers."""

    @property
    def tokens(self) -> int:
        return sum(batch.size for lane in self.lanes for batch in lane) + (self.trunk.size if self.trunk else 0)

    @property
    def held(self) -> int:
        """The most tokens whose activations exist at once."""
        largest = (max((batch.size for batch in lane), default=0) for lane in self.lanes)
        return sum(largest) + (self.trunk.size if self.trunk else 0)

    def cost(self, usual: int) -> float:
        """Its time in tokens, and a charge for holding more than the usual number."""
        width = len(self.lanes)
        longest = max(sum(batch.size + PASS_TOKENS for batch in lane) for lane in self.lanes)
        cost = longest * (width * LANE_COST if width > 1 else 1)
        return cost + (self.trunk.size + PASS_TOKENS if self.trunk else 0) + EXCESS_COST * max(0, self.held - usual)


def divide(engine: Engine, examples: Sequence[Example]) -> Work:
    scorer = engine.objective.scorer
    share = spreading.shares(examples, ranks.size(), scorer.route.packed, scorer.budget.most)[ranks.rank()]
    own = scorer.micro_batches(share)
    if engine.lockstep:
        lacking = max(ranks.gather(len(own))) - len(own)
        return Work([own + scorer.micro_batches([min(examples, key=len)]) * lacking], fillers=lacking)
    route = scorer.route
    if len(share) < 2 or not (route.packed and route.lean and route.head) or scorer.router_loss:
        return Work([own])
    if is_checkpointing(scorer.model):  # A layer's second run would find neither its trunk nor its lane.
        return Work([own])
    widths = [1, route.lanes] if route.lanes > 1 and lanes.are_safe(engine) else [1]
    trunks = [None, trunk] if (trunk := packing.trunk_of(share)) else [None]
    ways = (_cut(share, scorer.budget, trunk, width) for width in widths for trunk in trunks if trunk or width > 1)
    return min([Work([own]), *filter(None, ways)], key=lambda work: work.cost(scorer.budget.usual))


def _cut(examples: Sequence[Example], budget: packing.Budget, trunk: Batch | None, width: int) -> Work | None:
    """None if the lanes together would hold more than a pass may."""
    size = trunk.size if trunk else 0
    shares = spreading.shares(examples, width, True, budget.most)
    work = Work([packing.packed(share, budget.beside(size, width), size) for share in shares], trunk)
    return work if width == 1 or work.held <= budget.most else None


def perform(engine: Engine, work: Work, training: bool, make: Callable[[Pass], Value]) -> list[Value]:
    """What `make` gives for each pass. In training it calls the pass's `backward`, and the gradients are then whole."""
    scorer, numbers, total = engine.objective.scorer, count(), sum(map(len, work.lanes))
    numbered = [[(next(numbers), batch) for batch in lane] for lane in work.lanes]
    with scorer.mode(training):
        trunk = Trunk(partial(engine.call, partial(scorer.states, work.trunk))) if work.trunk else None
        leaves = [*(one for one in scorer.parameters() if one.requires_grad), *(trunk.leaves if trunk else ())]
        sums = [lanes.Gradients(leaves, engine.loss_scale) for _ in numbered] if len(numbered) > 1 else []

        def one(lane: int, item: tuple[int, Batch]) -> Value:
            (number, batch), backward = item, sums[lane].backward if sums else engine.backward
            with trunk.in_front() if trunk else nullcontext():
                return make(Pass(batch, number, number < total - work.fillers, number == total - 1, backward))

        values = lanes.side_by_side(numbered, one) if sums else [one(0, item) for item in numbered[0]]
        for gradients in sums:
            gradients.hand_over()
        if trunk:
            trunk.backward()
    return values


def make_room(engine: Engine, options: TrainOptions, failed: Work) -> None:
    """After the device ran out of memory: forget the update's gradients, and make its next try a smaller one."""
    scorer, model = engine.objective.scorer, engine.objective.scorer.model
    held, batches = failed.trunk.size if failed.trunk else 0, [batch for lane in failed.lanes for batch in lane]
    largest = max(batches, key=lambda batch: batch.size)
    size, divisible = held + largest.size, [held + batch.size for batch in batches if len(batch.examples) > 1]
    may_recompute = options.gradient_checkpointing == "auto" and model.supports_gradient_checkpointing
    alone = ranks.size() == 1 and not engine.lockstep  # Other ranks, or ZeRO's own buffers, can't be turned back.
    if alone and divisible and max(divisible) > size // 2:
        scorer.budget = scorer.budget._replace(most=max(divisible)).halved()
        console.warn(f"out of memory; making the same update again, in passes of up to {scorer.budget.most:,} tokens.")
    elif alone and may_recompute and not is_checkpointing(model):
        memory.set_recomputation(model, True)
        console.warn("out of memory; making the same update again, with gradient checkpointing from now on.")
    else:
        ways = "train.micro_batch_tokens" if len(largest.examples) > 1 else "preprocessor.sequence_length"
        more = "" if is_checkpointing(model) else ", or set train.gradient_checkpointing=true"
        raise RunError(f"the device ran out of memory in a pass of up to {size:,} tokens. Lower {ways}{more}.")
    engine.objective.zero_grad()
