"""Writing a model for use elsewhere, and proving that it is the one that was trained."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tunerhub import console, disk
from tunerhub.commands import provenance
from tunerhub.commands.load import Opened, preprocessing_of
from tunerhub.config.layers import Layer, from_python
from tunerhub.errors import UserError
from tunerhub.hub import upload
from tunerhub.loop.folder import RunFolder
from tunerhub.models.family import ModelFamily, length_limit
from tunerhub.models.placement import DTYPES, Placement
from tunerhub.models.quiet import quiet_libraries
from tunerhub.models.source import ADAPTER_RECORD
from tunerhub.results import check, merge, prompting
from tunerhub.results.model_folder import ModelWriter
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
            title = request.push.rpartition("://")[2] if request.push else request.to.resolve().name
            provenance.write_card(folder, title, opened, run, whole, result.check)
            provenance.write_record(folder, opened, run, result.gap)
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
