"""An export's README.md. It may be published, so it names no local folder."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from huggingface_hub import ModelCardData

from tunerhub.config.tree import flattened

_COUNTS = {"examples": "examples", "val_examples": "validation examples", "tokens": "tokens"}
_SETTINGS = {
    "tuner": None,
    "trainer": None,
    "train": (
        "optimizer",
        "lr_scheduler",
        "batch_size",
        "pack_length",
        "max_epochs",
        "max_steps",
        "warmup_ratio",
        "seed",
    ),
}
# Their options may hold paths, addresses and keys.
_PRIVATE = ("init_from", "sampler", "rewards")
# Nodes that may name a local file.
_NAMES = (".type", "trainer.teacher")


@dataclass(frozen=True)
class Sample:
    """Code that opens an export and asks it something, as in training."""

    model_class: str | None
    """The class whose `from_pretrained` opens the export; None where only tunerhub can."""
    prompt: str
    uses_template: bool
    is_spelt_out: bool = False
    """The prompt holds its special tokens already."""
    decoder_start: Sequence[int] = ()
    quantization: dict[str, Any] | None = None
    needs_own_code: bool = False
    shows_image: bool = False

    def text(self, name: str) -> str:
        named = f"name = {json.dumps(name, ensure_ascii=False)}"
        return _block("\n".join([*self._imports(), "", named, *self._opening(), *self._asking()]), "python")

    @property
    def _is_for_peft(self) -> bool:
        return "Peft" in (self.model_class or "")

    def _imports(self) -> Iterator[str]:
        if not self.model_class:
            yield "import tunerhub"
            return
        if self._is_for_peft:
            yield f"from peft import {self.model_class}"
        names = [
            "AutoProcessor" if self.shows_image else "AutoTokenizer",
            "GenerationConfig" if self._is_for_peft else self.model_class,
        ]
        if self.quantization:
            names.append("BitsAndBytesConfig")
        yield f"from transformers import {', '.join(sorted(names))}"

    def _opening(self) -> Iterator[str]:
        if not self.model_class:
            trust = ', cfg={"model.trust_remote_code": True}' if self.needs_own_code else ""
            yield f"model, tokenizer = tunerhub.load_model(name{trust})"
            return
        reader = "processor = AutoProcessor" if self.shows_image else "tokenizer = AutoTokenizer"
        yield f"{reader}.from_pretrained(name)"
        if self.quantization:
            yield _bits(self.quantization)
        arguments = "name, quantization_config=bits" if self.quantization else "name"
        yield f"model = {self.model_class}.from_pretrained({arguments})"

    def _asking(self) -> list[str]:
        reader, chat = "tokenizer", []
        if self.shows_image:
            reader = "processor"
            content = '[{"type": "image", "path": "photo.jpg"}, {"type": "text", "text": prompt}]'
            chat = [f'chat = [{{"role": "user", "content": {content}}}]']
            encode = "processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True, return_dict=True"
        elif self.uses_template:
            encode = 'tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True'
        else:
            encode = "tokenizer(prompt, add_special_tokens=False" if self.is_spelt_out else "tokenizer(prompt"
        arguments = "**inputs, max_new_tokens=64"
        if len(self.decoder_start) > 1:
            arguments += f', decoder_input_ids=inputs["input_ids"].new_tensor([{list(self.decoder_start)}])'
        if self._is_for_peft:
            arguments += ", generation_config=GenerationConfig.from_pretrained(name)"
        given = len(self.decoder_start) or 'inputs["input_ids"].shape[1]'
        return [
            f"prompt = {json.dumps(self.prompt, ensure_ascii=False)}",
            *chat,
            f'inputs = {encode}, return_tensors="pt").to(model.device)',
            f"output = model.generate({arguments})",
            f"print({reader}.decode(output[0, {given} :], skip_special_tokens=True))",
        ]


@dataclass(frozen=True)
class ScoringSample:
    """Code that opens a classifier or a reward model, and scores a text as in training."""

    is_stock: bool
    """Otherwise only tunerhub can open it."""
    is_adapter: bool
    uses_template: bool
    adds_special_tokens: bool
    """Around a chat's text, as for an encoder."""
    quantization: dict[str, Any] | None = None

    def text(self, name: str) -> str:
        named = f"name = {json.dumps(name, ensure_ascii=False)}"
        if not self.is_stock:
            row = {"prompt": "Hello!", "completion": "Hi."} if self.uses_template else {"text": "Hello!"}
            return _block(f"import tunerhub\n\n{named}\nprint(tunerhub.predict(name, [{json.dumps(row)}]))", "python")
        if not self.is_adapter:
            opening = ["from transformers import pipeline", "", named, 'score = pipeline("text-classification", name)']
            return _block("\n".join([*opening, *self._asking()]), "python")
        bits = ", quantization_config=bits" if self.quantization else ""
        opening = [
            "from peft import AutoPeftModelForSequenceClassification",
            f"from transformers import AutoConfig, {'BitsAndBytesConfig, ' if bits else ''}pipeline",
            "",
            named,
            *([_bits(self.quantization)] if self.quantization else []),
            "config = AutoConfig.from_pretrained(name)",
            'head = {key: getattr(config, key) for key in ("id2label", "problem_type", "pad_token_id", "dtype")}',
            f"model = AutoPeftModelForSequenceClassification.from_pretrained(name, **head{bits})",
            'score = pipeline("text-classification", model, tokenizer=name)',
        ]
        return _block("\n".join([*opening, *self._asking()]), "python")

    def _asking(self) -> list[str]:
        if not self.uses_template:
            return ['print(score("Hello!", top_k=None, truncation=True))']
        return [
            'chat = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi."}]',
            "text = score.tokenizer.apply_chat_template(chat, tokenize=False)",
            f"print(score(text, add_special_tokens={self.adds_special_tokens}, top_k=None, truncation=True))",
        ]


@dataclass(frozen=True)
class Commands:
    """What runs an export that is not for transformers, from its folder."""

    library: str
    """As the hub names it."""
    lines: Sequence[str]

    def text(self, name: str) -> str:
        return _block("\n".join(self.lines), "sh")


@dataclass
class Card:
    name: str
    base: str
    base_is_on_hub: bool
    is_adapter: bool
    library: str
    sample: Sample | ScoringSample | Commands
    check: str
    remarks: list[str]
    """What a user must do or know to get the trained behaviour."""
    config: dict[str, Any]
    rewards: dict[str, Any]
    summary: dict[str, Any]
    step: int | None
    results: dict[str, Any]

    def text(self) -> str:
        kind = "A LoRA adapter for" if self.is_adapter else "A fine-tuned"
        about = ModelCardData(
            base_model=self.base if self.base_is_on_hub else None,
            library_name=self.library,
            pipeline_tag=self._task(),
            tags=["tunerhub", "lora"] if self.is_adapter else ["tunerhub"],
        )
        parts = [
            f"---\n{about.to_yaml()}\n---",
            f"# {code(self.name)}",
            f"{kind} {code(_public(self.base))}, exported by tunerhub. The base model's licence applies.",
            "## Use",
            *self.remarks,
            self.sample.text(self.name),
            *self._training(),
            "## Check",
            self.check,
        ]
        return "\n\n".join(parts) + "\n"

    def _task(self) -> str:
        if isinstance(self.sample, ScoringSample):
            return "text-classification"
        return (
            "image-text-to-text" if isinstance(self.sample, Sample) and self.sample.shows_image else "text-generation"
        )

    def _training(self) -> list[str]:
        if not self.config:
            return []
        facts = [(key, value) for key, value in self._facts() if value is not None]
        parts = [
            "## Training",
            _table((key, _public(value) if key.endswith(_NAMES) else value) for key, value in facts),
        ]
        results = [(key, f"{value:.4g}") for key, value in self.results.items() if value is not None]
        if results:
            measured = f"At step {self.step}. Those that start with `eval_` are on the validation data."
            parts += ["## Results", measured, _table(results)]
        return parts

    def _facts(self) -> Iterator[tuple[str, Any]]:
        data = self.config.get("dataset") or {}
        for side, label in (("train", "data"), ("val", "validation data")):
            names = [source["name"] if isinstance(source, dict) else source for source in data.get(side) or ()]
            if names:
                yield label, ", ".join(map(_public, names))
        audit = self.summary.get("audit") or {}
        yield from ((label, audit[key]) for key, label in _COUNTS.items() if audit.get(key))
        for node, chosen in _SETTINGS.items():
            options = self.config.get(node) or {}
            keys = [key for key in chosen or options if key in options and key not in _PRIVATE]
            yield from flattened({key: options[key] for key in keys}, node)
        for key, reward in self.rewards.items():
            yield from flattened({name: reward.get(name) for name in ("type", "weight")}, f"trainer.rewards.{key}")


def code(value: object) -> str:
    """Markdown that shows a value as it is."""
    text = " ".join(str(value).split())
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _bits(quantization: dict[str, Any]) -> str:
    options = ", ".join(f"{key}={value!r}" for key, value in quantization.items())
    return f"bits = BitsAndBytesConfig({options})"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _table(rows: Iterable[tuple[str, object]]) -> str:
    cells = ([code(cell).replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in cells)])


def _public(name: str) -> str:
    return PurePath(name).name if PurePath(name).is_absolute() else name
