"""One contestant's run for contest.py: `timed_run.py JOB`, where JOB is JSON. Writes ./result.json."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import train_once
import transformers
from contest import WARM_UP, Job
from speed import BATCH

import tunerhub
from tunerhub.doctor.hardware import has_bf16
from tunerhub.training import memory

# On a slow device, the timed steps end after this long.
MOST_SECONDS = 20
DEVICE = torch.device("cuda", 0) if train_once.ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if has_bf16(DEVICE) else torch.float16


class Lap(NamedTuple):
    """The end of a step. The counts are of all steps so far."""

    time: float
    tokens: int
    target_tokens: int


laps: list[Lap] = []
result: dict[str, Any] = {
    "device": torch.cuda.get_device_name(DEVICE) if train_once.ON_GPU else "cpu",
    "dtype": str(DTYPE).removeprefix("torch."),
}


def end_step(tokens: int, target_tokens: int) -> bool:
    """Returns whether enough has been timed. Steps are timed from end to end, so fetching their rows counts."""
    if train_once.ON_GPU:
        torch.cuda.synchronize()
    laps.append(Lap(time.perf_counter(), tokens, target_tokens))
    result["peak_memory_bytes"] = memory.peak(DEVICE)
    return len(laps) >= WARM_UP + 2 and laps[-1].time - laps[WARM_UP - 1].time > MOST_SECONDS


def ours(job: Job) -> None:
    @tunerhub.register("hooks", "laps")
    class Laps(tunerhub.Hook):
        phase = "measure"

        def after_step(self, run: tunerhub.Run) -> None:
            result.setdefault("first_loss", run.update.loss)
            result["computed_share"] = round(run.state.computed_tokens / run.state.tokens, 3)
            if end_step(run.state.tokens, run.state.target_tokens):
                run.stop("timed for long enough")

    nodes = {**job.nodes(), "model.dtype": result["dtype"], "train.hooks.laps.type": "laps"}
    training = tunerhub.build_trainer(nodes | {"train.hooks.report": None, "train.hooks.checkpoint": None})
    result["trained"] = sum(one.numel() for one in training.model.parameters() if one.requires_grad)
    result["path"] = training.train().summary["path"]


class PeerLaps(transformers.TrainerCallback):
    def on_step_end(self, arguments: Any, state: Any, control: Any, **others: Any) -> None:
        control.should_training_stop |= end_step(train_once.counts["tokens"], train_once.counts["target_tokens"])


def theirs(job: Job) -> None:
    train_once.watch()
    rows = [json.loads(line) for line in Path(job.data).read_text().splitlines()]
    settings = train_once.COMMON | {
        "bf16": result["dtype"] == "bfloat16",
        "fp16": result["dtype"] == "float16",
        "per_device_train_batch_size": job.rows_a_pass,
        "gradient_accumulation_steps": BATCH // job.rows_a_pass,
        "gradient_checkpointing": job.checkpointing,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
    }
    trainer = (with_peft if job.contestant == "peft" else with_trl)(job, rows, settings)
    trainer.add_callback(PeerLaps())
    trainer.train()
    result.update(first_loss=trainer.state.log_history[0]["loss"], trained=train_once.counts["trained"])


def loaded(job: Job) -> tuple[Any, Any]:
    """Without peft's `prepare_model_for_kbit_training`, whose fp32 copies would cost the peers time and memory."""
    four_bits = partial(
        transformers.BitsAndBytesConfig, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    bits = {"quantization_config": four_bits(bnb_4bit_compute_dtype=DTYPE)} if job.tuner == "qlora" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=DTYPE, device_map={"": DEVICE}, **bits)
    model.config.use_cache = False
    return model, transformers.AutoTokenizer.from_pretrained(job.model)


def with_peft(job: Job, rows: list[Any], settings: dict[str, Any]) -> Any:
    from peft import get_peft_model

    model, tokenizer = loaded(job)
    options = transformers.TrainingArguments("run", **settings)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return transformers.Trainer(get_peft_model(model, train_once.lora()), options, collator, rows)


def with_trl(job: Job, rows: list[Any], settings: dict[str, Any]) -> Any:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = loaded(job)
    unpadded = {"padding_free": job.rows_a_pass > 1, "max_length": None}
    options = SFTConfig("run", use_liger_kernel=job.contestant == "trl+liger", **unpadded, **settings)
    data = Dataset.from_list(rows)
    return SFTTrainer(
        model, args=options, train_dataset=data, processing_class=tokenizer, peft_config=train_once.lora()
    )


if __name__ == "__main__":
    given = Job(**json.loads(sys.argv[1]))
    (ours if given.contestant == "tunerhub" else theirs)(given)
    Path("result.json").write_text(json.dumps(result | {"laps": laps}))
