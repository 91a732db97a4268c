"""One peer's run for speed.py: `train_once.py PEER MODEL DATA FOLDER SETTINGS`. Writes FOLDER/summary.json."""

import json
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from peers import mark_assistant_turns

ON_GPU = torch.cuda.is_available()
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
COMMON = {"num_train_epochs": 1, "learning_rate": 2e-4, "use_cpu": not ON_GPU, "report_to": "none", "logging_steps": 1}
counts: Counter[str] = Counter()


class Stopwatch(transformers.TrainerCallback):
    """Times the updates alone, as tunerhub's `train_seconds` does."""

    def on_step_begin(self, *arguments: Any, **options: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        counts.update(steps=1, train_seconds=time.perf_counter() - self.started)


def watch() -> None:
    """Both peers subclass transformers' Trainer, so the work that they do is counted there."""
    train, step = transformers.Trainer.train, transformers.Trainer.training_step

    def timed(trainer: Any, *arguments: Any, **options: Any) -> Any:
        trainer.add_callback(Stopwatch())
        counts.update(trained=sum(one.numel() for one in trainer.model.parameters() if one.requires_grad))
        return train(trainer, *arguments, **options)

    def counted(trainer: Any, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        mask, trained = inputs.get("attention_mask"), inputs.get("completion_mask")
        tokens = inputs["input_ids"].numel() if mask is None else int(mask.sum())
        counts.update(
            tokens=tokens, target_tokens=int((inputs["labels"] != -100 if trained is None else trained).sum())
        )
        return step(trainer, model, inputs, *arguments, **options)

    transformers.Trainer.train, transformers.Trainer.training_step = timed, counted


def lora() -> Any:
    """The adapters that tunerhub trains by default."""
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def trl(model: str, data: str, folder: str, settings: dict[str, Any]) -> None:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = mark_assistant_turns(tokenizer.chat_template)
    rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    loading = {"dtype": torch.bfloat16 if ON_GPU else torch.float32}
    config, trainer = (DPOConfig, DPOTrainer) if "chosen" in rows[0] else (SFTConfig, SFTTrainer)
    settings |= {"assistant_only_loss": True} if trainer is SFTTrainer else {}
    options = config(folder, bf16=ON_GPU, model_init_kwargs=loading, **COMMON, **settings)
    trainer(model, args=options, train_dataset=rows, processing_class=tokenizer, peft_config=lora()).train()


def time_hub_check() -> None:
    """ms-swift asks ModelScope whether a local model is the latest. With no network, it retries for many seconds."""
    from swift.trainers import mixin

    check = mixin.check_local_model_is_latest

    def timed(*arguments: Any, **options: Any) -> None:
        started = time.perf_counter()
        check(*arguments, **options)
        counts.update(hub_seconds=time.perf_counter() - started)

    mixin.check_local_model_is_latest = timed


def swift(model: str, data: str, folder: str, settings: dict[str, Any]) -> None:
    from swift import RLHFArguments, SftArguments, rlhf_main, sft_main

    main, arguments, rows = sft_main, SftArguments, [json.loads(line) for line in Path(data).read_text().splitlines()]
    if "chosen" in rows[0]:
        main, arguments, data = rlhf_main, partial(RLHFArguments, rlhf_type="dpo"), f"{folder}/pairs.jsonl"
        own = (
            {"messages": row["prompt"] + row["chosen"], "rejected_response": row["rejected"][0]["content"]}
            for row in rows
        )
        Path(data).write_text("\n".join(map(json.dumps, own)))
    tuner = {"tuner_type": "lora", "lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0.0}
    loading = {"use_hf": True, "model_type": "llama", "torch_dtype": "bfloat16" if ON_GPU else "float32"}
    prompt = {"template": "chatml", "system": SYSTEM}
    time_hub_check()
    main(arguments(model=model, dataset=[data], output_dir=folder, **COMMON, **tuner, **loading, **prompt, **settings))


if __name__ == "__main__":
    peer, model, data, folder, settings = sys.argv[1:]
    watch()
    {"trl": trl, "swift": swift}[peer](model, data, folder, json.loads(settings))
    if ON_GPU:
        counts.update(peak_memory_bytes=torch.cuda.max_memory_allocated())
    Path(folder, "summary.json").write_text(json.dumps(counts))
