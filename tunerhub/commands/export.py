"""Writing a model for use elsewhere, and proving that it is the one that was trained."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tunerhub import console, disk
from tunerhub.commands.load import Opened, preprocessing_of
from tunerhub.config.layers import Layer, from_python
from tunerhub.errors import UserError
from tunerhub.hub import upload
from tunerhub.loop.folder import RunFolder
from tunerhub.models import parts
from tunerhub.models.family import ModelFamily, length_limit
from tunerhub.models.placement import DTYPES, Placement
from tunerhub.models.quiet import quiet_libraries
from tunerhub.models.source import ADAPTER_RECORD
from tunerhub.results import check, merge, prompting
from tunerhub.results.card import Card, code
from tunerhub.results.model_folder import RECORD_FORMAT, ModelWriter
from tunerhub.textfile import read_json_object
from tunerhub.tuners.base import Tuner
from tunerhub.tuners.lora import Lora

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Request:
    model: str
    to: Path
    merge: bool = False
    dtype: str = "auto"
    push: str | None = None
    public: bool = False
    overwrite: bool = False
    tolerance: float | None = None
    replaces_folder: bool = False
    """An earlier export in the folder may go, though not one in the repository."""


@dataclass(frozen=True)
class Exported:
    what: str
    check: str
    gap: float


def check_request(request: Request, hub: str) -> upload.Destination | None:
    """Refuse what would fail, or lose something, before any work is done."""
    to = request.to
    if request.public and not request.push:
        raise UserError("--public is for an upload, but there is no --push.")
    nearest = next(path for path in (to, *to.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"can't export to {to}: {nearest} is not a folder that can be written to.")
    if Path.cwd().is_relative_to(to.resolve()):
        raise UserError(f"can't export to {to}, which holds the working directory. Name a new folder.")
    if held := {path.name for path in to.glob("*")}:
        record = read_json_object(to / ADAPTER_RECORD) if ADAPTER_RECORD in held else {}
        if others := sorted(held - set(record.get("files") or ())):
            raise UserError(f"{to} holds {others[0]}, which no export wrote. Name a new or empty folder.")
        if not (request.overwrite or request.replaces_folder):
            raise UserError(f"{to} already holds an export. Replace it with --overwrite, or name another folder.")
    destination = upload.destination(request.push, hub, request.public, request.overwrite) if request.push else None
    if destination:
        destination.check()
    return destination


def export(request: Request, given: Sequence[Layer] = ()) -> Exported:
    run = RunFolder.behind(request.model)
    with quiet_libraries():
        given = [*preprocessing_of(run, whole=False), *given]
        opened = Opened(request.model, given)
        if request.to.resolve() in [one.folder.resolve() for one in (opened.source.base, opened.source.named)]:
            raise UserError(f"{request.to} is the model that the export is made from. Name another folder.")
        whole = request.merge or not opened.has_adapter
        if request.dtype != "auto" and not whole:
            raise UserError("--dtype is for a whole model, but an adapter is exported as it was trained. Add --merge.")
        destination = check_request(request, opened.settings.hub)
        dtype = DTYPES.get(request.dtype, opened.dtype)
        opened.dtype = torch.float32 if opened.device.type == "cpu" else dtype  # So that weights are rounded once.
        with disk.new_folder(request.to.resolve()) as folder:
            result = _write_checked(request, opened, given, folder, dtype if whole else None)
            _write_card(request, opened, run, folder, result, whole)
        if destination:
            destination.upload(request.to)
    return result


def _write_checked(
    request: Request, opened: Opened, given: Sequence[Layer], folder: Path, dtype: torch.dtype | None
) -> Exported:
    """With no dtype, an adapter is written."""
    placement, bits = Placement(opened.device, opened.dtype), getattr(opened.tuner.options, "bits", None)
    probe = check.Probe(opened.prompter(), length_limit(opened.config, opened.tokenizer), placement)
    trained, effect = _write(opened, probe, folder, dtype)
    by_plugin = opened.settings.model.trust_remote_code or (not dtype and type(opened.family) is not ModelFamily)
    if by_plugin:
        reopened = Opened(folder, [*given, from_python("the export", {"model.base": None})]).load()
    else:
        changed = opened.family.load_config(opened.source) if opened.settings.model.config_overrides else None
        reopened = check.reopen(folder, placement if dtype else opened.tuner.place(placement), changed)
    usual = max(check.TOLERANCES[one] for one in (dtype or opened.dtype, opened.dtype))
    usual = check.INT8_TOLERANCE if bits == 8 and dtype else usual
    tolerance = usual if request.tolerance is None else request.tolerance
    gap = check.compare(trained, probe.of_files(folder, reopened), tolerance)
    if effect and gap > max(effect / 4, check.TOLERANCES[torch.float32]):
        console.warn(f"rounding moved the logits by {gap:.2g}, and all of training by only {effect:.2g}.")
    what = f"a {'merged' if opened.has_adapter else 'whole'} model in {_NAMES[dtype]}" if dtype else "an adapter"
    how = "its family's own code" if by_plugin else f"stock transformers{'' if dtype else ' and peft'}"
    said = f"Reopened with {how}, it has the trained model's prompt and stop tokens, and its logits differ by"
    return Exported(what, f"{said} {gap:.2g} of their spread (at most {tolerance:g} passes).", gap)


def _write(
    opened: Opened, probe: check.Probe, folder: Path, dtype: torch.dtype | None
) -> tuple[check.Behaviour, float | None]:
    """How the trained model behaves, and how far its adapter moves the logits."""
    model, tuner, effect = opened.load(), opened.tuner, None
    trained = probe.of_trained(model)
    if opened.has_adapter and dtype:
        with model.disable_adapter():
            effect = check.gap(trained.logits, probe.logits(model))
        plain = Lora(opened.tuner.options)
        model = merge.merged(model, lambda base: plain.tune(base, [], opened.source, opened.family), dtype)
    if dtype:
        tuner = Tuner()
        if not getattr(model, "is_quantized", False):
            merge.cast(model, dtype)
    prompting.build_in_defaults(probe.preprocessor)
    description = opened.configured.description
    ModelWriter(model, opened.tokenizer, tuner, opened.settings, description, opened.source).write(folder)
    return trained, effect


def _write_card(
    request: Request, opened: Opened, run: RunFolder | None, folder: Path, result: Exported, whole: bool
) -> None:
    config, summary = (run.read_config(), run.read_summary()) if run else ({}, {})
    source, preprocessor, began = opened.source, opened.encoder.preprocessor, config.get("model") or {}
    on_hub = source.base_on_hub()
    if not opened.has_adapter and began.get("name"):
        name = began["name"] if "://" in began["name"] else f"{config.get('hub')}://{began['name']}"
        on_hub = {"name": name, "revision": began["revision"]} if began.get("revision") else None
    base = str(on_hub["name"]).partition("://")[2] if on_hub else source.base.name
    named = re.fullmatch(r"step-(\d+)", source.named.folder.name)
    step = int(named[1]) if named else summary.get("model_step")
    rows = [row for row in run.read_metrics() if row["step"] == step] if run else []
    quantization = opened.tuner.place(Placement(opened.device, opened.dtype)).quantization if not whole else None
    auto = parts.auto_class(opened.config).__name__
    task = None if whole else read_json_object(folder / "adapter_config.json")["task_type"]
    card = Card(
        name=request.push.rpartition("://")[2] if request.push else request.to.resolve().name,
        base=base if on_hub or opened.has_adapter else began.get("name", base),
        base_is_on_hub=bool(on_hub),
        model_class=auto if whole else auto.replace("AutoModel", "AutoPeftModel") if task else "AutoPeftModel",
        is_adapter=not whole,
        is_encoder_decoder=opened.config.is_encoder_decoder,
        uses_template=prompting.uses_template(preprocessor),
        check=result.check,
        remarks=_remarks(opened, whole),
        quantization=quantization and _arguments(quantization),
        config=config,
        summary=summary,
        step=step,
        results={key: value for row in rows for key, value in row.items() if key == "loss" or key.startswith("eval_")},
    )
    (folder / "README.md").write_text(card.text(), "utf-8", "backslashreplace")
    path = folder / ADAPTER_RECORD
    record = read_json_object(path) if path.exists() else {"format": RECORD_FORMAT, "base_on_hub": on_hub}
    files = sorted({ADAPTER_RECORD, *(one.name for one in folder.iterdir())})
    path.write_text(json.dumps(record | {"logit_gap": result.gap, "files": files}, indent=2) + "\n")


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
