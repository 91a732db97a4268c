"""What an export says of itself: its model card for people, and its record for tunerhub."""

import json
import re
from pathlib import Path
from typing import Any

from tunerhub import console
from tunerhub.commands.load import Opened
from tunerhub.loop.folder import RunFolder
from tunerhub.models import parts
from tunerhub.models.family import ModelFamily
from tunerhub.models.placement import Placement
from tunerhub.models.source import ADAPTER_RECORD
from tunerhub.results import prompting
from tunerhub.results.card import Card, code
from tunerhub.results.model_folder import RECORD_FORMAT
from tunerhub.textfile import read_json_object


def write_card(folder: Path, title: str, opened: Opened, run: RunFolder | None, whole: bool, verdict: str) -> None:
    config, summary = (run.read_config(), run.read_summary()) if run else ({}, {})
    source, preprocessor, began = opened.source, opened.encoder.preprocessor, config.get("model") or {}
    on_hub = _base_on_hub(opened, run)
    base = str(on_hub["name"]).partition("://")[2] if on_hub else source.base.name
    named = re.fullmatch(r"step-(\d+)", source.named.folder.name)
    step = int(named[1]) if named else summary.get("model_step")
    rows = [row for row in run.read_metrics() if row["step"] == step] if run else []
    quantization = opened.tuner.place(Placement(opened.device, opened.dtype)).quantization if not whole else None
    auto = parts.auto_class(opened.config).__name__
    task = None if whole else read_json_object(folder / "adapter_config.json")["task_type"]
    card = Card(
        name=title,
        base=base if on_hub or opened.has_adapter else began.get("name", base),
        base_is_on_hub=bool(on_hub),
        model_class=auto if whole else auto.replace("AutoModel", "AutoPeftModel") if task else "AutoPeftModel",
        is_adapter=not whole,
        is_encoder_decoder=opened.config.is_encoder_decoder,
        uses_template=prompting.uses_template(preprocessor),
        check=verdict,
        remarks=_remarks(opened, whole),
        quantization=quantization and _arguments(quantization),
        config=config,
        summary=summary,
        step=step,
        results={key: value for row in rows for key, value in row.items() if key == "loss" or key.startswith("eval_")},
    )
    (folder / "README.md").write_text(card.text(), "utf-8", "backslashreplace")


def write_record(folder: Path, opened: Opened, run: RunFolder | None, gap: float) -> None:
    """Last of all, since it lists the files that a later export may replace."""
    path = folder / ADAPTER_RECORD
    record = (
        read_json_object(path) if path.exists() else {"format": RECORD_FORMAT, "base_on_hub": _base_on_hub(opened, run)}
    )
    files = sorted({ADAPTER_RECORD, *(one.name for one in folder.iterdir())})
    path.write_text(json.dumps(record | {"logit_gap": gap, "files": files}, indent=2) + "\n")


def _base_on_hub(opened: Opened, run: RunFolder | None) -> dict[str, Any] | None:
    config = run.read_config() if run else {}
    if opened.has_adapter or not (name := (config.get("model") or {}).get("name")):
        return opened.source.base_on_hub()
    revision = config["model"].get("revision")
    return (
        {"name": name if "://" in name else f"{config.get('hub')}://{name}", "revision": revision} if revision else None
    )


def _arguments(quantization: Any) -> dict[str, Any]:
    chosen = quantization.to_dict()
    four = ("load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype")
    return {key: chosen[key] for key in (four if chosen["load_in_4bit"] else ["load_in_8bit"])}


def _remarks(opened: Opened, whole: bool) -> list[str]:
    """What stock libraries have no place for. The user hears of it too."""
    options, overrides = opened.settings.preprocessor.options, opened.settings.model.config_overrides
    remarks = []
    if not whole and type(opened.family) is not ModelFamily:
        remarks.append("The base needs its tunerhub plugin: open this with `tunerhub.load_model`, or export it merged.")
    if not whole and overrides:
        remarks.append(f"The base must be loaded with these changes to its config: {code(json.dumps(overrides))}.")
    affixes = ("system", "source_prefix", "source_suffix", "decoder_prefix") if opened.config.is_encoder_decoder else ()
    if given := {key: value for key in affixes if (value := getattr(options, key, None))}:
        shown = code(json.dumps(given, ensure_ascii=False))
        remarks.append(f"An encoder-decoder has no template, so add these to each prompt as in training: {shown}.")
    for remark in remarks:
        console.note(remark)
    return remarks
