"""The flags of ModelScope's TrainingArgs and of its baichuan and llama scripts, and the nodes that they set."""

from collections.abc import Sequence

from tunerhub.errors import UserError

_PERIOD = "train.checkpoint.period"
_BEST = "train.checkpoint.best"
_UPLOAD = {"push_to_hub": "", "repo_id": "hub_repo_id", "hub_token": "", "private_hub": "", "hub_revision": ""}
_LOADER = {
    "per_device_{}_batch_size": "batch_size_per_gpu",
    "{}_data_worker": "workers_per_gpu",
    "{}_shuffle": "shuffle",
    "{}_drop_last": "drop_last",
}
# ModelScope gives these no node, so each is a top-level key of its own name.
BARE = [
    *("task", "seed", "model_revision", "local_rank", "use_model_config", "dataset_json_file", "device_map"),
    *("deepspeed", "zero_stage", "use_lora", "lora_rank", "lora_alpha", "lora_dropout"),
    *("instruction", "input", "output"),
    *(f"{side}_{key}" for side in ("train", "val") for key in ("dataset_name", "subset_name", "split")),
    *("train_dataset_namespace", "val_dataset_namespace"),
]

# A type comes before its options, because the flags apply in this order however they were typed.
FLAGS = {
    "model_type": "model.type",
    "trainer": "trainer.type",
    "optimizer": "train.optimizer.type",
    "lr_scheduler": "train.lr_scheduler.type",
    "optimizer_params": "train.optimizer",
    "lr_scheduler_params": "train.lr_scheduler",
    "lr": "train.optimizer.lr",
    "T_max": "train.lr_scheduler.T_max",
    "lr_strategy": "train.lr_scheduler.options.lr_strategy",
    **{key: f"train.{key}" for key in ("max_epochs", "work_dir", "bf16")},
    **{key: f"preprocessor.{key}" for key in ("src_txt", "tgt_txt", "sequence_length")},
    **{flag.format("train"): f"train.dataloader.{key}" for flag, key in _LOADER.items()},
    **{flag.format("eval"): f"evaluation.dataloader.{key}" for flag, key in _LOADER.items()},
    "logging_interval": "train.logging.interval",
    "eval_strategy": "evaluation.period.eval_strategy",
    "eval_interval": "evaluation.period.interval",
    "eval_metrics": "evaluation.metrics",
    "save_strategy": f"{_PERIOD}.save_strategy",
    "save_interval": f"{_PERIOD}.interval",
    "max_checkpoint_num": f"{_PERIOD}.max_checkpoint_num",
    "save_best_checkpoint": f"{_BEST}.save_best",
    "save_best": f"{_BEST}.save_best",
    "metric_for_best_model": f"{_BEST}.metric_key",
    "metric_rule_for_best_model": f"{_BEST}.rule",
    "max_checkpoint_num_best": f"{_BEST}.max_checkpoint_num",
    **{flag: f"{_PERIOD}.{key or flag}" for flag, key in _UPLOAD.items()},
    **{f"{flag}_best": f"{_BEST}.{key or flag}" for flag, key in _UPLOAD.items()},
    **{key: key for key in BARE},
}
_SWITCHES = ("shuffle", "drop_last", "save_best", "push_to_hub", "private_hub", "bf16", "use_lora", "use_model_config")


def take(argv: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Split off these flags, and `--any.node VALUE`. Returns the other arguments, and each flag with its value."""
    rest, taken = [], []
    pending = list(argv)
    while pending:
        argument = pending.pop(0)
        flag, equals, value = argument.removeprefix("--").partition("=")
        if not (argument.startswith("--") and (flag in FLAGS or "." in flag)):
            rest.append(argument)
            continue
        if not equals and pending and not pending[0].startswith("--"):
            value = pending.pop(0)
        elif not equals:
            if not FLAGS.get(flag, "").endswith(_SWITCHES):
                raise UserError(f"--{flag} needs a value.")
            value = "true"
        taken.append((flag, value))
    return rest, sorted(taken, key=lambda pair: _order(pair[0]))


def _order(flag: str) -> int:
    if flag in FLAGS:
        return list(FLAGS).index(flag)
    return -1 if flag.endswith(".type") else len(FLAGS)
