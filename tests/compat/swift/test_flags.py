"""What command lines become. The expected values are ms-swift 4.6's."""

import io
import json
import os
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import yaml
from transformers import Qwen3VLConfig

import tunerhub
from tunerhub.build.peek import peek
from tunerhub.config.layers import from_command_line, from_file

JOB = "--model M --dataset D"


def test_the_defaults_are_ms_swifts(printed):
    expected = {
        "hub": "modelscope",
        "tuner.rank": 8,
        "tuner.alpha": 32,
        "tuner.dropout": 0.05,
        "train.batch_size": 16,
        "train.max_epochs": 3,
        "train.optimizer.lr": 1e-4,
        "train.optimizer.weight_decay": 0.1,
        "train.optimizer.betas": [0.9, 0.95],
        "train.lr_scheduler.type": "cosine",
        "train.warmup_ratio": 0,
        "train.hooks.checkpoint.interval": 500,
        "train.hooks.checkpoint.keep": None,
        "preprocessor.overflow": "drop",
        "dataset.bad_rows": "skip",
    }
    job = printed(f"sft {JOB}")
    assert {node: job[node] for node in expected} == expected
    assert Path(job["train.work_dir"]).parent == Path("output/M")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sft --train_type full", {"tuner.type": "full", "train.optimizer.lr": 1e-5}),
        ("sft --per_device_train_batch_size 3", {"train.batch_size": 18}),
        ("sft --lr_scheduler_type constant --warmup_ratio 0.5", {"train.warmup_ratio": 0}),
        ("sft --warmup_steps 0.25", {"train.warmup_ratio": 0.25}),
        ("sft --target_modules all-linear lm_head", {"tuner.target_modules": ["all-linear", "lm_head"]}),
        ("sft --system ' '", {"preprocessor.system": " "}),
        ("sft --max_grad_norm 0", {"train.max_grad_norm": None}),
        ("sft --torch_dtype float32 --bf16", {"model.dtype": "bf16"}),
        ("sft --save_strategy epoch", {"train.hooks.evaluation.interval": "epoch"}),
        ("sft --save_steps 7", {"train.hooks.evaluation.interval": 7}),
        ("sft --save_strategy no --split_dataset_ratio 0.1", {"dataset.train": [{"name": "D"}]}),
        (
            "sft --deepspeed zero3_offload",
            {"train.hooks.deepspeed.stage": 3, "train.hooks.deepspeed.offload_param": True},
        ),
        ("sft --loss_scale last_round+ignore_empty_think", {"preprocessor.train_on": "last"}),
        ("sft --push_to_hub --hub_model_id a/b", {"train.hooks.export.public": False}),
        ("pt --truncation_strategy split", {"preprocessor.type": "text", "preprocessor.overflow": "cut"}),
        ("rlhf", {"trainer.type": "dpo", "trainer.beta": 0.1, "train.optimizer.lr": 1e-4, "tuner.dropout": 0}),
        ("rlhf --loss_type ipo", {"trainer.loss": "ipo", "trainer.per_token": True}),
        ("rlhf --adapters A --ref_adapters A --ref_model M", {"tuner.init_from": "A"}),
        ("rlhf --rlhf_type simpo", {"trainer.beta": 2, "trainer.gamma": 1, "trainer.sft_weight": 1}),
        ("rlhf --rlhf_type rm", {"trainer.type": "reward"}),
        ("rlhf --rlhf_type gkd --teacher_model T", {"trainer.divergence": "jsd", "trainer.on_policy": 0.5}),
        ("rlhf --rlhf_type gkd --teacher_model T --beta 1", {"trainer.divergence": "reverse"}),
        (
            "rlhf --rlhf_type grpo --reward_funcs format --per_device_train_batch_size 16 --steps_per_generation 1",
            {"train.batch_size": 2, "trainer.loss": "grpo", "trainer.beta": 0.04, "trainer.temperature": 0.9},
        ),
    ],
)
def test_flags_become_nodes(printed, line, expected):
    job = printed(f"{line} {JOB}")
    assert {node: job[node] for node in expected} == expected


def test_the_environment_counts(printed, monkeypatch):
    for name, value in {"USE_HF": "1", "NPROC_PER_NODE": "2", "NNODES": "3", "MAX_PIXELS": "4096"}.items():
        monkeypatch.setenv(name, value)
    job = printed(f"sft {JOB} --per_device_train_batch_size 2 --gradient_accumulation_steps 5")
    assert (job["hub"], job["train.batch_size"], job["preprocessor.max_pixels"]) == ("huggingface", 60, 4096)
    assert printed(f"sft {JOB}")["train.batch_size"] == 18


@pytest.mark.parametrize(
    ("written", "entry"),
    [
        ("a/b#500", {"name": "a/b", "sample": 500}),
        ("a/b:x", {"name": "a/b", "subset": ["x"]}),
        ("HF::a/b:x/y#5", {"name": "huggingface://a/b", "subset": ["x", "y"], "sample": 5}),
        ("ms::a/b:default", {"name": "modelscope://a/b"}),
        ("hf::swift/self-cognition#9", {"name": "huggingface://modelscope/self-cognition", "sample": 9}),
        ("odd:name#1.jsonl", {"name": "odd:name#1.jsonl"}),
        ("odd:name#1.jsonl#2", {"name": "odd:name#1.jsonl", "sample": 2}),
        ("notes.TXT", {"name": "notes.TXT", "format": "lines"}),
        (r"C:\data\a.jsonl#2", {"name": r"C:\data\a.jsonl", "sample": 2}),
    ],
)
def test_a_data_sets_name(printed, written, entry):
    Path("odd:name#1.jsonl").touch()
    Path("notes.TXT").touch()
    assert printed("sft --model M --dataset", written)["dataset.train"] == [entry]


def test_a_hubs_validation_rows_are_its_train_split(printed):
    assert printed(f"sft {JOB} --val_dataset a/b")["dataset.val"] == [{"name": "a/b", "split": "train"}]


def test_all_spellings_of_a_line_give_one_job(printed):
    flags = {"model": "M", "dataset": ["D", "E#3"], "lora_rank": 4, "learning_rate": 1e-5, "use_dora": True}
    flags |= {"columns": {"a": "query"}, "add_version": False, "system": "no", "eval_strategy": "no", "adapters": None}
    Path("a.JSON").write_text(json.dumps(flags, indent="\t"))
    Path("a.yaml").write_bytes(
        b"\xef\xbb\xbfmodel: M\r\ndataset: [D, 'E#3']\r\nlora_rank: 4\r\nlearning_rate: 1e-5\r\nuse_dora: true\r\n"
        b"columns:\r\n  a: query\r\nadd_version: false\r\nsystem: no\r\neval_strategy: no\r\nadapters:\r\n"
    )
    line = """--model M --dataset D E#3 --columns '{"a": "query"}' --system no --eval_strategy no"""
    plain = printed(f"sft {line} --lora_rank 4 --learning_rate 1e-5 --use_dora true --add_version false")
    assert (
        printed(f"sft {line} --lora-rank 9 --lora_rank=4 --learning_rate .00001 --use_dora --no_add_version") == plain
    )
    assert printed("sft a.JSON") == printed("sft a.yaml") == plain
    assert printed("sft a.yaml --lora_rank 2")["tuner.rank"] == 2


def test_a_files_variables_lie_beneath_the_environments(printed, monkeypatch):
    monkeypatch.setenv("MAX_PIXELS", "5000")
    Path("a.yaml").write_text("ENV: {USE_HF: 1, MAX_PIXELS: 9000, NPROC_PER_NODE: 32}\nmodel: M\ndataset: D\n")
    job = printed("sft a.yaml")
    assert (job["hub"], job["preprocessor.max_pixels"], job["train.batch_size"]) == ("huggingface", 5000, 32)


@pytest.mark.parametrize(
    "text", ["null", "0123", "${oc.env:HOME} \\${x}", "[a, b]", "{a: b}", "-- be brief", "é\t#: '", ""]
)
def test_text_stays_text_in_the_printed_job_and_command(swift, llama, text):
    flags = ["--system", text, "--model_name", text, "--model_revision", text]
    Path("job.yaml").write_text(swift(f"sft --model {llama} --dataset D --print", *flags)[0])
    job = peek([from_file(Path("job.yaml"))])
    assert job.get("preprocessor.system") == job.get("model.revision") == text
    assert job.get("preprocessor.plugins.placeholders.values") == {"NAME": text}
    words = shlex.split(swift(f"infer --model {llama} --print --system", text)[0])
    assert peek([from_command_line(words[words.index("--cfg") + 1 :])]).get("preprocessor.system") == text


def test_the_printed_job_is_utf_8_in_any_locale(swift):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "latin-1")) as out:
        swift(f"sft {JOB} --print --system", "café 咖啡")
    assert yaml.safe_load(out.buffer.getvalue())["preprocessor"]["system"] == "café 咖啡"


def test_a_system_prompt_has_line_breaks_or_is_a_file(printed):
    Path("system.Txt").write_text("one\\ntwo\n")
    assert printed(f"sft {JOB} --system", "one\\ntwo")["preprocessor.system"] == "one\ntwo"
    assert printed(f"sft {JOB} --system system.Txt")["preprocessor.system"] == "one\\ntwo\n"


def test_all_that_is_refused_is_named_at_once(refused, monkeypatch):
    monkeypatch.setenv("MIN_PIXELS", "1024")
    flags = "--use_galore --lora_rnk 4 --beta 1 --tuner_type vera --max_steps many --save_steps 0.5 --loss_scale hermes"
    err = refused(f"sft --model M --dataset D#x {flags} --ignore_args_error true --report_to swanlab --max_length")
    named = [word for word in flags.split() if word.startswith("--")]
    assert all(f"{name}:" in err for name in (*named, "--report_to", "--max_length", "--dataset", "MIN_PIXELS"))
    assert "Did you mean '--lora_rank'?" in err and not Path("output").exists()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("rlhf --adapters A", "--ref_adapters: the reference is the model as the run began"),
        ("rlhf --ref_model other", "--ref_model: the reference"),
        ("rlhf --rlhf_type cpo", "only simpo"),
        ("rlhf --rlhf_type ppo", "--rlhf_type: tunerhub has no 'ppo'"),
        ("rlhf --rlhf_type grpo --reward_funcs format", "must divide the 1 samples"),
        ("rlhf --rlhf_type grpo --num_generations 1 --generation_batch_size 64", "so it must be 1"),
        ("rlhf --rlhf_type grpo --reward_funcs cosine", "no 'cosine'"),
        ("rlhf --rlhf_type grpo --top_p 0.9", "--top_p: training samples from all tokens"),
        ("rlhf --rlhf_type gkd --teacher_model T --beta 0.3", "only 0, 0.5 and 1"),
        ("sft --load_best_model_at_end --greater_is_better true", "would choose the worst"),
        ("sft --quant_bits 4", "--quant_bits: --quant_method and --quant_bits go together"),
        ("sft --tuner_type full --quant_method bnb --quant_bits 4", "it needs --tuner_type lora"),
        ("sft --target_modules all-linear all-embedding", "that all-embedding stands for"),
        ("sft --lora_target_modules ALL", "Did you mean '--target_modules'?"),
        ("sft --batch_size 4", "Did you mean '--per_device_train_batch_size'?"),
        ("sft --val_dataset V ' '", "follows a backslash"),
        ("sft --use_dora '\r'", "follows a backslash"),
        ("sft --truncation_strategy left", "no 'left'"),
        ("sft --deepspeed zero4", "its presets are zero0"),
        ("sft --warmup_ratio 0.1 --warmup_steps 5", "--warmup_ratio is given too"),
        ("sft --system lost.txt", "lost.txt"),
        ("sft --model_name a b c", "in quotes"),
        ("sft --learning_rate nan", "expected a number"),
        ("sft --streaming --val_dataset swift/self-cognition:qwen3", "ms-swift's code"),
        ("sft --resume_from_checkpoint nowhere", "neither a run"),
        ("export --quant_method bnb --quant_bits 4", "only GGUF is quantised"),
    ],
)
def test_what_would_be_another_job_is_refused(refused, line, reason):
    assert reason in refused(f"{line} {JOB} --print")


def test_flags_that_become_nothing_are_named(swift):
    _, err = swift(
        f"sft {JOB} --tuner_type full --lora_rank 8 --dataset_num_proc 4 --use_galore false --top_k -1 --print"
    )
    assert "not needed: --dataset_num_proc --use_galore --top_k" in err and "this job: --lora_rank" in err


def test_a_deepspeed_files_schedule_wins_as_in_transformers(swift, llama):
    Path("ds.json").write_text(json.dumps({"scheduler": {"type": "WarmupLR"}, "zero_optimization": {"stage": 1}}))
    Path("job.yaml").write_text(
        swift(f"sft --model {llama} --dataset D --deepspeed ds.json --warmup_steps 4 --print")[0]
    )
    train = tunerhub.load_config("job.yaml")["train"]
    assert (train["lr_scheduler"]["type"], train["warmup_steps"], train["hooks"]["deepspeed"]["stage"]) == (
        "constant",
        4,
        1,
    )


def test_a_template_is_held_against_the_models_own(printed, refused, llama):
    line = f"sft --model {llama} --dataset D --template"
    assert "preprocessor.chat_template" not in printed(f"{line} qwen3")
    assert printed(f"{line} qwen")["preprocessor.system"] == "You are a helpful assistant."
    assert "'llama3' is not the model's own chat template" in refused(f"{line} llama3")


def test_a_bound_on_an_images_tokens_is_one_on_its_pixels(printed, llama, monkeypatch):
    monkeypatch.setenv("IMAGE_MAX_TOKEN_NUM", "1024")
    Qwen3VLConfig().save_pretrained("qwen")
    assert printed("sft --model qwen --dataset D")["preprocessor.max_pixels"] == 1024 * 32 * 32
    assert "preprocessor.max_pixels" not in printed(f"sft --model {llama} --dataset D")


def test_secrets_go_to_variables_and_are_never_printed(swift):
    shown = [
        *swift(f"sft {JOB} --use_hf --hub_token s3cret --print"),
        *swift("deploy --model M --api_key s3cret --print"),
    ]
    assert os.environ["HF_TOKEN"] == "s3cret" and "s3cret" not in "".join(shown)
    assert "--host=0.0.0.0" in shown[2] and "--host=127.0.0.1" in swift("deploy --model M --print")[0]
