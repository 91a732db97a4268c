"""One contestant of grpo_speed.py: `grpo_steps.py JOB`. Makes a step for each line it reads, and answers in JSON."""

import json
import resource
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from train_once import lora

RATE = 5e-5
Job = dict[str, Any]


class Laps:
    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._lap: dict[str, float] = {}

    def wait(self) -> None:
        print(json.dumps(self._lap), file=sys.__stdout__, flush=True)
        if not sys.stdin.readline():
            raise SystemExit
        self._started = time.perf_counter()

    def end(self, model: Any, prompt_tokens: int) -> None:
        self._lap["seconds"] = time.perf_counter() - self._started
        self._lap["peak_memory_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self._lap["trained"] = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self._lap["prompt_tokens"] = prompt_tokens
        self.wait()

    def timed(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        def timed_sample(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = sample(*arguments, **options)
            self._lap["sampling_seconds"] = time.perf_counter() - started
            return result

        return timed_sample

    def rewards(self, texts: Sequence[str], ids: Sequence[Sequence[int]]) -> list[float]:
        """They differ within nearly every group, so that nothing is gained by leaving tied groups out."""
        rewards = [sum(map(str.isdigit, text)) / 20 - abs(len(text) - 300) / 300 for text in texts]
        groups = (rewards[start : start + self._group_size] for start in range(0, len(rewards), self._group_size))
        self._lap["tied_groups"] = sum(len(set(group)) == 1 for group in groups)
        self._lap |= {"sampled_tokens": sum(map(len, ids)), "longest": max(map(len, ids))}
        return rewards


def ours(job: Job, rows: list[Any], laps: Laps) -> None:
    import tunerhub
    from tunerhub.samplers.local import Local

    Local.draw = laps.timed(Local.draw)

    @tunerhub.register("rewards", "digits")
    class Digits(tunerhub.Reward):
        def score(self, samples: Sequence[tunerhub.Completion]) -> list[float]:
            return laps.rewards([sample.text for sample in samples], [sample.ids for sample in samples])

    @tunerhub.register("hooks", "turns")
    class Turns(tunerhub.Hook):
        def before_train(self, run: tunerhub.Run) -> None:
            laps.wait()

        def after_step(self, run: tunerhub.Run) -> None:
            laps.end(run.model, sum(len(rollout.prompt_ids) for rollout in run.rollouts))

    trainer = {"type": "grpo", "rewards": {"digits": {}}} | {key: job[key] for key in ("group_size", "max_new_tokens")}
    train = {"batch_size": job["prompts"], "shuffle": False, "device": "cpu", "hooks": {"report": None, "turns": {}}}
    train |= {"optimizer": {"lr": RATE}, "lr_scheduler": "constant", "warmup_steps": 0}
    cfg = {"trainer": trainer, "train": train, "model.dtype": "float32", "dataset.cache_dir": "cache"}
    tunerhub.train(model=job["model"], data=rows, work_dir="run", cfg=cfg)


def theirs(job: Job, rows: list[Any], laps: Laps) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    sampled = []

    def digits(completions: list[Any], completion_ids: list[list[int]], **columns: Any) -> list[float]:
        sampled[:] = map(len, completion_ids)
        return laps.rewards([messages[0]["content"] for messages in completions], completion_ids)

    class Turns(transformers.TrainerCallback):
        tokens_before = 0

        def on_train_begin(self, *arguments: Any, **others: Any) -> None:
            laps.wait()

        def on_step_end(self, arguments: Any, state: Any, control: Any, model: Any, **others: Any) -> None:
            tokens, self.tokens_before = state.num_input_tokens_seen - self.tokens_before, state.num_input_tokens_seen
            laps.end(model, tokens - sum(sampled))

    passes = job["prompts"] * job["group_size"] // job["trl"]["per_device_train_batch_size"]
    same = {"num_generations": job["group_size"], "max_completion_length": job["max_new_tokens"]}
    same |= {"gradient_accumulation_steps": passes, "max_steps": job["steps"], "shuffle_dataset": False}
    same |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "use_cpu": True, "bf16": False}
    # By default it recomputes activations, and pads both prompts and answers to multiples of 128.
    fastest = {"gradient_checkpointing": False, "pad_to_multiple_of": None, "report_to": "none", "save_strategy": "no"}
    options = GRPOConfig("run", model_init_kwargs={"dtype": torch.float32}, **same | fastest | job["trl"])
    data = Dataset.from_list(rows)
    trainer = GRPOTrainer(job["model"], digits, options, data, callbacks=[Turns()], peft_config=lora())
    trainer._generate_single_turn = laps.timed(trainer._generate_single_turn)  # It has no public place for this.
    trainer.train()


def main() -> None:
    sys.stdout = sys.stderr  # TRL prints its logs.
    job = json.loads(sys.argv[1])
    lines = Path(job["questions"]).read_text("utf-8").splitlines()[: job["steps"] * job["prompts"]]
    rows = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]
    (theirs if "trl" in job else ours)(job, rows, Laps(job["group_size"]))


if __name__ == "__main__":
    main()
