"""An export's README.md. It may be published, so it names no local folder."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from huggingface_hub import ModelCardData

from tunerhub.config.tree import flattened

_COUNTS = {"examples": "examples", "val_examples": "validation examples", "tokens": "tokens"}
_SETTINGS = {
    "tuner": None,
    "trainer": None,
    "train": ("optimizer", "lr_scheduler", "batch_size", "max_epochs", "max_steps", "warmup_ratio", "seed"),
}


@dataclass
class Card:
    name: str
    base: str
    base_is_on_hub: bool
    model_class: str
    """The class whose `from_pretrained` opens the export."""
    is_adapter: bool
    is_encoder_decoder: bool
    uses_template: bool
    check: str
    remarks: list[str] = field(default_factory=list)
    """What a user must do or know to get the trained behaviour."""
    quantization: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    results: dict[str, Any] = field(default_factory=dict)

    def text(self) -> str:
        kind = "A LoRA adapter for" if self.is_adapter else "A fine-tuned"
        about = ModelCardData(
            base_model=self.base if self.base_is_on_hub else None,
            library_name="peft" if self.is_adapter else "transformers",
            pipeline_tag="text-generation",
            tags=["tunerhub", *["lora"] * self.is_adapter],
        )
        parts = [
            f"---\n{about.to_yaml()}\n---",
            f"# {code(self.name)}",
            f"{kind} {code(_public(self.base))}, exported by tunerhub. The base model's licence applies.",
            "## Use",
            _block(self._usage(), "python"),
            *self.remarks,
            *self._training(),
            "## Check",
            self.check,
        ]
        return "\n\n".join(parts) + "\n"

    def _usage(self) -> str:
        names = ["AutoTokenizer", *["BitsAndBytesConfig"] * bool(self.quantization)]
        names += ["GenerationConfig"] if self.is_adapter else [self.model_class]
        options = ", ".join(f"{key}={value!r}" for key, value in (self.quantization or {}).items())
        asked = '[{"role": "user", "content": "Hello!"}], add_generation_prompt=True'
        encode = f"tokenizer.apply_chat_template({asked}" if self.uses_template else 'tokenizer("Hello!"'
        own = ", generation_config=GenerationConfig.from_pretrained(name)" * self.is_adapter
        new = "0" if self.is_encoder_decoder else '0, inputs["input_ids"].shape[1] :'
        lines = [
            *[f"from peft import {self.model_class}"] * self.is_adapter,
            f"from transformers import {', '.join(sorted(names))}\n",
            f"name = {json.dumps(self.name, ensure_ascii=False)}",
            *[f"bits = BitsAndBytesConfig({options})"] * bool(options),
            "tokenizer = AutoTokenizer.from_pretrained(name)",
            f"model = {self.model_class}.from_pretrained(name{', quantization_config=bits' * bool(options)})",
            f'inputs = {encode}, return_tensors="pt").to(model.device)',
            f"output = model.generate(**inputs, max_new_tokens=64{own})",
            f"print(tokenizer.decode(output[{new}], skip_special_tokens=True))",
        ]
        return "\n".join(lines)

    def _training(self) -> list[str]:
        if not self.config:
            return []
        data, audit = self.config.get("dataset") or {}, self.summary.get("audit") or {}
        facts = [
            (label, ", ".join(_public(one["name"] if isinstance(one, dict) else one) for one in data[side]))
            for side, label in (("train", "data"), ("val", "validation data"))
            if data.get(side)
        ]
        facts += [(label, audit[key]) for key, label in _COUNTS.items() if audit.get(key)]
        for node, keys in _SETTINGS.items():
            own = self.config.get(node) or {}
            facts += flattened({key: own[key] for key in keys or own if key in own and key != "init_from"}, node)
        results = [(key, f"{value:.4g}") for key, value in self.results.items() if value is not None]
        shown = [(key, _public(value) if key.endswith(".type") else value) for key, value in facts if value is not None]
        measured = ["## Results", f"At step {self.step}. Those that start with `eval_` are on the validation data."]
        return ["## Training", _table(shown), *([*measured, _table(results)] if results else [])]


def code(value: object) -> str:
    """Markdown that shows a value as it is."""
    text = " ".join(str(value).split())
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _table(rows: Iterable[tuple[str, object]]) -> str:
    cells = ([code(cell).replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in cells)])


def _public(name: str) -> str:
    return PurePath(name).name if PurePath(name).is_absolute() else name
