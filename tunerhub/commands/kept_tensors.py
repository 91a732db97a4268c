"""Finding the tensors that an export keeps from the models that it was made from, though they were never loaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from tunerhub import console
from tunerhub.build.saved_model import SavedModel
from tunerhub.errors import UserError, some
from tunerhub.export import unloaded
from tunerhub.models.family import ModelFamily
from tunerhub.models.source import are_other_weights, find_model
from tunerhub.runs.folder import RunFolder
from tunerhub.textfile import read_json_object


def find(saved: SavedModel, model: Any) -> dict[str, Tensor]:
    if type(saved.family).load_model is not ModelFamily.load_model:
        return {}  # Such a family gives the tensors other names, and accounts for them all.
    found: dict[str, Tensor] = {}
    for folder in _lineage(saved):
        found = unloaded.tensors(folder, model) | found
    if found:
        console.note(f"the export keeps the base's {some(sorted(found), 2)}, which transformers never loads or trains.")
    return found


def _lineage(saved: SavedModel) -> Iterator[Path]:
    """The whole model's folder. If a run of full tuning wrote that, also the one that it began with, and so on."""
    folder: Path | None = saved.source.base.folder
    seen = set()
    while folder and folder not in seen:
        seen.add(folder)
        yield folder
        run = RunFolder.behind(str(folder))
        folder = _began_with(run, saved.source.config.get("model_type")) if run else None


def _began_with(run: RunFolder, model_type: object) -> Path | None:
    """No weights are downloaded for this."""
    config = run.saved_config()
    began = config.model
    if not began.name:
        return None
    checkpoint = run.checkpoints.newest(verify=False)
    then = checkpoint.manifest.signature.contents.get("model.name") if checkpoint else None
    try:
        base = find_model(began.name, began.revision, "model.name", config.hub)
        is_same_kind = read_json_object(base.folder / "config.json").get("model_type") == model_type
        if is_same_kind and unloaded.weight_files(base.folder) and not are_other_weights(then or "", base.identity()):
            return base.folder
    except UserError:
        pass
    console.note(
        f"{began.name}, which {run.path} began with, is no longer at hand as it was. If it had tensors that "
        "transformers never loads, such as mtp, the export lacks them."
    )
    return None
