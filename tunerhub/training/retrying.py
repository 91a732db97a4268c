"""Making an update's next try a smaller one, after the device ran out of memory."""

import torch

from tunerhub import console
from tunerhub.config.schema import TrainOptions
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.errors import RunError
from tunerhub.training.passes import Pass, Work


def make_room(engine: Engine, options: TrainOptions, work: Work, failed: Pass | None) -> None:
    """`failed` is the last pass that began. A rank does this alone, since it has not yet sent its gradients."""
    scorer = engine.objective.scorer
    batch = failed.batch if failed else max((one for lane in work.lanes for one in lane), key=lambda one: one.size)
    size, recomputes = batch.size + (work.trunk.size if work.trunk else 0), bool(failed and failed.recomputes)
    may_recompute = options.gradient_checkpointing == "auto" and scorer.model.supports_gradient_checkpointing
    is_divisible = len(batch.examples) > 1 and scorer.budget.most > 1
    if engine.lockstep or not (is_divisible or (may_recompute and not recomputes)):  # ZeRO can't be turned back.
        ways = "train.micro_batch_tokens" if len(batch.examples) > 1 else "preprocessor.sequence_length"
        more = "" if recomputes else ", or set train.gradient_checkpointing=true"
        raise RunError(f"the device ran out of memory in a pass of {size:,} tokens. Lower {ways}{more}.")
    if is_divisible:
        scorer.budget = scorer.budget._replace(most=min(size, scorer.budget.most)).halved()
        how = f"in passes of up to {scorer.budget.most:,} tokens"
    else:
        scorer.recompute_above = min(size, scorer.recompute_above) // 2
        how = f"with gradient checkpointing from now on in passes of over {scorer.recompute_above:,.0f} tokens"
    where = f" on rank {ranks.rank()}" if ranks.size() > 1 else ""
    console.warn_on_any_rank(f"out of memory{where}; making the same update again, {how}.")
    engine.forget_gradients()
    if engine.device.type != "cpu":
        torch.get_device_module(engine.device).empty_cache()  # cuBLAS allocates outside torch's cache.
