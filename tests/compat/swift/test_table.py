"""The table beside arguments.json, which benchmarks/swift_arguments.py writes from ms-swift 4.6's own classes."""

import json
import shlex
from pathlib import Path

import pytest
import yaml
from support import merged_alone

from tunerhub.cli.arguments import parse
from tunerhub.compat.swift.table import TRAINING, TRANSLATED, commands_with
from tunerhub.compat.swift.untranslated import MACHINERY_GROUPS, REFUSED, REFUSED_GROUPS
from tunerhub.config.layers import from_command_line, from_python

ARGUMENTS = json.loads(Path(__file__).with_name("arguments.json").read_text())
JOB = "--model M --dataset D"
SFT, FULL, DPO = f"sft {JOB} --val_dataset V", f"sft {JOB} --tuner_type full", f"rlhf {JOB}"
GRPO = f"{DPO} --rlhf_type grpo --reward_funcs format --per_device_train_batch_size 24"
GKD, KTO, SIMPO = (f"{DPO} --rlhf_type {name}" for name in ("gkd --teacher_model T", "kto", "simpo"))
INFER, DEPLOY, EXPORT = "infer --model M --val_dataset V", "deploy --model M", "export --model M --merge_lora"
PUSH = f"{SFT} --push_to_hub --hub_model_id me/mine"
BEST = f"{SFT} --load_best_model_at_end"
# The line on which a flag has a bearing, and a value, where sft and any value of its type won't do.
CASES = {
    **dict.fromkeys(("beta", "rpo_alpha", "label_smoothing"), (DPO, "0.25")),
    **dict.fromkeys(("cpo_alpha", "simpo_gamma"), (SIMPO, "3")),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), (KTO, "3")),
    **dict.fromkeys(("max_completion_length", "max_new_tokens", "num_generations", "num_iterations"), (GRPO, "3")),
    **dict.fromkeys(("temperature", "epsilon", "epsilon_high", "reward_weights"), (GRPO, "0.25")),
    **dict.fromkeys(("teacher_model", "teacher_model_revision", "lmbda"), (GKD, "0.25")),
    **dict.fromkeys(("log_completions", "enable_thinking"), (GRPO, "true")),
    **dict.fromkeys(("result_path", "val_dataset_sample"), (INFER, "3")),
    **dict.fromkeys(("host", "port", "served_model_name"), (DEPLOY, "3")),
    **dict.fromkeys(("to_ollama", "exist_ok"), (EXPORT, "true")),
    **dict.fromkeys(("quant_method", "quant_bits"), (SFT, "--quant_method bnb --quant_bits 8")),
    **dict.fromkeys(
        ("freeze_parameters_ratio", "trainable_parameters"),
        (FULL, "--freeze_parameters_ratio 1 --trainable_parameters a"),
    ),
    **dict.fromkeys(
        ("dataset_shuffle", "train_dataloader_shuffle"),
        (SFT, "--dataset_shuffle false --train_dataloader_shuffle false"),
    ),
    "rlhf_type": (DPO, "orpo"),
    "loss_type": (DPO, "ipo"),
    "reward_funcs": (GRPO, "accuracy"),
    "reward_model": (GRPO, "R"),
    "reward_model_revision": (f"{GRPO} --reward_model R", "v1"),
    "scale_rewards": (GRPO, "none"),
    "importance_sampling_level": (GRPO, "sequence"),
    "top_p": (f"{INFER} --temperature 1", "0.5"),
    "metric": (INFER, "acc"),
    "load_data_args": ("infer --model M", "true"),
    "merge_lora": ("export --model M --push_to_hub --hub_model_id me/mine --output_dir O", "true"),
    "use_chat_template": (f"pt {JOB}", "true"),
    "template": (SFT, "chatml"),
    "loss_scale": (SFT, "all"),
    "truncation_strategy": (SFT, "right"),
    "max_pixels": (SFT, "4096"),
    "device_map": (SFT, "auto"),
    "deepspeed": (SFT, "zero2"),
    "rope_scaling": (SFT, """'{"rope_type": "yarn", "factor": 4}'"""),
    "model_kwargs": (SFT, """'{"max_pixels": 4096}'"""),
    "columns": (SFT, """'{"a": "query"}'"""),
    "lr_scheduler_kwargs": (SFT, """'{"min_lr": 1e-6}' --lr_scheduler_type cosine_with_min_lr"""),
    "lr_scheduler_type": (SFT, "linear"),
    "problem_type": (f"{SFT} --task_type seq_cls", "regression"),
    "split_dataset_ratio": (f"sft {JOB}", "0.1"),
    "shuffle_buffer_size": (f"{SFT} --streaming", "3"),
    "interleave_prob": ("sft --model M --dataset A#1 B#1 --streaming", "0.2 0.8"),
    "packing_length": (f"{SFT} --packing", "300"),
    "push_to_hub": (f"{SFT} --hub_model_id me/mine", "true"),
    "hub_model_id": (PUSH, "me/other"),
    "hub_private_repo": (PUSH, "false"),
    "target_parameters": (f"{SFT} --lora_dropout 0", "mlp.experts.gate_up_proj mlp.experts.down_proj"),
    "freeze_vit": (f"{SFT} --freeze_aligner false", "false"),
    "freeze_parameters": (FULL, "model.layers.0."),
    "dataloader_drop_last": (f"{SFT} --per_device_train_batch_size 16", "true"),
    "metric_for_best_model": (BEST, "token_acc"),
    "report_to": (SFT, "wandb"),
    "logging_dir": (f"{SFT} --report_to tensorboard", "logs"),
    "run_name": (f"{SFT} --report_to wandb", "mine"),
    **dict.fromkeys(("logging_steps", "save_steps", "eval_steps"), (SFT, "3")),
}
# These only have to agree with the others, or go to a variable or to the disk. Other tests have them.
ELSEWHERE = {
    *("ref_model", "ref_adapters", "generation_batch_size", "steps_per_generation", "greater_is_better"),
    *("hub_token", "api_key", "resume_from_checkpoint"),
}


def test_each_argument_of_ms_swift_is_in_exactly_one_of_the_three_classes():
    groups = [*MACHINERY_GROUPS.values(), *REFUSED_GROUPS.values()]
    listed = [*TRANSLATED, *(word.partition("=")[0] for words in groups for word in words.split())]
    assert sorted(listed) == sorted(ARGUMENTS)
    assert sum("sft" in commands for commands, _ in ARGUMENTS.values()) > 300


def test_translated_flags_have_ms_swifts_commands_and_defaults():
    on_purpose = {"ddp_timeout", "hub_private_repo", "host"}
    for name, flag in TRANSLATED.items():
        commands, defaults = ARGUMENTS[name]
        assert " ".join(commands_with(name)) == commands
        if len(defaults) == 1 and name not in on_purpose:
            assert (list(flag.default) if isinstance(flag.default, tuple) else flag.default) == defaults[0], name


def test_no_switch_is_accepted_at_another_value_than_its_default():
    for name, refusal in REFUSED.items():
        [default, *_] = ARGUMENTS[name][1]
        assert not isinstance(default, bool) or refusal.neutral == str(default).lower(), name


@pytest.mark.parametrize("name", sorted(TRANSLATED.keys() - ELSEWHERE))
def test_a_translated_flag_changes_the_job_into_a_valid_one(swift, monkeypatch, name):
    monkeypatch.setattr("tunerhub.compat.swift.training.timestamp", lambda: "now")
    monkeypatch.setattr("tunerhub.compat.swift.using.timestamp", lambda: "now")
    flag = TRANSLATED[name]
    usual = {bool: str(not flag.default), int: "3", float: "0.25", str: "x", list: "x"}
    line, value = CASES.get(name) or (
        SFT,
        usual.get(flag.kind) or flag.kind[-1 if flag.default == flag.kind[0] else 1 % len(flag.kind)],
    )
    out, err = swift(f"{line} {value if value.startswith('--') else f'--{name} {value}'} --print")
    assert out != swift(f"{line} --print")[0] and f"--{name}" not in err.replace("with no --temperature", "")
    if line.split()[0] in TRAINING:
        merged_alone([from_python("job", yaml.safe_load(out))]).root.build()
    else:
        merged_alone([from_command_line(parse(shlex.split(out)[1:]).cfg)]).root.build()
