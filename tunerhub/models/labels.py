"""What a classifier's outputs stand for, and how a config says so."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Problem = Literal["single_label", "multi_label", "regression"]

_IN_CONFIG: dict[Problem, str] = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    """In the order of the head's outputs."""
    problem: Problem

    @classmethod
    def in_config(cls, stored: Mapping[str, Any]) -> Self:
        """By transformers' rules."""
        given = {int(number): str(name) for number, name in (stored.get("id2label") or {}).items()}
        count = len(given) or stored.get("num_labels") or 2
        names = tuple(given.get(number, f"LABEL_{number}") for number in range(count))
        usual: Problem = "regression" if count == 1 else "single_label"
        problems = {spelling: problem for problem, spelling in _IN_CONFIG.items()}
        return cls(names, problems.get(str(stored.get("problem_type")), usual))

    def as_config(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.names)),
            "label2id": {name: number for number, name in enumerate(self.names)},
            "problem_type": _IN_CONFIG[self.problem],
        }

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Each label's output. A row may also give an unnamed one by its number."""
        plain = {str(number): number for number in range(len(self.names))} if self.are_unnamed else {}
        return plain | {name: number for number, name in enumerate(self.names)}

    @property
    def are_unnamed(self) -> bool:
        """Whether they are only the names that transformers makes up."""
        return all(name == f"LABEL_{number}" for number, name in enumerate(self.names))

    def can_use_head_of(self, other: "Labels") -> bool:
        """Whether weights that were trained for the other's outputs are a sound start for these."""
        is_any_name = other.are_unnamed or len(other.names) == 1
        return self.names == other.names or (is_any_name and len(self.names) == len(other.names))

    def target(self, label: str | list[str]) -> Any:
        """A row's label as the head has it: an output's number, a list of those, or the value to predict."""
        if self.problem == "multi_label":
            return sorted(self.numbers[name] for name in listed(label))
        return as_number(str(label)) if self.problem == "regression" else self.numbers[str(label)]

    def targets(self, labels: Sequence[str | list[str]]) -> NDArray[Any]:
        """As torch's losses and scikit-learn take them: for multi_label, a row of zeros and ones each."""
        if self.problem != "multi_label":
            return np.array(list(map(self.target, labels)), np.float32 if self.problem == "regression" else np.int64)
        rows = np.zeros((len(labels), len(self.names)), np.float32)
        for row, label in zip(rows, labels, strict=True):
            row[self.target(label)] = 1
        return rows

    def scores(self, logits: Tensor) -> Tensor:
        """What transformers' pipeline makes of the head's outputs."""
        if self.problem == "regression":
            return logits
        return logits.softmax(-1) if self.problem == "single_label" else torch.sigmoid(logits)

    def prediction(self, logits: Tensor) -> str | list[str] | float:
        """For one example: the likeliest label, each that is likelier than not, or the number."""
        if self.problem == "multi_label":
            return [name for name, logit in zip(self.names, logits.tolist(), strict=True) if logit > 0]
        return rounded(float(logits[0])) if self.problem == "regression" else self.names[int(logits.argmax())]

    def scores_by_name(self, logits: Tensor) -> dict[str, float]:
        return dict(zip(self.names, map(rounded, self.scores(logits).tolist()), strict=True))


# As regression, because transformers' pipeline would put any other lone output through a sigmoid.
REWARD = Labels(("reward",), "regression")
VALUE = Labels(("value",), "regression")


def as_number(label: str) -> float | None:
    """With a decimal point or comma. `1,250` could be either of two numbers, and so is none."""
    if re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", label) or "_" in label:
        return None
    with suppress(ValueError):
        number = float(label.replace(",", "."))
        return number if math.isfinite(number) else None
    return None


def listed(label: str | list[str]) -> list[str]:
    return label if isinstance(label, list) else [label]


def rounded(value: float) -> float:
    """To the digits that fp32 has."""
    return float(f"{value:.8g}")
