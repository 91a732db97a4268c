"""The held-out divergence from a teacher, after distilling and after sft on the same rows. See docs/benchmarks.md."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunerhub
from tunerhub.models.quiet import quiet_libraries


def encoded(tokenizer: Any, messages: list[dict[str, str]]) -> tuple[list[int], list[int]]:
    """The prompt, and the targets: the last answer with its end token."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(messages)["input_ids"]
    assert whole[: len(prompt)] == prompt, "the prompt has other tokens when its answer follows"
    return prompt, whole[len(prompt) : whole.index(tokenizer.eos_token_id, len(prompt)) + 1]


def log_probs(model: Any, prompt: list[int], targets: list[int]) -> torch.Tensor:
    ids = torch.tensor([prompt + targets[:-1]])
    return model(input_ids=ids, logits_to_keep=len(targets), use_cache=False).logits[0].log_softmax(1)


@torch.no_grad()
def measure(options: argparse.Namespace, adapters: dict[str, Path | None], rows: list[Any]) -> None:
    """With stock transformers and peft alone, a row at a time."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    examples = [encoded(tokenizer, row["messages"]) for row in rows]
    count = sum(len(targets) for _, targets in examples)
    teacher = AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32)
    taught = [log_probs(teacher, *example) for example in examples]
    print(f"{len(rows)} held-out rows, for each of {count:,} target tokens:")
    for name, adapter in adapters.items():
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        divergence = loss = 0.0
        for (prompt, targets), expected in zip(examples, taught, strict=True):
            own = log_probs(model, prompt, targets)
            divergence += float(torch.nn.functional.kl_div(own, expected, reduction="sum", log_target=True))
            loss -= float(own[range(len(targets)), targets].sum())
        print(
            f"  {name:9}KL(teacher || student) {divergence / count:.4f}, cross-entropy {loss / count:.4f}", flush=True
        )


@quiet_libraries()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="an Alpaca file: JSON rows of instruction, input and output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, default=512, help="to train on, from the file's start")
    parser.add_argument("--held-out", type=int, default=100, help="rows from its end")
    options = parser.parse_args()
    # By prompt, so that none is both trained on and held out.
    alpaca = json.loads(options.data.read_text("utf-8"))
    answers = {f"{row['instruction']}\n\n{row['input']}".strip(): row["output"] for row in alpaca}
    rows = [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}
        for prompt, answer in answers.items()
    ]
    if not 0 < options.held_out <= len(rows) - options.rows:
        parser.error(f"{options.data} has {len(rows)} distinct prompts, for both --rows and --held-out")
    adapters: dict[str, Path | None] = {"untuned": None}
    with tempfile.TemporaryDirectory() as folder:
        for trainer in ({"type": "sft"}, {"type": "distill", "teacher": options.teacher}):
            name, started = trainer["type"], time.perf_counter()
            cfg = {"trainer": trainer, "train.hooks.report": None}
            result = tunerhub.train(
                model=options.model, data=rows[: options.rows], work_dir=Path(folder, name), cfg=cfg
            )
            adapters[name] = result.model_dir
            print(f"{name} on {options.rows} rows: {time.perf_counter() - started:.0f} s", flush=True)
        measure(options, adapters, rows[-options.held_out :])


if __name__ == "__main__":
    main()
