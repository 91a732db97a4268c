"""Planning the forward passes that this rank makes for a set of examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tunerhub.data import packing, rectangles, spreading
from tunerhub.data.examples import Example
from tunerhub.data.packing import PASS_TOKENS, Batch, Budget
from tunerhub.distributed import ranks
from tunerhub.forward.scorer import ForwardPath

# A token's time in a thread with one core, against its time when the cores share each operation.
THREADED_COST = 0.8
# What it is worth in time to hold one token less.
EXCESS_COST = 0.25


class Pass(NamedTuple):
    batch: Batch
    number: int
    recomputes: bool
    """Whether it uses gradient checkpointing."""
    is_filler: bool
    """A filler has no weight in the loss. It only keeps this rank in step with the others."""
    is_last: bool


class PassPlan(NamedTuple):
    queues: list[list[Batch]]
    """The micro-batches of each thread. Only on a CPU is there more than one."""
    prefix: Batch | None = None
    """The tokens that all the examples begin with, if those are computed apart."""
    fillers: int = 0
    """How many of the last passes are fillers."""
    recomputed: frozenset[int] = frozenset()
    """The numbers of the passes that use gradient checkpointing."""

    @property
    def batches(self) -> list[Batch]:
        return [batch for queue in self.queues for batch in queue]

    @property
    def examples(self) -> list[Example]:
        return list(dict.fromkeys(example for batch in self.batches for example in batch.examples))

    @property
    def prefix_tokens(self) -> int:
        return self.prefix.size if self.prefix else 0

    @property
    def tokens(self) -> int:
        return self.prefix_tokens + sum(batch.size for batch in self.batches)

    @property
    def held_tokens(self) -> int:
        """The most tokens whose activations exist at once."""
        return self.prefix_tokens + sum(max((batch.held for batch in queue), default=0) for queue in self.queues)

    def passes(self) -> list[list[Pass]]:
        """For each thread, numbered through."""
        total = len(self.batches)
        passes = (
            Pass(batch, number, number in self.recomputed, number >= total - self.fillers, number == total - 1)
            for number, batch in enumerate(self.batches)
        )
        return [[next(passes) for _ in queue] for queue in self.queues]

    def cost(self, usual_tokens: int) -> float:
        """Its time in tokens, and a charge for holding more than the usual number."""
        time: float = max(sum(batch.size + PASS_TOKENS for batch in queue) for queue in self.queues)
        if len(self.queues) > 1:
            time *= len(self.queues) * THREADED_COST
        if self.prefix:
            time += self.prefix.size + PASS_TOKENS
        return time + EXCESS_COST * max(0, self.held_tokens - usual_tokens)


@dataclass
class PassPlanner:
    """It reads no weight, so `tunerhub plan` uses it too."""

    path: ForwardPath
    agreed_budget: Budget
    """The same on all ranks, for whatever they must plan alike."""
    recompute_above: float
    """A training pass of more tokens than this uses gradient checkpointing."""
    router_loss: bool
    lockstep: bool = False
    """Whether all ranks must call each module equally often."""

    def __post_init__(self) -> None:
        self.budget = self.agreed_budget
        """This rank's. It is lowered if the device runs out of memory."""

    def shares(self, examples: Sequence[Example], rank_count: int) -> list[list[Example]]:
        return spreading.shares(examples, rank_count, self.path.packed, self.agreed_budget.most)

    def simple(self, share: Sequence[Example]) -> PassPlan:
        """One micro-batch after another."""
        if self.path.packed:
            batches = self._packed(share, self.budget)
        else:
            batches = packing.padded(share, 0 if self.path.unpadded else self.budget.usual)
        recomputed = frozenset(number for number, batch in enumerate(batches) if batch.held > self.recompute_above)
        return PassPlan([batches], recomputed=recomputed)

    def cheapest(self, share: Sequence[Example], threads: int) -> PassPlan:
        """With or without a prefix that is computed apart, in one thread or in all."""
        simple = self.simple(share)
        is_fast_path = self.path.packed and self.path.saves_memory and self.path.head
        # A checkpointed layer's second run would find neither the prefix nor its thread.
        if simple.recomputed or len(share) < 2 or self.router_loss or not is_fast_path:
            return simple
        prefix = packing.shared_prefix(share)
        plans = [self._divided(share, prefix, 1)] if prefix else []
        if threads > 1:
            threaded = [self._divided(share, None, threads)]
            threaded += [self._divided(share, prefix, threads)] if prefix else []
            plans += [plan for plan in threaded if plan.held_tokens <= self.budget.most]
        plans = [plan for plan in plans if plan.held_tokens <= self.recompute_above]
        return min([simple, *plans], key=lambda plan: plan.cost(self.budget.usual))

    def in_lockstep(self, share: Sequence[Example], filler: Example) -> PassPlan:
        """As many passes as every other rank makes. One that is recomputed asks for its weights twice, on all ranks."""
        own = self.simple(share)
        counts, recomputed = zip(*ranks.gather((len(own.batches), own.recomputed)), strict=True)
        fillers = max(counts) - len(own.batches)
        batches = own.batches + self.simple([filler]).batches * fillers
        return PassPlan([batches], fillers=fillers, recomputed=frozenset().union(*recomputed))

    def _divided(self, share: Sequence[Example], prefix: Batch | None, threads: int) -> PassPlan:
        prefix_tokens = prefix.size if prefix else 0
        budget = self.budget.beside(prefix_tokens, threads)
        parts = spreading.shares(share, threads, True, self.budget.most)
        return PassPlan([self._packed(part, budget, prefix_tokens) for part in parts], prefix)

    def _packed(self, examples: Sequence[Example], budget: Budget, prefix: int = 0) -> list[Batch]:
        if not self.path.mixing:
            return packing.packed(examples, budget, prefix)
        if self.lockstep and not prefix:
            return rectangles.one_a_pass(examples, budget, self.path.mixing.chunk)
        return rectangles.packed(examples, budget, self.path.mixing.chunk, prefix)
