"""Exporting a model: where it may go, and what it may replace."""

import os
from collections.abc import Sequence
from pathlib import Path

from tunerhub import disk, owned
from tunerhub.build.saved_model import SavedModel, inherited_preprocessor
from tunerhub.commands import provenance
from tunerhub.commands.export_format import Exported, Format, Request
from tunerhub.commands.export_gguf import Gguf
from tunerhub.commands.export_weights import Safetensors
from tunerhub.config.layers import Layer
from tunerhub.errors import UserError, some
from tunerhub.hub import upload
from tunerhub.models.quiet import quiet_libraries
from tunerhub.models.source import ADAPTER_RECORD
from tunerhub.textfile import read_json_object

__all__ = ["FORMATS", "Request", "check_request", "export"]

FORMATS: dict[str, type[Format]] = {"safetensors": Safetensors, "gguf": Gguf}


def check_request(request: Request, hub: str) -> upload.Destination | None:
    """Refuse what would fail, or lose something, before any work is done."""
    to = request.to
    FORMATS[request.format].check_flags(request)
    if request.public and not request.push:
        raise UserError("--public is for an upload, but there is no --push.")
    nearest = next(path for path in (to, *to.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"can't export to {to}: {nearest} is not a folder that can be written to.")
    if Path.cwd().is_relative_to(to.resolve()):
        raise UserError(f"can't export to {to}, which holds the working directory. Name a new folder.")
    _check_replaceable(request)
    destination = upload.destination(request.push, hub, request.public, request.overwrite) if request.push else None
    if destination:
        destination.check()
    return destination


def _check_replaceable(request: Request) -> None:
    to = request.to
    if to.exists() and not to.is_dir():
        raise UserError(f"can't export to {to}, which is a file. Name a new or empty folder.")
    held = {path.name for path in to.glob("*")}
    if not held:
        return
    record = read_json_object(to / ADAPTER_RECORD) if ADAPTER_RECORD in held else {}
    others = sorted(held - {*(record.get("files") or ()), owned.RECORD})
    if others:
        raise UserError(f"{to} holds {some(others)}, which no export wrote. Name a new or empty folder.")
    changed = owned.foreign(to) if owned.has_record(to) else []
    if changed:
        raise UserError(
            f"{to} has been changed since it was exported ({some(changed)}), and --overwrite never replaces such work. "
            "Move the changed files elsewhere, or name another folder."
        )
    if not (request.overwrite or request.replaces_folder):
        raise UserError(f"{to} already holds an export. Replace it with --overwrite, or name another folder.")


@quiet_libraries()
def export(request: Request, given: Sequence[Layer] = ()) -> Exported:
    given = [*inherited_preprocessor(request.model, given, whole=False, needed=False), *given]
    saved = SavedModel(request.model, given)
    to = request.to.resolve()
    if to in (saved.source.base.folder.resolve(), saved.source.named.folder.resolve()):
        raise UserError(f"{request.to} is the model that the export is made from. Name another folder.")
    destination = check_request(request, saved.settings.hub)
    files = FORMATS[request.format](request, saved, given)
    with disk.claimed(to):
        with owned.replacing(to, check=lambda: _check_replaceable(request)) as folder:
            result = files.write(folder)
            title = request.push.rpartition("://")[2] if request.push else to.name
            provenance.write_card(folder, title, saved, files.is_whole, result)
            provenance.write_record(folder, saved, result.gap)
        if destination:
            destination.upload(request.to)
    return result
