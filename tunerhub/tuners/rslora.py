"""rsLoRA's scale as a plain adapter's. llama.cpp's converter ignores `use_rslora`, and divides alpha by the rank."""

import json
import math
from pathlib import Path
from typing import Any

from peft import LoraConfig
from peft.tuners.lora import LoraLayer

from tunerhub.models.source import ADAPTER_CONFIG, ADAPTER_RECORD, read_record
from tunerhub.textfile import read_json_object

_RECORDED = "rslora"


def fold(folder: Path, tuned: Any) -> None:
    """Rewrite the config of the adapter that was saved from this model. Its record keeps what was there."""
    config, record = (read_json_object(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_RECORD))
    if not config.get("use_rslora"):
        return
    alpha = _tidy(config["lora_alpha"] * math.sqrt(config["r"]))
    # A layer may get its rank from one pattern and its alpha from another, so those that differ are named in full.
    others = {name: other for name, other in _alphas(tuned).items() if not math.isclose(other, alpha)}
    folded = {"use_rslora": False, "lora_alpha": alpha, "alpha_pattern": others}
    record[_RECORDED] = {"trained": {key: config[key] for key in folded}, "folded": folded}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | folded, indent=2, sort_keys=True) + "\n", "utf-8")
    (folder / ADAPTER_RECORD).write_text(json.dumps(record, indent=2) + "\n", "utf-8")


def unfolded(config: LoraConfig, folder: Path) -> LoraConfig:
    """The config as it was in training, so that the run's own settings continue it. One that was edited stands."""
    noted = read_record(folder).get(_RECORDED)
    now = {key: getattr(config, key) for key in ("use_rslora", "lora_alpha", "alpha_pattern")}
    if isinstance(noted, dict) and noted.get("folded") == now and isinstance(noted.get("trained"), dict):
        for key, value in now.items():
            setattr(config, key, noted["trained"].get(key, value))
    return config


def scale(alpha: float, rank: int, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)


def _alphas(tuned: Any) -> dict[str, float]:
    """By the name that peft matches patterns to, the alpha that gives each layer its scale under plain LoRA."""
    alphas = {}
    for name, layer in tuned.get_base_model().named_modules():
        if isinstance(layer, LoraLayer):
            weight = getattr(layer, "parameter_name", None)  # An adapter on fused experts is on one of their weights.
            key = name.replace(".base_layer", "") + (f".{weight}" if weight else "")
            alphas[key] = _tidy(layer.lora_alpha["default"] * math.sqrt(layer.r["default"]))
    return alphas


def _tidy(alpha: float) -> float:
    """Some loaders want a whole number, which it is for ranks such as 16 and 64."""
    return int(alpha) if alpha == int(alpha) else alpha
