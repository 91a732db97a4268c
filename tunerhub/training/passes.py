"""Which forward passes this rank makes for a set of examples, and making them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar

from torch import Tensor

from tunerhub.cpu import lanes
from tunerhub.data import packing, spreading
from tunerhub.data.examples import Example
from tunerhub.data.packing import PASS_TOKENS, Batch
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.forward.scorer import Scorer
from tunerhub.forward.trunk import Trunk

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
    recomputes: bool
    backward: Callable[[Tensor], None]


class Work(NamedTuple):
    lanes: list[list[Batch]]
    trunk: Batch | None = None
    fillers: int = 0
    """How many of the last passes are fillers."""
    recomputed: frozenset[int] = frozenset()
    """The numbers of the passes that use gradient checkpointing."""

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
    share = shares(scorer, examples, ranks.size())[ranks.rank()]
    if not engine.lockstep:
        return arrange(scorer, share, scorer.route.lanes if scorer.route.lanes > 1 and lanes.are_safe(engine) else 1)
    # A pass that is run twice asks for its weights twice, so all ranks recompute the same passes.
    own = scorer.micro_batches(share)
    counts, recomputed = zip(*ranks.gather((len(own), too_large(scorer, own))), strict=True)
    lacking = max(counts) - len(own)
    fillers = scorer.micro_batches([min(examples, key=len)]) * lacking
    return Work([own + fillers], None, lacking, frozenset().union(*recomputed))


def shares(scorer: Scorer, examples: Sequence[Example], count: int) -> list[list[Example]]:
    return spreading.shares(examples, count, scorer.route.packed, scorer.agreed_budget.most)


def arrange(scorer: Scorer, share: Sequence[Example], width: int) -> Work:
    """The cheapest way for one rank to compute its share, in up to `width` lanes."""
    own, route = scorer.micro_batches(share), scorer.route
    if recomputed := too_large(scorer, own):  # A layer's second run would find neither its trunk nor its lane.
        return Work([own], recomputed=recomputed)
    if len(share) < 2 or not (route.packed and route.lean and route.head) or scorer.router_loss:
        return Work([own])
    trunks = [None, trunk] if (trunk := packing.shared_prefix(share)) else [None]
    ways = (_cut(share, scorer.budget, trunk, each) for each in {1, width} for trunk in trunks if trunk or each > 1)
    allowed = [work for work in ways if work and work.held <= scorer.recompute_above]
    return min([Work([own]), *allowed], key=lambda work: work.cost(scorer.budget.usual))


def too_large(scorer: Scorer, batches: Sequence[Batch]) -> frozenset[int]:
    return frozenset(number for number, batch in enumerate(batches) if batch.size > scorer.recompute_above)


def _cut(examples: Sequence[Example], budget: packing.Budget, trunk: Batch | None, width: int) -> Work | None:
    """None if the lanes together would hold more than a pass may."""
    size = trunk.size if trunk else 0
    parts = spreading.shares(examples, width, True, budget.most)
    work = Work([packing.packed(part, budget.beside(size, width), size) for part in parts], trunk)
    return work if width == 1 or work.held <= budget.most else None


def perform(engine: Engine, work: Work, training: bool, make: Callable[[Pass], Value]) -> list[Value]:
    """What `make` gives for each pass. In training it calls the pass's `backward`, and the gradients are then whole."""
    scorer, numbers, total = engine.objective.scorer, count(), sum(map(len, work.lanes))
    numbered = [[(next(numbers), batch) for batch in lane] for lane in work.lanes]
    with scorer.mode(training):
        if work.trunk or len(numbered) > 1:
            scorer.set_recomputing(False)
        trunk = Trunk(partial(engine.call, partial(scorer.states, work.trunk))) if work.trunk else None
        sums: list[lanes.Gradients] = []
        if len(numbered) > 1:
            leaves = [*(one for one in scorer.parameters() if one.requires_grad), *(trunk.leaves if trunk else ())]
            sums = [lanes.Gradients(leaves, engine.loss_scale) for _ in numbered]

        def one(lane: int, item: tuple[int, Batch]) -> Value:
            (number, batch), backward = item, sums[lane].backward if sums else engine.backward
            recomputes = number in work.recomputed
            if training:
                scorer.set_recomputing(recomputes)
            with trunk.in_front() if trunk else nullcontext():
                return make(
                    Pass(batch, number, number < total - work.fillers, number == total - 1, recomputes, backward)
                )

        values = lanes.side_by_side(numbered, one) if sums else [one(0, item) for item in numbered[0]]
        for gradients in sums:
            gradients.hand_over()
        if trunk:
            trunk.backward()
    return values
