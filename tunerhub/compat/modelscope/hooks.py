"""Saving, logging, evaluating and the other hooks."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from tunerhub import registry
from tunerhub.compat.modelscope.leaves import Leaf, Leaves
from tunerhub.compat.modelscope.optimizing import move_iterations, unit_of
from tunerhub.config import values
from tunerhub.errors import UserError
from tunerhub.hub.names import MODELSCOPE

_PERIOD = "train.checkpoint.period"
_BEST = "train.checkpoint.best"
_EARLY = "train.hooks.EarlyStopHook"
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
    unit = unit_of(leaves, _PERIOD, "save_strategy", accumulation)
    count = leaves.take(f"{_PERIOD}.interval")
    interval = None if unit.strategy == "no" else unit.span(leaves.read(count, NonNegativeInt, 1)) or None
    leaves.put("train.hooks.checkpoint.interval", interval, count, *unit.because)
    leaves.move("train.hooks.checkpoint.keep", f"{_PERIOD}.max_checkpoint_num")
    switch = leaves.take(f"{_BEST}.save_best")
    metric = _followed(leaves, _BEST)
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
    repo = leaves.take(f"{node}.hub_repo_id")
    private = leaves.take(f"{node}.private_hub")
    name = leaves.read(repo, str)
    if name:
        leaves.put("train.hooks.export.push", name if "://" in name else f"{MODELSCOPE}://{name}", switch, repo)
        leaves.put("train.hooks.export.public", not leaves.read(private, bool, True), private)
    else:
        leaves.refuse(switch, "needs a repository: --repo_id, or hub_repo_id beside it.")


def watching(leaves: Leaves, accumulation: int) -> None:
    move_iterations(leaves, "train.hooks.logging.interval", "train.logging.interval", accumulation)
    named = [leaf for leaf in leaves.under("evaluation.metrics") if leaf.node.endswith(("metrics", ".type"))]
    if named:
        leaves.take(*(leaf.node for leaf in named))
        names: list[object] = []
        for entry in leaves.read(named[-1], list[str | dict[str, Any]], []):
            name = _metric(entry.get("type") if isinstance(entry, dict) else entry)
            names.extend(_TEXT_METRICS if name == "text-gen-metric" else [name])
        leaves.put("train.hooks.evaluation.metrics", names, named[-1])
    unit = unit_of(leaves, "evaluation.period", "eval_strategy", accumulation)
    leaf = leaves.take("evaluation.period.interval")
    if unit.strategy == "no":
        leaves.put("train.hooks.evaluation", None, *unit.because, *named)
    else:
        leaves.put("train.hooks.evaluation.interval", unit.span(leaves.read(leaf, PositiveInt, 1)), leaf, *unit.because)


def others(leaves: Leaves, accumulation: int) -> None:
    for old, new in ((_EARLY, "early_stop"), ("train.hooks.DeepspeedHook", "deepspeed"), (_BOARD, "tensorboard")):
        leaves.move(f"train.hooks.{new}", old)
    metric = _followed(leaves, _EARLY)
    if metric:
        leaves.put("train.hooks.early_stop.metric", _metric(metric.value), metric)
    for key in ("patience", "min_delta"):
        leaves.move(f"train.hooks.early_stop.{key}", f"{_EARLY}.{key}")
    leaves.move("train.hooks.deepspeed.config", "train.hooks.DeepspeedHook.config", "deepspeed")
    leaves.move("train.hooks.deepspeed.stage", "train.hooks.DeepspeedHook.zero_stage", "zero_stage")
    leaves.move("train.hooks.tensorboard.dir", f"{_BOARD}.out_dir")
    move_iterations(leaves, "train.hooks.tensorboard.interval", f"{_BOARD}.interval", accumulation)
    for node, advice in _REFUSED.items():
        for leaf in leaves.under(node):
            if not values.is_null(leaf.value):
                leaves.refuse(leaf, f"can't be used: {advice}.")


def _metric(name: object) -> object:
    return _METRICS.get(name, name) if isinstance(name, str) else name


def _followed(leaves: Leaves, node: str) -> Leaf | None:
    """The metric that a hook follows. Each metric knows which way is better, so a `rule` may only agree."""
    metric = leaves.take(f"{node}.metric_key")
    rule = leaves.take(f"{node}.rule")
    name = str(_metric(metric.value)) if metric else "loss"
    asked = leaves.read(rule, Literal["min", "max"])
    if rule and asked and not registry.is_path(name):
        try:
            higher = getattr(registry.resolve("metrics", name), "higher_is_better", True)
        except UserError:
            return metric  # The merge reports the name.
        right = "max" if higher else "min"
        if asked != right:
            leaves.refuse(rule, f"would pick the worst {name}. Write {right}, or leave it out.")
    return metric
