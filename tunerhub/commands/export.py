"""Exporting a model: where it may go, and what it may replace."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tunerhub import disk, owned
from tunerhub.build.saved_model import SavedModel, inherited_preprocessor
from tunerhub.commands import provenance
from tunerhub.commands.export_weights import Exported, write_checked
from tunerhub.config.layers import Layer
from tunerhub.errors import UserError, some
from tunerhub.hub import upload
from tunerhub.models.quiet import quiet_libraries
from tunerhub.models.source import ADAPTER_RECORD
from tunerhub.textfile import read_json_object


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
    whole = request.merge or not saved.has_adapter
    if request.dtype != "auto" and not whole:
        raise UserError("--dtype is for a whole model, but an adapter is exported as it was trained. Add --merge.")
    destination = check_request(request, saved.settings.hub)
    with disk.claimed(to):
        with owned.replacing(to, check=lambda: _check_replaceable(request)) as folder:
            result = write_checked(saved, given, folder, request.dtype if whole else None, request.tolerance)
            title = request.push.rpartition("://")[2] if request.push else to.name
            provenance.write_card(folder, title, saved, whole, result.check)
            provenance.write_record(folder, saved, result.gap)
        if destination:
            destination.upload(request.to)
    return result
