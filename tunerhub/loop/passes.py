"""Which forward passes this rank makes for a set of examples."""

from collections.abc import Sequence
from typing import NamedTuple

from tunerhub import console
from tunerhub.config.schema import TrainOptions
from tunerhub.data import spreading
from tunerhub.data.examples import Example
from tunerhub.data.packing import Batch
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.errors import RunError
from tunerhub.models import memory
from tunerhub.models.scorer import Scorer
from tunerhub.trainers.base import Objective


class Pass(NamedTuple):
    batch: Batch
    counts: bool
    """False for a filler, which only keeps this rank in step with the others."""


def passes(scorer: Scorer, engine: Engine, examples: Sequence[Example]) -> list[Pass]:
    share = spreading.shares(examples, ranks.size(), scorer.route.packed, scorer.budget.most)[ranks.rank()]
    own = [Pass(batch, True) for batch in scorer.micro_batches(share)]
    if engine.lockstep and (lacking := max(ranks.gather(len(own))) - len(own)):
        own += [Pass(scorer.micro_batches([min(examples, key=len)])[0], False)] * lacking
    return own


def make_room(objective: Objective, engine: Engine, options: TrainOptions, failed: list[Pass]) -> None:
    """After the device ran out of memory: forget the update's gradients, and make its next try a smaller one."""
    scorer, model = objective.scorer, objective.scorer.model
    largest = max((one.batch for one in failed), key=lambda batch: batch.size)
    divisible = [one.batch.size for one in failed if len(one.batch.examples) > 1]
    may_recompute = options.gradient_checkpointing == "auto" and model.supports_gradient_checkpointing
    alone = ranks.size() == 1 and not engine.lockstep  # Other ranks, or ZeRO's own buffers, can't be turned back.
    if alone and divisible and max(divisible) > largest.size // 2:
        scorer.budget = scorer.budget._replace(most=max(divisible)).halved()
        console.warn(f"out of memory; making the same update again, in passes of up to {scorer.budget.most:,} tokens.")
    elif alone and may_recompute and not model.is_activation_checkpointing:
        memory.set_recomputation(model, True)
        console.warn("out of memory; making the same update again, with gradient checkpointing from now on.")
    else:
        ways = "train.micro_batch_tokens" if len(largest.examples) > 1 else "preprocessor.sequence_length"
        more = "" if model.is_activation_checkpointing else ", or set train.gradient_checkpointing=true"
        raise RunError(f"the device ran out of memory in a pass of up to {largest.size:,} tokens. Lower {ways}{more}.")
    objective.zero_grad()
