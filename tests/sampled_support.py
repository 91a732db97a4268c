"""For the trainers that sample: small tasks, and textbook loops on stock transformers that use none of tunerhub."""

import copy
import random
from dataclasses import asdict

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tunerhub
from tunerhub.testing import tiny_model

# Other processes import this file for its reward, so it imports no other of the tests'.
WORDS = "the quick brown fox lazy dog sum of one two three story about you well thank answer 42 ça 猫".split()  # noqa: SIM905


def talkative_model(folder, **config):
    """Its samples depend on their prompts, and end after very different numbers of tokens."""
    model = tiny_model(folder, **config)
    generation = GenerationConfig.from_pretrained(model)
    size = len(AutoTokenizer.from_pretrained(model))
    generation.eos_token_id = [AutoTokenizer.from_pretrained(model).eos_token_id, *range(40, size, 6)]
    generation.save_pretrained(model)
    return model


def prompts(count, seed=0):
    """Rows whose `level` tells `by_ids` what to reward. Of a level of 0, all samples get the same."""
    rng = random.Random(seed)
    questions = [" ".join(rng.choices(WORDS, k=rng.randint(2, 7))) for _ in range(count)]
    system = "Tell me a story about the fox."
    return [{"system": system, "question": text, "level": number % 3} for number, text in enumerate(questions)]


def by_ids(ids, row):
    return sum(ids) % 5 * row["level"] / 4


class ByIds(tunerhub.Reward):
    def score(self, samples):
        return [by_ids(sample.ids, sample.row) for sample in samples]


class Recording(tunerhub.Hook):
    """Keeps each step's rollouts."""

    steps = []

    def before_train(self, run):
        Recording.steps = []

    def after_step(self, run):
        Recording.steps.append([asdict(rollout) for rollout in run.rollouts])


def grpo(**options):
    """The nodes of a small run. The reward is named by its file, so other processes find it too."""
    rewards = {"ids": {"type": f"{__file__}:ByIds"}}
    return {"trainer": {"type": "grpo", "rewards": rewards, "group_size": 4, "max_new_tokens": 8} | options}


def stock(folder, lora=False):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if lora:
        torch.manual_seed(42)
        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        )
    return model


def prompt_ids(tokenizer, row):
    messages = [{"role": "system", "content": row["system"]}, {"role": "user", "content": row["question"]}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def stock_sample(model, prompt, seed, most, temperature=1.0):
    """The likeliest token after Gumbel noise from the sample's own generator, with no cache."""
    [state] = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    generator = torch.Generator().manual_seed(int(state))
    ids = []
    while len(ids) < most and not (ids and ids[-1] in model.generation_config.eos_token_id):
        logits = model(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
        noise = -torch.rand(logits.shape, generator=generator).log().neg().log()
        ids.append(int((logits / temperature + noise).argmax()))
    return ids


def all_log_probs(model, prompt, ids, temperature=1.0):
    logits = model(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)


def log_probs(model, prompt, ids, temperature=1.0):
    return all_log_probs(model, prompt, ids, temperature)[range(len(ids)), ids]


def textbook_advantages(rewards, scale="group"):
    """`rewards` has a row a group."""
    rewards = torch.tensor(rewards, dtype=torch.float64)
    divisors = {"group": rewards.std(1, keepdim=True) + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}
    return ((rewards - rewards.mean(1, keepdim=True)) / divisors[scale]).flatten().tolist()


def textbook_grpo_loss(now, old, reference, advantages, options, corrections=None):
    """The papers' formulas, a sample at a time."""
    kind, low = options.get("loss", "dapo"), options.get("epsilon", 0.2)
    terms = []
    for number, advantage in enumerate(advantages):
        log_ratio = now[number] - old[number]
        ratio = (log_ratio.mean().expand_as(log_ratio) if kind == "gspo" else log_ratio).exp()
        term = -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + options.get("epsilon_high", low)) * advantage)
        if corrections:
            term = term * corrections[number]
        behind = reference[number] - now[number]
        terms.append(term + options.get("beta", 0) * log_ratio.exp() * (behind.exp() - behind - 1))
    if kind == "dapo":
        return torch.cat(terms).mean()
    if kind == "dr_grpo":
        return torch.cat(terms).sum() / (len(terms) * options["max_new_tokens"])
    return torch.stack([term.mean() for term in terms]).mean()


def textbook_grpo(model, tokenizer, rows, options, batch_size=4, optimizer=None):
    """Trains the model for an epoch, on samples of its own drawing. Returns each step's loss and samples."""
    start = copy.deepcopy(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optimizer(weights) if optimizer else torch.optim.SGD(weights, lr=0.1)
    temperature, size, most = options.get("temperature", 1.0), options["group_size"], options["max_new_tokens"]
    history = []
    for first in range(0, len(rows), batch_size):
        samples, rewards = [], []
        for group, row in enumerate(rows[first : first + batch_size]):
            prompt = prompt_ids(tokenizer, row)
            seeds = [(42, len(history) + 1, group, number) for number in range(size)]
            drawn = [stock_sample(model, prompt, seed, most, temperature) for seed in seeds]
            samples += [(prompt, ids) for ids in drawn]
            rewards.append([by_ids(ids, row) for ids in drawn])
        advantages = textbook_advantages(rewards, options.get("scale", "group"))
        with torch.no_grad():
            old = [log_probs(model, *sample, temperature) for sample in samples]
            reference = [log_probs(start, *sample, temperature) for sample in samples]
        for _ in range(options.get("updates_per_batch", 1)):
            now = [log_probs(model, *sample, temperature) for sample in samples]
            loss = textbook_grpo_loss(now, old, reference, advantages, options)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            history.append({"loss": loss.item(), "samples": samples, "rewards": rewards, "advantages": advantages})
    return history


def textbook_divergence(student, teacher, kind):
    """The sum over two sets of rows of log-probabilities."""

    def kl(first, second):
        return torch.nn.functional.kl_div(second, first, reduction="sum", log_target=True)

    mixture = ((student.exp() + teacher.exp()) / 2).log()
    by_kind = {"forward": kl(teacher, student), "reverse": kl(student, teacher)}
    return by_kind.get(kind, (kl(teacher, mixture) + kl(student, mixture)) / 2)
