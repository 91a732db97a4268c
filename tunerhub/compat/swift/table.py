"""The flags of ms-swift that are translated, with its defaults. `untranslated.py` has all the others."""

from typing import Any, NamedTuple

TRAINING = ("sft", "pt", "rlhf")
ANSWERING = ("infer", "deploy")
COMMANDS = (*TRAINING, *ANSWERING, "export")
OLD_NAMES = {"train_type": "tuner_type", "sft_type": "tuner_type", "evaluation_strategy": "eval_strategy"}

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_STRATEGIES = ("steps", "epoch", "no")


class Flag(NamedTuple):
    kind: type | tuple[str, ...]
    """The type of its value, or the values that can be translated. A `list` has texts, and a `dict` is JSON."""
    default: Any
    """None where ms-swift has none, or chooses one by the other flags."""
    becomes: str
    """A node, or a flag of the command that does the work."""
    how: str = ""


_OF_ALL = {
    "model": Flag(str, None, "model.name"),
    "model_revision": Flag(str, None, "model.revision"),
    "adapters": Flag(list, (), "tuner.init_from", "In the other commands, the model to open"),
    "use_hf": Flag(bool, False, "hub", "Or `USE_HF=1`. Without either, ids are ModelScope's."),
    "hub_token": Flag(str, None, "HF_TOKEN", "Or `MODELSCOPE_API_TOKEN`. It is never printed or saved."),
    "load_args": Flag(bool, None, "model.use_config", "`args.json` is read, except in training"),
    "load_data_args": Flag(bool, False, "tunerhub eval", "For `infer`, the validation rows of a tunerhub run"),
    "torch_dtype": Flag(tuple(DTYPES), None, "model.dtype"),
    "bnb_4bit_compute_dtype": Flag(tuple(DTYPES), None, "model.dtype", "Unless another flag names the precision"),
    "device_map": Flag(str, None, "model.device_map"),
    "rope_scaling": Flag(dict, None, "model.config_overrides", "As JSON with a `factor`"),
    "quant_method": Flag(("bnb",), None, "tuner.type", "`qlora`"),
    "quant_bits": Flag(("4", "8"), None, "tuner.bits"),
    "tuner_type": Flag(("lora", "full"), "lora", "tuner.type"),
    "task_type": Flag(("causal_lm", "seq_cls"), None, "trainer.type", "`seq_cls` is `classify`"),
    "num_labels": Flag(int, None, "trainer.num_labels"),
    "problem_type": Flag(
        ("regression", "single_label_classification", "multi_label_classification"), None, "trainer.problem"
    ),
    "new_special_tokens": Flag(list, (), "preprocessor.plugins.special_tokens.add"),
    "template": Flag(str, None, "preprocessor.chat_template", "[See above](#what-differs)"),
    "use_chat_template": Flag(bool, None, "preprocessor.type", "`text` where it is false, as under `pt`"),
    "system": Flag(str, None, "preprocessor.system", "A text, in which `\\n` is a line break, or a `.txt` file"),
    "enable_thinking": Flag(
        bool, None, "preprocessor.template_kwargs.enable_thinking", "For answers; by default false"
    ),
    "max_length": Flag(int, None, "preprocessor.sequence_length"),
    "max_model_len": Flag(int, None, "preprocessor.sequence_length", "Without `--max_length`"),
    "truncation_strategy": Flag(("delete", "right", "split"), None, "preprocessor.overflow"),
    "max_pixels": Flag(int, None, "preprocessor.max_pixels", "Or `MAX_PIXELS`, or `IMAGE_MAX_TOKEN_NUM`"),
    "model_kwargs": Flag(dict, None, "preprocessor.max_pixels", "Its keys count as environment variables"),
    "loss_scale": Flag(str, None, "preprocessor.train_on", "`default`, `last_round` or `all`"),
    "disable_ignore_empty_think": Flag(bool, False, "preprocessor.empty_reasoning"),
    "dataset": Flag(list, (), "dataset.train"),
    "val_dataset": Flag(list, (), "dataset.val"),
    "split_dataset_ratio": Flag(float, 0.0, "dataset.train", "Each source's `val_size`"),
    "columns": Flag(dict, None, "dataset.train", "Each source's `columns`"),
    "data_seed": Flag(int, 42, "dataset.seed"),
    "dataset_shuffle": Flag(bool, True, "train.shuffle", "If it is false, `#N` takes the first rows"),
    "streaming": Flag(bool, False, "dataset.streaming"),
    "shuffle_buffer_size": Flag(int, 1000, "dataset.shuffle_buffer"),
    "interleave_prob": Flag(list, None, "dataset.train", "Each streamed source's `weight`"),
    "strict": Flag(bool, False, "dataset.bad_rows"),
    "remove_unused_columns": Flag(bool, True, "preprocessor.unused_columns"),
    "model_name": Flag(list, None, "preprocessor.plugins.placeholders", "`{{NAME}}`"),
    "model_author": Flag(list, None, "preprocessor.plugins.placeholders", "`{{AUTHOR}}`"),
    "packing": Flag(bool, False, "train.pack_length"),
    "packing_length": Flag(int, None, "train.pack_length"),
    "seed": Flag(int, 42, "train.seed"),
    "ddp_timeout": Flag(int, None, "train.timeout"),
    "max_new_tokens": Flag(int, None, "trainer.max_new_tokens", "Or the evaluation's, or `--max-new-tokens`"),
    "temperature": Flag(float, None, "trainer.temperature", "Or `--temperature`"),
    "top_p": Flag(float, None, "--top-p", "Training samples from all tokens"),
}
_OF_RESULTS = {
    "output_dir": Flag(str, None, "train.work_dir", "A new `vN-date` folder in it. For `export`, `--to`."),
    "push_to_hub": Flag(bool, False, "train.hooks.export.push", "For `export`, `--push`"),
    "hub_model_id": Flag(str, None, "train.hooks.export.push"),
    "hub_private_repo": Flag(bool, None, "train.hooks.export.public", "Private, unless it is given as false"),
}
_OF_TRAINING = {
    "bf16": Flag(bool, None, "model.dtype"),
    "fp16": Flag(bool, None, "model.dtype"),
    "use_cpu": Flag(bool, False, "train.device"),
    "torch_compile": Flag(bool, False, "train.compile"),
    "lora_rank": Flag(int, 8, "tuner.rank"),
    "lora_alpha": Flag(float, 32, "tuner.alpha"),
    "lora_dropout": Flag(float, 0.05, "tuner.dropout"),
    "target_modules": Flag(list, ("all-linear",), "tuner.target_modules"),
    "target_parameters": Flag(list, None, "tuner.experts", "If they are all of a mixture's experts"),
    "modules_to_save": Flag(list, (), "tuner.modules_to_save"),
    "init_weights": Flag(("true", "gaussian"), "true", "tuner.init"),
    "use_rslora": Flag(bool, False, "tuner.rslora"),
    "use_dora": Flag(bool, False, "tuner.dora"),
    "lorap_lr_ratio": Flag(float, None, "tuner.lora_plus"),
    "freeze_vit": Flag(bool, True, "tuner.vision"),
    "freeze_aligner": Flag(bool, True, "tuner.vision"),
    "freeze_parameters": Flag(list, (), "tuner.frozen"),
    "freeze_parameters_ratio": Flag(float, 0.0, "tuner.train", "1, with `--trainable_parameters`"),
    "trainable_parameters": Flag(list, (), "tuner.train"),
    "per_device_train_batch_size": Flag(int, 1, "train.batch_size", "Times the accumulation steps and the processes"),
    "gradient_accumulation_steps": Flag(int, None, "train.batch_size", "By default, enough for 16 rows"),
    "num_train_epochs": Flag(float, 3, "train.max_epochs"),
    "max_steps": Flag(int, -1, "train.max_steps"),
    "train_dataloader_shuffle": Flag(bool, True, "train.shuffle"),
    "dataloader_drop_last": Flag(bool, False, "train.drop_last"),
    "optim": Flag(
        (
            *("adamw_torch_fused", "adamw_torch", "paged_adamw_32bit"),
            *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "sgd"),
        ),
        "adamw_torch_fused",
        "train.optimizer.type",
    ),
    "learning_rate": Flag(float, None, "train.optimizer.lr", "By default 1e-4, or 1e-5 for full tuning"),
    "weight_decay": Flag(float, 0.1, "train.optimizer.weight_decay", "Not of norms and biases"),
    "adam_beta1": Flag(float, 0.9, "train.optimizer.betas"),
    "adam_beta2": Flag(float, 0.95, "train.optimizer.betas"),
    "adam_epsilon": Flag(float, 1e-8, "train.optimizer.eps"),
    "max_grad_norm": Flag(float, 1.0, "train.max_grad_norm"),
    "lr_scheduler_type": Flag(
        ("cosine", "cosine_with_min_lr", "linear", "constant", "constant_with_warmup"),
        "cosine",
        "train.lr_scheduler.type",
    ),
    "lr_scheduler_kwargs": Flag(dict, None, "train.lr_scheduler", "`min_lr` or `min_lr_rate`"),
    "warmup_ratio": Flag(float, 0.0, "train.warmup_ratio"),
    "warmup_steps": Flag(float, 0, "train.warmup_steps"),
    "router_aux_loss_coef": Flag(float, 0.0, "trainer.router_loss"),
    "deepspeed": Flag(str, None, "train.hooks.deepspeed", "`zero0` to `zero3`, with `_offload` or not, or JSON"),
    "fsdp": Flag(("fsdp2",), None, "train.hooks.fsdp"),
    "add_version": Flag(bool, True, "train.work_dir"),
    "resume_from_checkpoint": Flag(str, None, "--resume", "A tunerhub run, or its newest checkpoint"),
    "logging_strategy": Flag(_STRATEGIES, "steps", "train.hooks.logging.interval"),
    "logging_steps": Flag(float, 5, "train.hooks.logging.interval"),
    "save_strategy": Flag(_STRATEGIES, "steps", "train.hooks.checkpoint.interval"),
    "save_steps": Flag(float, 500, "train.hooks.checkpoint.interval"),
    "save_total_limit": Flag(int, None, "train.hooks.checkpoint.keep"),
    "load_best_model_at_end": Flag(bool, False, "train.hooks.checkpoint.best"),
    "metric_for_best_model": Flag(str, None, "train.hooks.checkpoint.best"),
    "greater_is_better": Flag(bool, None, "train.hooks.checkpoint.best", "It must be the metric's own direction"),
    "early_stop_interval": Flag(int, None, "train.hooks.early_stop.patience"),
    "eval_strategy": Flag(_STRATEGIES, None, "train.hooks.evaluation.interval", "By default, as for saving"),
    "eval_steps": Flag(float, None, "train.hooks.evaluation.interval"),
    "eval_on_start": Flag(bool, False, "train.hooks.evaluation.at_start"),
    "predict_with_generate": Flag(bool, False, "train.hooks.evaluation.metrics", "ROUGE and BLEU"),
    "report_to": Flag(list, ("tensorboard",), "train.hooks", "`tensorboard`, `wandb` or `none`"),
    "logging_dir": Flag(str, None, "train.hooks.tensorboard.dir"),
    "run_name": Flag(str, None, "train.hooks.wandb.name"),
    "loss_type": Flag(str, None, "trainer.loss"),
}
_OF_RLHF = {
    "rlhf_type": Flag(("dpo", "orpo", "simpo", "cpo", "kto", "rm", "grpo", "gkd"), "dpo", "trainer.type"),
    "ref_model": Flag(str, None, "model.name", "It must be `--model`"),
    "ref_adapters": Flag(list, (), "tuner.init_from", "They must be `--adapters`"),
    "beta": Flag(float, None, "trainer.beta", "For `gkd`, 0, 0.5 or 1 is `trainer.divergence`"),
    "label_smoothing": Flag(float, 0, "trainer.label_smoothing"),
    "rpo_alpha": Flag(float, None, "trainer.sft_weight"),
    "cpo_alpha": Flag(float, 1.0, "trainer.sft_weight"),
    "simpo_gamma": Flag(float, 1, "trainer.gamma"),
    "desirable_weight": Flag(float, 1.0, "trainer.desirable_weight"),
    "undesirable_weight": Flag(float, 1.0, "trainer.undesirable_weight"),
    "max_completion_length": Flag(int, 512, "trainer.max_new_tokens"),
    "num_generations": Flag(int, 8, "trainer.group_size", "It also divides the batch size, which counts samples"),
    "num_iterations": Flag(int, 1, "trainer.updates_per_batch"),
    "generation_batch_size": Flag(int, None, "train.batch_size", "It must be one update's samples"),
    "steps_per_generation": Flag(int, None, "train.batch_size", "It must be `--gradient_accumulation_steps`"),
    "reward_funcs": Flag(list, (), "trainer.rewards", "`accuracy`, `format` and `react_format`"),
    "reward_model": Flag(list, None, "trainer.rewards"),
    "reward_model_revision": Flag(list, None, "trainer.rewards"),
    "reward_weights": Flag(list, None, "trainer.rewards"),
    "epsilon": Flag(float, 0.2, "trainer.epsilon"),
    "epsilon_high": Flag(float, None, "trainer.epsilon_high"),
    "scale_rewards": Flag(("group", "batch", "none"), None, "trainer.scale"),
    "importance_sampling_level": Flag(("token", "sequence"), "token", "trainer.loss", "`sequence` is `gspo`"),
    "log_completions": Flag(bool, False, "train.hooks.rollouts"),
    "teacher_model": Flag(str, None, "trainer.teacher"),
    "teacher_model_revision": Flag(str, None, "trainer.teacher_revision"),
    "lmbda": Flag(float, 0.5, "trainer.on_policy"),
}
_OF_SAVED_MODELS = {"merge_lora": Flag(bool, False, "--merge", "Only for `export`")}
_OF_ANSWERS = {
    "result_path": Flag(str, None, "--to"),
    "val_dataset_sample": Flag(int, None, "--data", "The source's `sample`"),
    "metric": Flag(("acc", "rouge"), None, "tunerhub eval"),
}
_OF_DEPLOY = {
    "host": Flag(str, None, "--host", "By default the loopback, or with a key 0.0.0.0"),
    "port": Flag(int, 8000, "--port"),
    "api_key": Flag(str, None, "TUNERHUB_API_KEY", "It is never printed"),
    "served_model_name": Flag(str, None, "--names"),
}
_OF_EXPORT = {
    "to_ollama": Flag(bool, False, "--format", "`gguf`"),
    "exist_ok": Flag(bool, False, "--overwrite", "Only an earlier export is replaced"),
}

BY_COMMANDS = {
    COMMANDS: _OF_ALL,
    (*TRAINING, "export"): _OF_RESULTS,
    TRAINING: _OF_TRAINING,
    ("rlhf",): _OF_RLHF,
    (*ANSWERING, "export"): _OF_SAVED_MODELS,
    ANSWERING: _OF_ANSWERS,
    ("deploy",): _OF_DEPLOY,
    ("export",): _OF_EXPORT,
}
TRANSLATED = {name: flag for flags in BY_COMMANDS.values() for name, flag in flags.items()}


def commands_with(name: str) -> tuple[str, ...]:
    return next(commands for commands, flags in BY_COMMANDS.items() if name in flags)
