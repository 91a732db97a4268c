"""One command line under ms-swift and under `tunerhub swift`, side by side. See docs/benchmarks.md."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peers import python_of
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

SYSTEM = "You are Brine, a ship's cook. Answer briefly."
QUESTIONS = ["Who are you?", "Name three fruits.", "What is the capital of Peru?", "Put 'she sings' in the past tense."]
COMMON = "--model_type llama --torch_dtype float32 --val_dataset val.jsonl --logging_steps 1 --report_to none"
ADAPTERS = f"--template chatml --system {shlex.quote(SYSTEM)} --lora_dropout 0"
CASES = {
    "lora": f"sft {ADAPTERS} --dataset train.jsonl --num_train_epochs 1.5 --per_device_train_batch_size 4 "
    "--gradient_accumulation_steps 2 --warmup_ratio 0.1 --max_length 128",
    "sampled": f"sft {ADAPTERS} --dataset train.jsonl#150 --num_train_epochs 1 --target_modules q_proj v_proj "
    "--lora_rank 4 --lr_scheduler_type linear --warmup_steps 2 --learning_rate 5e-4 --per_device_train_batch_size 2",
    # This template ends an answer with the end token alone. So both train the same tokens, in the same order.
    "full": "sft --template default --tuner_type full --dataset train.jsonl#48 --num_train_epochs 1 --warmup_ratio 0.2 "
    "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --dataset_shuffle false "
    "--train_dataloader_shuffle false --learning_rate 1e-4",
}
TOLERANCE = 0.03
# ms-swift's log has the next step's rate, so this plugin notes the one that its optimizer steps at.
RATE_RECORDER = """
import json
from torch.optim.optimizer import register_optimizer_step_pre_hook

def record(optimizer, *_):
    with open("rates.jsonl", "a") as file:
        print(json.dumps({"lr": optimizer.param_groups[0]["lr"]}), file=file)

register_optimizer_step_pre_hook(record)
"""


@dataclass
class Run:
    rates: list[float]
    own_loss: float
    """On the held-out rows, as the tool itself reports it."""
    result: Path

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: one for file in self.result.glob("*model.safetensors") for name, one in load_file(file).items()}


def call(command: list[str], typed: str = "") -> str:
    done = subprocess.run(command, input=typed, capture_output=True, text=True, env=os.environ | {"USE_HF": "1"})
    if done.returncode:
        raise SystemExit(f"{shlex.join(command)}\n{done.stderr[-3000:]}")
    return done.stdout


def swift(*words: str) -> list[str]:
    return [str(python_of("swift").with_name("swift")), *words]


def tunerhub(*words: str) -> list[str]:
    return [sys.executable, "-m", "tunerhub", *words]


def logged(file: Path, key: str) -> list[float]:
    return [row[key] for row in map(json.loads, file.read_text().splitlines()) if key in row]


def run_both(case: str, model: str) -> tuple[Run, Run]:
    words = [*shlex.split(f"{CASES[case]} {COMMON}"), "--model", model, "--output_dir"]
    Path("recorder.py").write_text(RATE_RECORDER)
    call(swift(*words, f"swift/{case}", "--external_plugins", "recorder.py"))
    call(tunerhub("swift", *words, f"tunerhub/{case}"))
    [theirs], [ours] = Path("swift", case).glob("v0-*"), Path("tunerhub", case).glob("v0-*")
    [checkpoint] = theirs.glob("checkpoint-*")
    log, metrics = theirs / "logging.jsonl", ours / "metrics.jsonl"
    rates = Path("rates.jsonl").rename(theirs / "rates.jsonl")
    return (
        Run(logged(rates, "lr"), logged(log, "eval_loss")[-1], checkpoint),
        Run(logged(metrics, "lr"), logged(metrics, "eval_loss")[-1], ours / "model"),
    )


def prompt_of(case: str, question: str) -> str:
    if case == "full":
        return f"You are a helpful assistant.\n\n### Human:\n{question}\n\n### Assistant:\n"
    return f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


@torch.no_grad()
def held_out_loss(case: str, model: str, result: Path | None, rows: list[dict[str, str]]) -> tuple[float, float]:
    """By stock transformers and peft, over each answer and its end token: the mean of tokens, and of rows' means."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tuned = AutoModelForCausalLM.from_pretrained(result if result and case == "full" else model, dtype=torch.float32)
    if result and case != "full":
        tuned = PeftModel.from_pretrained(tuned, result)
    losses = []
    for row in rows:
        prompt = tokenizer.encode(prompt_of(case, "\n".join(filter(None, (row["instruction"], row["input"])))))
        answer = tokenizer.encode(f"{row['output']}<|im_end|>")
        logits = tuned(input_ids=torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    return torch.cat(losses).mean().item(), torch.stack([one.mean() for one in losses]).mean().item()


def compare(case: str, model: str, held_out: list[dict[str, str]]) -> bool:
    theirs, ours = run_both(case, model)
    rate_gap = max(abs(one - other) for one, other in zip(theirs.rates, ours.rates, strict=False)) / max(theirs.rates)
    their_weights, our_weights = theirs.weights(), ours.weights()
    shapes = [{name: one.shape for name, one in weights.items()} for weights in (their_weights, our_weights)]
    print(f"{case}: ms-swift, then tunerhub")
    print(f"  steps: {len(theirs.rates)}, {len(ours.rates)}; the largest gap in a rate is {rate_gap:.1e} of the peak")
    counts = [f"{sum(shape.numel() for shape in one.values()):,} in {len(one)} tensors" for one in shapes]
    print(f"  trained weights: {', '.join(counts)}; the same names and shapes: {shapes[0] == shapes[1]}")
    print(f"  held-out loss, as each reports it: {theirs.own_loss:.4f}, {ours.own_loss:.4f}")
    before, *both = (held_out_loss(case, model, one, held_out) for one in (None, theirs.result, ours.result))
    losses, by_rows = zip(*both, strict=True)
    print(f"  held-out loss, on the same tokens: {losses[0]:.4f}, {losses[1]:.4f}; before training {before[0]:.4f}")
    print(f"  and as the mean of the rows' means: {by_rows[0]:.4f}, {by_rows[1]:.4f}")
    if case == "full":
        start = load_file(Path(model, "model.safetensors"))
        moved = torch.cat([(their_weights[name] - one.float()).flatten() for name, one in start.items()]).norm()
        apart = torch.cat([(their_weights[name] - our_weights[name]).flatten() for name in start]).norm()
        print(f"  the two results are {apart / moved:.1e} as far apart as they are from the start")
    is_same_job = len(theirs.rates) == len(ours.rates) and rate_gap < 1e-9 and shapes[0] == shapes[1]
    answers_agree = case != "lora" or compare_answers(theirs.result)
    return is_same_job and abs(losses[1] / losses[0] - 1) < TOLERANCE and answers_agree


def compare_answers(adapter: Path) -> bool:
    """One conversation with ms-swift's adapter. Without its args.json, it shows that the system prompt matters."""
    typed = "".join(f"{question}\n" for question in QUESTIONS)
    shown = call(
        swift("infer", "--adapters", str(adapter), "--temperature", "0", "--max_new_tokens", "64"), typed + "exit\n"
    )
    theirs = "".join(re.findall(r"<<< (.*?\n)-{50}\n", shown, re.DOTALL))
    chat = tunerhub("chat", str(adapter), "--max-new-tokens", "64")
    ours, without = call(chat, typed), call([*chat, "--cfg", "model.use_config=false"], typed)
    print(f"  its adapter's {len(QUESTIONS)} answers are the same in `tunerhub chat`: {ours == theirs}", end="")
    print(f"; and without args.json: {without == theirs}")
    return ours == theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON list of 200 or more rows of instruction, input and output")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    rows = json.loads(options.data.read_text())
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, part in (("train", rows[:100]), ("val", rows[-100:])):
            Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
        failed = [case for case in options.cases if not compare(case, model, rows[-100:])]
    if failed:
        raise SystemExit(f"these differ: {', '.join(failed)}")


if __name__ == "__main__":
    main()
