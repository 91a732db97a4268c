"""The flags that say what a run logs, measures, saves and uploads."""

import os

from tunerhub import libraries
from tunerhub.compat.swift.flags import Flags, Nodes

_METRICS = {"loss": "loss", "token_acc": "token_accuracy", "acc": "accuracy", "reward": "reward"}
_METRICS |= {"rouge-l": "rouge", "rouge-1": "rouge1", "rouge-2": "rouge2", "bleu-4": "bleu"}
_OF_ANSWERS = ["rouge1", "rouge2", "rouge", "bleu"]


def validates(flags: Flags) -> bool:
    return bool(flags.get("eval_strategy", flags["save_strategy"]) != "no")


def hooks(flags: Flags, method: str) -> Nodes:
    logged = _interval(flags, flags["logging_strategy"], "logging_steps")
    nodes: Nodes = {"train.hooks.logging.interval": logged} if logged else {"train.hooks.logging": None}
    saved = _interval(flags, flags["save_strategy"], "save_steps")
    keep = flags["save_total_limit"]
    nodes["train.hooks.checkpoint"] = {"interval": saved, "keep": keep if keep and keep > 0 else None}
    if validates(flags):
        nodes |= _evaluation(flags, method, saved)
    if method in ("grpo", "gkd") and flags["log_completions"]:
        nodes["train.hooks.rollouts"] = {"interval": logged or 1}
    repository, is_public = upload(flags)
    if repository:
        nodes["train.hooks.export"] = {"push": repository, "public": is_public}
    return nodes | _trackers(flags, logged)


def upload(flags: Flags) -> tuple[str | None, bool]:
    """The repository, and whether all may see it. ms-swift's default is that they may."""
    if not flags["push_to_hub"]:
        return None, False
    if not flags["hub_model_id"]:
        flags.refuse("push_to_hub", "it needs --hub_model_id")
    return flags["hub_model_id"], flags["hub_private_repo"] is False


def _interval(flags: Flags, strategy: str, name: str) -> int | str | None:
    if strategy != "steps":
        return "epoch" if strategy == "epoch" else None
    if not (isinstance(flags[name], int) and flags[name] >= 1):
        flags.refuse(name, "give a whole number of steps, and not a share of the run")
    return int(flags[name])


def _evaluation(flags: Flags, method: str, saved: int | str | None) -> Nodes:
    strategy = flags.get("eval_strategy", flags["save_strategy"])
    interval = _interval(flags, strategy, "eval_steps" if flags.has("eval_steps") else "save_steps")
    metrics = ["loss"]
    nodes: Nodes = {"train.hooks.evaluation.interval": interval}
    if flags["eval_on_start"]:
        nodes["train.hooks.evaluation.at_start"] = True
    if method == "sft" and flags["predict_with_generate"]:
        metrics += _OF_ANSWERS
        nodes["train.hooks.evaluation.max_new_tokens"] = flags.get("max_new_tokens", 64)
    patience = flags["early_stop_interval"]
    if flags["load_best_model_at_end"] or patience:
        best = _best_metric(flags, "reward" if method == "grpo" else "rouge-l" if len(metrics) > 1 else "loss")
        metrics += [best] if best not in metrics else []
        if flags["load_best_model_at_end"]:
            nodes["train.hooks.checkpoint.best"] = best
        if patience and interval != saved:
            flags.refuse("early_stop_interval", "it counts evaluations here, so evaluate as often as you save")
        if patience:
            nodes["train.hooks.early_stop"] = {"metric": best, "patience": patience}
    return nodes | ({"train.hooks.evaluation.metrics": metrics} if len(metrics) > 1 else {})


def _best_metric(flags: Flags, default: str) -> str:
    name = flags.get("metric_for_best_model", default).removeprefix("eval_")
    if name not in _METRICS:
        flags.refuse("metric_for_best_model", f"tunerhub has only {', '.join(_METRICS)}")
    if flags["greater_is_better"] == (name == "loss"):
        flags.refuse("greater_is_better", f"that would choose the worst by {name}")
    return _METRICS.get(name, "loss")


def _trackers(flags: Flags, interval: int | str | None) -> Nodes:
    nodes: Nodes = {}
    for name in flags["report_to"]:
        if name == "wandb":
            project = os.environ.get("WANDB_PROJECT") or "ms-swift"
            nodes |= {"train.hooks.wandb": {"interval": interval or 1, "project": project}} | flags.nodes("run_name")
        elif name == "tensorboard" and (flags.has("report_to") or libraries.version(name)):
            nodes |= {"train.hooks.tensorboard": {"interval": interval or 1}} | flags.nodes("logging_dir")
        elif name not in ("tensorboard", "none"):
            flags.refuse("report_to", f"tunerhub has no {name!r}; it takes tensorboard, wandb, none")
    return nodes
