"""Small runs that TRL can make too. benchmarks/against_trl.py has it make them, and writes `RECORD`."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from sampled_support import prompts, talkative_model
from transformers import AutoModelForSequenceClassification

import tunerhub
from tunerhub.testing import tiny_tokenizer

RECORD = Path(__file__).parent / "trainers" / "trl_record.json"
STEPS, RATE, BATCH, GROUP, NEW_TOKENS = 4, 0.02, 3, 4, 8
# With nothing after an answer's end token, both train on the same tokens.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
ANSWERS = {
    "one and two?": ("three", "the lazy dog"),
    "Hello there": ("Hello, how are you?", "no"),
    "42?": ("yes", "yet"),
}
PAIRS = [
    {"prompt": [{"role": "user", "content": prompt}]}
    | {side: [{"role": "assistant", "content": text}] for side, text in zip(("chosen", "rejected"), both, strict=True)}
    for prompt, both in ANSWERS.items()
]
PROMPTS = [
    {"prompt": [{"role": "user", "content": row["question"]}], "level": row["level"]} for row in prompts(STEPS * BATCH)
]
# Each prompt has an answer that TRL's shift by one row puts to another prompt, as ours does.
FEEDBACK = [
    {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number != 1} for number, pair in enumerate(PAIRS)
]
ROWS = {"dpo": PAIRS, "reward": PAIRS, "kto": FEEDBACK, "grpo": PROMPTS, "distill": PROMPTS}
CLIPPED = {"updates_per_batch": 2, "epsilon": 0.02, "epsilon_high": 0.05}
# The trainer's nodes, by the case's name, whose first word is the trainer.
CASES = {
    "dpo sigmoid": {"loss": "sigmoid", "beta": 0.5},
    "dpo hinge": {"loss": "hinge", "beta": 0.5},
    "dpo ipo": {"loss": "ipo", "beta": 0.5, "per_token": True},
    "kto": {"beta": 0.5, "desirable_weight": 1.5, "undesirable_weight": 0.7},
    "reward": {},
    "grpo dapo": {"loss": "dapo"},
    "grpo grpo, by the batch, cool": {"loss": "grpo", "scale": "batch", "temperature": 0.7},
    "grpo dr_grpo, unscaled, with KL": {"loss": "dr_grpo", "scale": "none", "beta": 0.3},
    "grpo gspo": {"loss": "gspo"},
    "grpo dapo, clipped, with KL, hot": {"loss": "dapo", "beta": 0.3, "temperature": 1.3, **CLIPPED},
    "grpo grpo, clipped": {"loss": "grpo", **CLIPPED},
    "grpo dr_grpo, clipped": {"loss": "dr_grpo", **CLIPPED},
    "grpo gspo, clipped, with KL": {"loss": "gspo", "beta": 0.1, **CLIPPED},
    "grpo with None": {"loss": "dapo", "rewards": {"sometimes": 1.0, "seldom": 0.5}},
    "grpo with None, by the batch, with KL": {"scale": "batch", "beta": 0.3, "rewards": {"sometimes": 1.0}},
    "distill forward": {"divergence": "forward"},
    "distill reverse": {"divergence": "reverse"},
    "distill jsd": {"divergence": "jsd"},
    "distill forward, hot": {"divergence": "forward", "temperature": 2.0},
    "distill reverse, cool": {"divergence": "reverse", "temperature": 0.7},
    "distill jsd, hot": {"divergence": "jsd", "temperature": 2.0},
}
# Of a sample's ids and its row's level. At a level of 0 a group is tied.
REWARDS = {
    "always": lambda ids, level: sum(ids) % 5 * level / 4,
    "sometimes": lambda ids, level: None if sum(ids) % 3 == 0 else sum(ids) % 5 * level / 4,
    "seldom": lambda ids, level: None if ids[0] % 3 else float(len(ids)),
}


class Formula(tunerhub.Reward):
    class Options(tunerhub.Reward.Options):
        formula: str

    def score(self, samples):
        return [REWARDS[self.options.formula](sample.ids, sample.row["level"]) for sample in samples]


def make_models(folder):
    for seed, name in enumerate(("base", "teacher")):
        talkative_model(folder / name, tokenizer=tiny_tokenizer(chat_template=TEMPLATE), seed=seed)
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(folder / "base", num_labels=1).save_pretrained(folder / "judge")
    tiny_tokenizer(chat_template=TEMPLATE).save_pretrained(folder / "judge")


def start(case):
    """The name of the model that a case begins with."""
    return "judge" if case == "reward" else "base"


def reward_weights(case):
    return CASES[case].get("rewards", {"always": 1.0})


def run(case, folder):
    """Our run's model folder, and its rows of metrics.jsonl."""
    kind = case.split()[0]
    trainer = {"type": kind, **CASES[case]}
    if kind == "distill":
        trainer |= {"teacher": str(folder / "teacher"), "max_new_tokens": NEW_TOKENS}
    if kind == "grpo":
        rewards = {
            key: {"type": f"{__file__}:Formula", "formula": key, "weight": weight}
            for key, weight in reward_weights(case).items()
        }
        trainer |= {"rewards": rewards, "group_size": GROUP, "max_new_tokens": NEW_TOKENS}
    plain = {"optimizer": {"type": "sgd", "lr": RATE}, "lr_scheduler": "constant", "max_grad_norm": None}
    order = {"max_steps": STEPS, "warmup_steps": 0, "batch_size": BATCH, "shuffle": False}
    hooks = {"report": None, "checkpoint": None, "keep": {"type": f"{__file__}:KeepSamples"}}
    cfg = {"tuner": "full", "trainer": trainer, "train": plain | order | {"hooks": hooks}}
    work_dir = folder / "ours" / case
    result = tunerhub.train(model=folder / start(case), data=ROWS[kind], work_dir=work_dir, cfg=cfg)
    rows = map(json.loads, (work_dir / "metrics.jsonl").read_text().splitlines())
    return result.model_dir, [row for row in rows if "loss" in row]


class KeepSamples(tunerhub.Hook):
    def after_step(self, run):
        samples = [(rollout.prompt_ids, rollout.completion_ids) for rollout in run.rollouts]
        (run.folder.path / f"samples-{run.step}.json").write_text(json.dumps(samples))


def movement(folder, case, tuned):
    """How far each weight has moved from the base's."""
    first, last = (load_file(path / "model.safetensors") for path in (folder / start(case), tuned))
    return torch.cat([(last[name] - first[name]).flatten() for name in sorted(first)])


def projections(moved):
    """A few numbers that depend on every weight, to keep in place of them all."""
    waves = torch.arange(1, 5, dtype=torch.float64).outer(torch.arange(len(moved), dtype=torch.float64)).cos()
    return (waves @ moved.double()).tolist()
