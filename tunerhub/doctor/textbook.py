"""The reference: stock transformers and peft in fp32 on the CPU, one example at a time, with no code of training's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tunerhub.doctor.case import ALPHA, RANK, SGD, Case, Row
from tunerhub.errors import RunError

# NF4 changes normally distributed weights by 0.09 of their size.
MOST_QUANTISATION_ERROR = 0.12


@dataclass(frozen=True)
class Outcome:
    """What a run came to. Weights are the trainable ones, on the CPU, by the names that they are saved under."""

    start: dict[str, Tensor]
    end: dict[str, Tensor]
    losses: list[float]


def train(case: Case, tuner: str, adapter: Mapping[str, Tensor], device: torch.device) -> Outcome:
    """`adapter` has the random values that an adapter starts from. `device` only rounds weights to 4 bits."""
    model = AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32, attn_implementation="eager")
    if tuner == "qlora":
        _round_to_four_bits(model, device)
    if tuner != "full":
        model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))
    weights = {saved_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    for name, weight in weights.items():
        if ".lora_A." in name:
            weight.data.copy_(adapter[name])
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    losses = []
    optimizer = torch.optim.SGD(weights.values(), lr=SGD["lr"], momentum=SGD["momentum"])
    for rows in case.updates:
        loss = torch.cat([_token_losses(model, row) for row in rows]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return Outcome(start, {name: weight.detach() for name, weight in weights.items()}, losses)


def saved_name(parameter: str) -> str:
    return parameter.replace(".default.", ".")


def _token_losses(model: Any, row: Row) -> Tensor:
    logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
    labels = torch.tensor(row["labels"][1:])
    return functional.cross_entropy(logits[labels >= 0], labels[labels >= 0], reduction="none")


def _round_to_four_bits(model: Any, device: torch.device) -> None:
    """The layers stay ordinary ones, so the reference uses none of bitsandbytes' products."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for weight in [layer.weight.data for layer in model.model.modules() if isinstance(layer, nn.Linear)]:
        rounded = dequantize_4bit(*quantize_4bit(weight.to(device), compress_statistics=True, quant_type="nf4")).cpu()
        error = float((rounded - weight).norm() / weight.norm())
        if not error <= MOST_QUANTISATION_ERROR:
            raise RunError(f"bitsandbytes changes a weight by {error:.2g} of its size; NF4 explains 0.09.")
        weight.copy_(rounded)
