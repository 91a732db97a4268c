"""Preference pairs, and the papers' losses written out on stock transformers, a sequence at a time."""

import copy
import random

import torch
from peft import LoraConfig, get_peft_model
from support import LINEAR, WORDS, chat, conversations, load, textbook_example
from torch import exp, log, sigmoid
from transformers import AutoTokenizer


def preference_rows(count, seed=0):
    """Of several lengths and turns. Some sides start alike."""
    rng, rows = random.Random(seed), []
    for number, row in enumerate(conversations(count, seed)):
        *prompt, chosen = row["messages"]
        other = " ".join([chosen["content"]] * (number % 3 == 0) + rng.choices(WORDS, k=rng.randint(1, 9)))
        rows.append({"prompt": prompt, "chosen": [chosen], "rejected": chat("", other)["messages"][1:]})
    return rows


def side_log_probs(model, tokenizer, row, side):
    ids, labels = textbook_example(tokenizer, {"messages": row["prompt"] + row[side]})
    labels[:, : len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])] = -100
    every = model(input_ids=ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
    return every[labels[0, 1:] != -100]


def dpo(chosen, rejected, reference, beta=0.1, loss="sigmoid", label_smoothing=0, sft_weight=0, per_token=False):
    total = torch.mean if per_token else torch.sum
    h = total(chosen - reference[0]) - total(rejected - reference[1])
    losses = {
        "sigmoid": -(1 - label_smoothing) * log(sigmoid(beta * h)) - label_smoothing * log(sigmoid(-beta * h)),
        "ipo": (h - 1 / (2 * beta)) ** 2,
        "hinge": (1 - beta * h).clamp(min=0),
    }
    return losses[loss] - sft_weight * chosen.mean(), beta * h


def orpo(chosen, rejected, reference, beta=0.1):
    odds = [exp(side.mean()) / (1 - exp(side.mean())) for side in (chosen, rejected)]
    return -chosen.mean() - beta * log(sigmoid(log(odds[0] / odds[1]))), log(odds[0] / odds[1])


def simpo(chosen, rejected, reference, beta=2.0, gamma=1.0, sft_weight=0):
    margin = beta / len(chosen) * chosen.sum() - beta / len(rejected) * rejected.sum()
    return -log(sigmoid(margin - gamma)) - sft_weight * chosen.mean(), margin


def judged(model, reference, tokenizer, rows, type="dpo", **options):
    """Each pair's loss, and each pair's margin."""
    results = []
    for row in rows:
        now, then = (
            [side_log_probs(one, tokenizer, row, side) for side in ("chosen", "rejected")] for one in (model, reference)
        )
        results.append({"dpo": dpo, "orpo": orpo, "simpo": simpo}[type](*now, then, **options))
    return [torch.stack(column) for column in zip(*results, strict=True)]


def textbook_on_pairs(folder, rows, trainer, lora=False, epochs=2, lr=0.1):
    """The model after plain SGD on updates of four pairs, and what each step would log."""
    tokenizer, model, history = AutoTokenizer.from_pretrained(folder), load(folder), []
    reference = copy.deepcopy(model).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.requires_grad |= "lora_" in name
    if lora:
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=LINEAR))
    weights = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.SGD(weights, lr=lr)
    for start in list(range(0, len(rows), 4)) * epochs:
        losses, margins = judged(model, reference, tokenizer, rows[start : start + 4], **trainer)
        losses.mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        numbers = (losses.mean(), norm, margins.mean(), (margins > 0).float().mean())
        history.append(
            dict(
                zip(
                    ("loss", "grad_norm", "reward_margin", "reward_accuracy"),
                    (one.item() for one in numbers),
                    strict=True,
                )
            )
        )
    return model, history


def feedback_rows(count, seed=0):
    """Two of three are good. Some neighbours have the same prompt."""
    rows = []
    for number, pair in enumerate(preference_rows(count, seed)):
        prompt = rows[-1]["prompt"] if number % 5 == 1 else pair["prompt"]
        rows.append({"prompt": prompt, "completion": pair["rejected"], "label": number % 3 != 1})
    return rows
