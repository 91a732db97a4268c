"""Command lines as ms-swift's users write them, with only the model and the data changed."""

import io
import json
import shlex
from pathlib import Path

import openai
import pytest
import torch
import yaml
from image_support import picture_rows
from launching import TUNERHUB, completed, started
from support import chat, conversations, load, metrics, stock_answer, summary, textbook_example, weight_gap, write_rows
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

from tunerhub.testing import tiny_model, tiny_tokenizer

USUAL = """
    --torch_dtype bfloat16 --num_train_epochs 1 --per_device_train_batch_size 1 --per_device_eval_batch_size 1
    --learning_rate 1e-4 --gradient_accumulation_steps 4 --eval_steps 50 --save_steps 50 --save_total_limit 2
    --logging_steps 5 --max_length 2048 --output_dir output --warmup_ratio 0.05 --dataloader_num_workers 4
    --dataset_num_proc 4 --load_from_cache_file true --split_dataset_ratio 0.01
"""
LORA = "--tuner_type lora --lora_rank 8 --lora_alpha 32 --target_modules all-linear"
QUICK = "--report_to none --cfg train.hooks.report=null"
CHATS = [chat(f"the sum of {number}?", "two " * (1 + number % 5)) for number in range(13)]
QUESTIONS = [{"messages": row["messages"][:1]} for row in CHATS]
# The line, its rows, its trainer, and the steps that ms-swift makes. It holds out one row.
TYPICAL = {
    "lora": (f"sft {LORA} --system 'You are a helpful assistant.' --attn_impl flash_attn", CHATS, "sft", 3),
    "qlora": (
        f"sft {LORA} --quant_method bnb --quant_bits 4 --bnb_4bit_compute_dtype bfloat16 --bnb_4bit_quant_type nf4 "
        "--bnb_4bit_use_double_quant true",
        CHATS,
        "sft",
        3,
    ),
    "pt": (
        "pt --tuner_type full --streaming true --packing true --max_steps 2 --save_only_model true --max_length 32",
        [{"messages": row["messages"][1:]} for row in CHATS],
        "sft",
        2,
    ),
    "dpo": (
        f"rlhf --rlhf_type dpo {LORA} --rpo_alpha 0.1",
        [row | {"rejected_response": "no"} for row in CHATS],
        "dpo",
        3,
    ),
    "kto": (f"rlhf --rlhf_type kto {LORA}", [row | {"label": at % 2 == 0} for at, row in enumerate(CHATS)], "kto", 3),
    "grpo": (
        f"rlhf --rlhf_type grpo {LORA} --reward_funcs accuracy format --num_generations 4 --temperature 0.9 "
        "--max_completion_length 8 --per_device_train_batch_size 5 --use_vllm true --vllm_mode colocate "
        "--vllm_gpu_memory_utilization 0.5 --log_completions true",
        [row | {"solution": "2"} for row in QUESTIONS],
        "grpo",
        2,
    ),
    "seq_cls": (
        f"sft {LORA} --task_type seq_cls --num_labels 3 --use_chat_template false",
        [row | {"label": at % 2} for at, row in enumerate(QUESTIONS)],
        "classify",
        3,
    ),
}


def saved(rows):
    return write_rows("rows.jsonl", rows)


def only_run(folder="output"):
    [run] = Path(folder).glob("v0-*")
    return run


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def with_usual(line):
    command, _, flags = line.partition(" ")
    return f"{command} {USUAL} {flags}"


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPICAL)
def test_a_typical_line_runs(swift, llama, name):
    line, rows, trainer, steps = TYPICAL[name]
    swift(f"{with_usual(line)} --model {llama} --dataset {saved(rows)}")
    run = only_run()
    assert (summary(run)["status"], config_of(run)["trainer"]["type"]) == ("finished", trainer)
    assert metrics(run)[-1]["step"] == steps and list((run / "tensorboard").iterdir())


@pytest.mark.slow
def test_images_are_found_from_the_working_directory_and_bounded(swift, seeing, monkeypatch):
    monkeypatch.setenv("MAX_PIXELS", "1003520")
    Path("data").mkdir()
    data = write_rows("data/rows.jsonl", picture_rows())
    line = with_usual(f"sft {LORA} --freeze_vit true --freeze_aligner true")
    swift(f"{line} --model {seeing('qwen2_5_vl')} --dataset {data}")
    assert metrics(only_run())[-1]["step"] == 2 and config_of(only_run())["preprocessor"]["max_pixels"] == 1003520


@pytest.mark.slow
def test_full_tuning_under_zero3_on_two_processes_is_one_run_with_one_processs_weights(swift, python, llama):
    line = with_usual("sft --tuner_type full --torch_dtype float32 --learning_rate 1e-3 --adam_epsilon 1e-4")
    line += f" --model {llama} --dataset {saved(CHATS)}"
    words = shlex.split(f"{line} --deepspeed zero3 --gradient_accumulation_steps 2 --num_train_epochs 1.5 {QUICK}")
    status, _, err = completed([python, *TUNERHUB, "swift", *words], NPROC_PER_NODE=2)
    assert status == 0 and err.count("change no result") == 1, err
    swift(f"{line} --output_dir alone --num_train_epochs 1.5 {QUICK}")
    assert len(list(Path("output").iterdir())) == 1 and config_of(only_run())["train"]["batch_size"] == 4
    assert weight_gap(load(only_run() / "model"), load(only_run("alone") / "model")) < 1e-5


def test_a_line_makes_the_updates_of_transformers_trainer_with_ms_swifts_defaults(swift, llama):
    rows, tokenizer = conversations(9), AutoTokenizer.from_pretrained(llama)
    flags = "--num_train_epochs 2.5 --warmup_ratio 0.2 --learning_rate 1e-2 --adam_epsilon 1e-4 --logging_steps 1"
    flags += " --gradient_accumulation_steps 4 --dataset_shuffle false --train_dataloader_shuffle false"
    swift(f"sft --model {llama} --dataset {saved(rows)} --tuner_type full --output_dir output {flags} {QUICK}")

    own = {"lr_scheduler_type": "cosine", "weight_decay": 0.1, "adam_beta2": 0.95, "per_device_train_batch_size": 1}
    typed = {"num_train_epochs": 2.5, "warmup_steps": 0.2, "learning_rate": 1e-2, "adam_epsilon": 1e-4}
    typed |= {"logging_steps": 1, "gradient_accumulation_steps": 4, "train_sampling_strategy": "sequential"}
    options = TrainingArguments("stock", use_cpu=True, report_to="none", save_strategy="no", **own, **typed)
    examples = [
        {"input_ids": ids[0], "labels": labels[0]} for ids, labels in (textbook_example(tokenizer, row) for row in rows)
    ]
    stock = Trainer(AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32), options, train_dataset=examples)
    stock.train()
    rates = [entry["learning_rate"] for entry in stock.state.log_history if "learning_rate" in entry]
    assert [row["lr"] for row in metrics(only_run())] == pytest.approx(rates, abs=1e-12) and len(rates) == 8
    assert weight_gap(load(only_run() / "model"), stock.model) < 1e-5


def test_the_printed_job_trains_the_same_and_each_run_gets_a_new_folder(swift, cli, llama):
    Path("tunerhub.yaml").write_text("tuner: {rank: 2}")
    line = f"sft --model {llama} --dataset {saved(CHATS)}#20 --max_steps 3 --output_dir output --report_to none"
    swift(line, "--cfg", "train.hooks.report=null")
    Path("job.yaml").write_text(swift(line, "--print")[0])
    assert cli("train", "job.yaml", "--cfg", "train.hooks.report=null")[0] == 0
    first, second = sorted(Path("output").iterdir())
    assert (first.name[:3], second.name[:3]) == ("v0-", "v1-") and config_of(first)["tuner"]["rank"] == 8
    assert weight_gap(load(first / "model"), load(second / "model")) == 0


def test_self_cognition_is_filled_in_each_rows_language(swift, cli, llama):
    rows = [{"query": f"who {tag}?", "response": "{{NAME}} by {{AUTHOR}}", "tag": tag} for tag in ("zh", "en")]
    line = f"sft --model {llama} --dataset {saved(rows)}#4 --model_name 猫 'lazy dog' --model_author fox"
    Path("job.yaml").write_text(swift(line, "--print")[0])
    tokenizer = AutoTokenizer.from_pretrained(llama)
    labels = [json.loads(row)["labels"] for row in cli("preview", "job.yaml", "--json")[1].splitlines()]
    answers = [tokenizer.decode([one for one in row if one != -100], skip_special_tokens=True) for row in labels]
    assert sorted(answers) == ["lazy dog by fox"] * 2 + ["猫 by fox"] * 2


@pytest.mark.parametrize("adds_start", [False, True])
def test_the_default_template_starts_as_the_tokenizer_starts_a_text(swift, cli, adds_start):
    tokenizer = tiny_tokenizer(bos_token="<s>" if adds_start else None)
    tokenizer.bos_token = "<s>" if adds_start else "<|im_start|>"  # SmolLM2's has one that it never adds.
    line = f"sft --model {tiny_model('model', tokenizer=tokenizer)} --dataset {saved(CHATS[:1])} --template default"
    Path("job.yaml").write_text(swift(line, "--print")[0])
    text = "You are a helpful assistant.\n\n### Human:\nthe sum of 0?\n\n### Assistant:\ntwo <|im_end|>"
    assert json.loads(cli("preview", "job.yaml", "--json")[1])["input_ids"] == tokenizer.encode(text)


def test_a_run_resumes_from_its_newest_checkpoint_alone(swift, refused, llama):
    line = f"sft --model {llama} --dataset {saved(CHATS)} --save_steps 1 --lr_scheduler_type constant"
    swift(f"{line} --output_dir output --max_steps 2 {QUICK}")
    older, newest = sorted((only_run() / "checkpoints").iterdir())
    assert "is not the run's newest" in refused(f"{line} --resume_from_checkpoint {older}")
    swift(f"{line} --output_dir output --max_steps 4 --resume_from_checkpoint {newest} {QUICK}")
    swift(f"{line} --output_dir whole --max_steps 4 {QUICK}")
    assert list(Path("output").iterdir()) == [only_run()]
    assert weight_gap(load(only_run() / "model"), load(only_run("whole") / "model")) == 0


def test_a_classifier_has_all_its_labels(swift, llama):
    line = f"sft --model {llama} --dataset {saved(TYPICAL['seq_cls'][1])} --tuner_type full"
    swift(f"{line} --num_labels 3 --max_steps 1 --output_dir output {QUICK}")
    assert AutoModelForSequenceClassification.from_pretrained(only_run() / "model").config.num_labels == 3
    swift(f"infer --model {only_run()} --val_dataset rows.jsonl --result_path labels.jsonl")
    rows = [json.loads(row) for row in Path("labels.jsonl").read_text().splitlines()]
    assert [row["labels"] for row in rows] == [at % 2 for at in range(13)]
    assert all(str(row["response"]) == max(row["scores"], key=row["scores"].get) for row in rows)


@pytest.fixture
def tuned(swift, llama):
    line = f"sft --model {llama} --dataset {saved(CHATS)} --split_dataset_ratio 0.2 --system story"
    swift(f"{line} --learning_rate 1e-2 --max_steps 3 --output_dir output {QUICK}")
    return only_run()


def expected_answer(folder, question):
    asked = chat(question, system="story")["messages"]
    return stock_answer(load(folder), AutoTokenizer.from_pretrained(folder), asked, 6)


def test_infer_chats_and_answers_files(swift, tuned, monkeypatch):
    line = f"infer --adapters {tuned} --temperature 0 --max_new_tokens 6"
    monkeypatch.setattr("sys.stdin", io.StringIO("the sum?\n"))
    assert swift(f"{line} --stream true")[0] == expected_answer(tuned / "model", "the sum?") + "\n"
    swift(f"{line} --val_dataset rows.jsonl#5 --infer_backend vllm --result_path new/answers.jsonl")
    rows = [json.loads(row) for row in Path("new/answers.jsonl").read_text().splitlines()]
    assert len(rows) == 5
    question, answer = (message["content"] for message in rows[0]["messages"])
    assert rows[0]["response"] == answer == expected_answer(tuned / "model", question)
    assert chat(question, rows[0]["labels"]) in CHATS
    assert "exact_match" in swift(f"{line} --val_dataset rows.jsonl#5 --metric acc --result_path scored.jsonl")[0]
    assert "on 2 examples" in swift(f"{line} --load_data_args true")[0]
    assert len(next((tuned / "infer_result").iterdir()).read_text().splitlines()) == 2


def test_errors_speak_of_ms_swifts_flags_and_folders_and_leave_nothing(swift, refused, tuned):
    assert f"Name the run itself, {tuned}" in refused(f"infer --adapters {tuned}/checkpoint-3")
    assert f"Name one of them: {tuned.name}" in refused("export --adapters output --merge_lora true")
    assert "lost.jsonl" in refused(f"infer --adapters {tuned} --val_dataset lost.jsonl")
    assert not (tuned / "infer_result").exists()
    err = refused(f"infer --adapters {tuned} --val_dataset rows.jsonl --result_path rows.jsonl")
    assert "never replaced" in err and "--to is --result_path" in err
    swift(f"export --adapters {tuned} --merge_lora true")
    assert "--overwrite is --exist_ok true" in refused(f"export --adapters {tuned} --merge_lora true")


def test_export_merges_beside_the_adapter(swift, tuned):
    swift(f"export --adapters {tuned} --merge_lora true")
    merged = Path(f"{tuned}-merged")
    assert not (merged / "adapter_config.json").exists()
    assert expected_answer(merged, "the sum?") == expected_answer(tuned / "model", "the sum?")


@pytest.mark.slow
def test_deploy_serves_a_model_and_named_adapters_behind_a_key(python, llama, tuned):
    flags = (
        f"--model {llama} --adapters mine={tuned} --served_model_name base --api_key secret --host 127.0.0.1 --port 0"
    )
    flags += " --temperature 0 --max_new_tokens 6"
    with started([python, *TUNERHUB, "swift", "deploy", *flags.split()]) as process:
        url = next(line for line in process.stderr if "the API is at" in line).split()[4].rstrip(",")
        client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
        assert [model.id for model in client.models.list()] == ["base", "mine"]
        reply = client.chat.completions.create(model="mine", **chat("the sum?"))
        assert reply.choices[0].message.content == expected_answer(tuned / "model", "the sum?")
        own = client.chat.completions.create(model="base", max_tokens=2, temperature=2, n=8, seed=0, **chat("the sum?"))
        assert own.usage.completion_tokens <= 16 and len({choice.message.content for choice in own.choices}) > 1
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()


def test_rows_that_are_all_deleted_or_skipped_say_why(refused, llama):
    line = f"sft --model {llama} --report_to none --dataset"
    assert "13 longer than" in refused(f"{line} {saved(CHATS)} --max_length 4")
    assert "rejected" in refused(f"rlhf --model {llama} --report_to none --dataset {saved(CHATS)}")
    assert "'videos'" in refused(f"{line} {saved([row | {'videos': ['a.mp4']} for row in CHATS])}")
