"""Which forward passes this rank makes for a set of examples."""

from collections.abc import Sequence
from typing import NamedTuple

from tunerhub.data import spreading
from tunerhub.data.examples import Example
from tunerhub.data.packing import Batch
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.models.scorer import Scorer


class Pass(NamedTuple):
    batch: Batch
    counts: bool
    """False for a filler, which only keeps this rank in step with the others."""


def passes(scorer: Scorer, engine: Engine, examples: Sequence[Example]) -> list[Pass]:
    share = spreading.shares(examples, ranks.size(), scorer.route.packed, scorer.budget)[ranks.rank()]
    own = [Pass(batch, True) for batch in scorer.micro_batches(share)]
    if engine.lockstep and (lacking := max(ranks.gather(len(own))) - len(own)):
        own += [Pass(scorer.micro_batches([min(examples, key=len)])[0], False)] * lacking
    return own
