"""Saving, logging, evaluating and the other hooks."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from tunerhub import registry
from tunerhub.compat.modelscope.leaves import Leaf, Leaves
from tunerhub.compat.modelscope.optimizing import Unit, unit_of
from tunerhub.config import values
from tunerhub.errors import UserError
from tunerhub.hub.names import MODELSCOPE

_PERIOD, _BEST, _EARLY = "train.checkpoint.period", "train.checkpoint.best", "train.hooks.EarlyStopHook"
_BOARD = "train.hooks.TensorboardHook"
_METRICS = {"ppl": "perplexity", "loss-metric": "loss", "avg_loss": "loss"}
_METRICS |= {"rouge-1": "rouge1", "rouge-l": "rouge", "bleu-4": "bleu"}
_TEXT_METRICS = ["rouge1", "rouge", "bleu"]
_FILING = (
    *("save_dir", "output_dir", "output_sub_dir", "save_last", "save_trainer_state", "save_file_name", "restore_best"),
    *("hub_token", "hub_revision", "upload_strategy"),
)
IDLE = [
    *(f"{node}.{key}" for node in (_PERIOD, _BEST) for key in _FILING),
    f"{_BEST}.max_checkpoint_num",
    *(f"evaluation.{key}" for key in ("dataloader", "gpu_collect", "cache_dir", "visualization")),
    *(f"train.logging.{key}" for key in ("by_epoch", "ignore_last", "reset_flag", "out_dir")),
    *(f"train.logging.{key}" for key in ("ignore_rounding_keys", "rounding_digits")),
    *(f"train.hooks.{name}Hook" for name in ("IterTimer", "DDP", "Swift", "NoneOptimizer", "NoneLrScheduler")),
    *(f"{_EARLY}.{key}" for key in ("check_finite", "early_stop_strategy", "by_epoch", "interval")),
    *(f"train.hooks.DeepspeedHook.{key}" for key in ("save_zero_checkpoint", "with_mpu")),
    "train.hooks.DeepspeedHook.deepspeed_activation_checkpointing",
]
_REFUSED = {
    "train.hooks.LoadCheckpointHook": "go on with --resume, or from a run's weights with --model",
    "train.hooks.PlateauLrSchedulerHook": "a schedule here depends on the step alone",
    "evaluation.val_iters_per_epoch": "give the validation source a `limit` of rows",
    "evaluation.period.start_idx": "evaluation follows its interval from the start",
}


def saving(leaves: Leaves, accumulation: int) -> None:
    unit, count = unit_of(leaves, _PERIOD, "save_strategy", accumulation), leaves.take(f"{_PERIOD}.interval")
    interval = None if unit.strategy == "no" else unit.span(leaves.read(count, NonNegativeInt, 1)) or None
    leaves.put("train.hooks.checkpoint.interval", interval, count, *unit.because)
    leaves.move("train.hooks.checkpoint.keep", f"{_PERIOD}.max_checkpoint_num")
    switch, metric = leaves.take(f"{_BEST}.save_best"), _followed(leaves, _BEST)
    if not leaves.read(switch, bool, True):
        leaves.put("train.hooks.checkpoint.best", None, switch)
    elif metric:
        leaves.put("train.hooks.checkpoint.best", _metric(metric.value), metric, switch)
    elif switch:
        leaves.put("train.hooks.checkpoint.best", "loss", switch, weakly=True)
    named = ("dataset.val", "dataset.val_size", "val_dataset_name", "dataset_json_file")
    if switch and switch.layer.is_flag and leaves.read(switch, bool) and not leaves.peek(*named):
        leaves.put("dataset.val_size", 0.02, switch, weakly=True)  # As the llama script does.
    for node in (_PERIOD, _BEST):
        _upload(leaves, node)


def _upload(leaves: Leaves, node: str) -> None:
    """ModelScope uploads at every save. Here the finished model is exported, checked and uploaded once."""
    switch = leaves.take(f"{node}.push_to_hub")
    if not (switch and leaves.read(switch, bool)):
        leaves.ignore([f"{node}.hub_repo_id", f"{node}.private_hub"])
        return
    repo, private = leaves.take(f"{node}.hub_repo_id"), leaves.take(f"{node}.private_hub")
    if name := leaves.read(repo, str):
        leaves.put("train.hooks.export.push", name if "://" in name else f"{MODELSCOPE}://{name}", switch, repo)
        leaves.put("train.hooks.export.public", not leaves.read(private, bool, True), private)
    else:
        leaves.refuse(switch, "needs a repository: --repo_id, or hub_repo_id beside it.")


def watching(leaves: Leaves, accumulation: int) -> None:
    if count := leaves.read(leaf := leaves.take("train.logging.interval"), PositiveInt):
        leaves.put("train.hooks.logging.interval", Unit("by_step", accumulation).span(count), leaf)
    if named := [leaf for leaf in leaves.under("evaluation.metrics") if leaf.node.endswith(("metrics", ".type"))]:
        leaves.take(*(leaf.node for leaf in named))
        listed = leaves.read(named[-1], list[str | dict[str, Any]], [])
        given = [_metric(one.get("type") if isinstance(one, dict) else one) for one in listed]
        names = [name for one in given for name in (_TEXT_METRICS if one == "text-gen-metric" else [one])]
        leaves.put("train.hooks.evaluation.metrics", names, named[-1])
    node = "evaluation.period"
    unit, leaf = unit_of(leaves, node, "eval_strategy", accumulation), leaves.take(f"{node}.interval")
    if unit.strategy == "no":
        leaves.put("train.hooks.evaluation", None, *unit.because, *named)
    else:
        leaves.put("train.hooks.evaluation.interval", unit.span(leaves.read(leaf, PositiveInt, 1)), leaf, *unit.because)


def others(leaves: Leaves, accumulation: int) -> None:
    for old, new in ((_EARLY, "early_stop"), ("train.hooks.DeepspeedHook", "deepspeed"), (_BOARD, "tensorboard")):
        if leaf := leaves.take(old):
            leaves.put(f"train.hooks.{new}", leaf.value, leaf)
    if metric := _followed(leaves, _EARLY):
        leaves.put("train.hooks.early_stop.metric", _metric(metric.value), metric)
    for key in ("patience", "min_delta"):
        leaves.move(f"train.hooks.early_stop.{key}", f"{_EARLY}.{key}")
    leaves.move("train.hooks.deepspeed.config", "train.hooks.DeepspeedHook.config", "deepspeed")
    leaves.move("train.hooks.deepspeed.stage", "train.hooks.DeepspeedHook.zero_stage", "zero_stage")
    leaves.move("train.hooks.tensorboard.dir", f"{_BOARD}.out_dir")
    if count := leaves.read(leaf := leaves.take(f"{_BOARD}.interval"), PositiveInt):
        leaves.put("train.hooks.tensorboard.interval", Unit("by_step", accumulation).span(count), leaf)
    for node, advice in _REFUSED.items():
        for leaf in leaves.under(node):
            if not values.is_null(leaf.value):
                leaves.refuse(leaf, f"can't be used: {advice}.")


def _metric(name: object) -> object:
    return _METRICS.get(name, name) if isinstance(name, str) else name


def _followed(leaves: Leaves, node: str) -> Leaf | None:
    """The metric that a hook follows. Each metric knows which way is better, so a `rule` may only agree."""
    metric, rule = leaves.take(f"{node}.metric_key"), leaves.take(f"{node}.rule")
    name = str(_metric(metric.value)) if metric else "loss"
    if rule and (asked := leaves.read(rule, Literal["min", "max"])) and not registry.is_file(name):
        try:
            higher = getattr(registry.resolve("metrics", name), "higher_is_better", True)
        except UserError:
            return metric  # The merge reports the name.
        if asked != (right := "max" if higher else "min"):
            leaves.refuse(rule, f"would pick the worst {name}. Write {right}, or leave it out.")
    return metric
