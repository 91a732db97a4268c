"""Finding a model's files: in a local folder, on Hugging Face's hub, or on ModelScope's."""

from pathlib import Path, PureWindowsPath

from tunerhub.errors import UserError
from tunerhub.hub import location, modelscope_model
from tunerhub.hub.location import PROCESSOR_FILES, Location, identity, weight_files
from tunerhub.hub.names import HUGGING_FACE, MODELSCOPE, split_prefix

__all__ = ["PROCESSOR_FILES", "Location", "identity", "locate", "weight_files"]


def locate(name: str, revision: str | None, node: str, hub: str = HUGGING_FACE) -> Location:
    """Find a folder or a hub id. `node` is the config node that named it, and `hub` is for an id with no prefix."""
    subject = f"{node} = {name!r}"
    chosen, repo = split_prefix(name, subject)
    if chosen is None:
        path = Path(name).expanduser()
        if path.is_dir():
            return Location(str(path.resolve()), path.resolve())
        if path.exists():
            raise UserError(f"{subject} is a file; name the folder that holds it.")
        if name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name or PureWindowsPath(name).drive:
            raise UserError(f"{subject}: there is no such folder, and it is not a hub id (owner/name).")
    find = modelscope_model.find if (chosen or hub) == MODELSCOPE else location.on_hugging_face
    return find(repo, revision, subject)
