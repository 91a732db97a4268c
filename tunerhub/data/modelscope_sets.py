"""Data sets on ModelScope's hub: which of a repository's files make up a subset's split.

MsDataset would run a repository's loading script and guess the types of cells, so it is not used.
"""

import json
from pathlib import Path

from tunerhub import console
from tunerhub.config.schema import Source
from tunerhub.data import layouts
from tunerhub.data.hub_sets import Remote
from tunerhub.data.layouts import Splits
from tunerhub.data.readers.request import subset_of
from tunerhub.errors import UserError, suggest
from tunerhub.hub.modelscope_repo import Repository, open_repository
from tunerhub.textfile import read_text

_MAX_MANIFEST_BYTES = 1 << 20


def split_files(repo: str, source: Source, side: str) -> Remote:
    repository = open_repository(repo, "dataset", source.revision, f"dataset.{side}: {source.name!r}")
    manifest = _manifest(repository)
    names = [name for name in repository.files if manifest is None or name != _named_after(repository, ".json")]
    card = read_text(repository.fetch([layouts.CARD]) / layouts.CARD) if layouts.CARD in names else ""
    subsets = layouts.from_card(card, names, source) or manifest
    splits = layouts.choose_subset(subsets, source) if subsets else _from_names(repository, names, source)

    def fetch(wanted: list[str]) -> list[Path]:
        folder = repository.fetch(wanted)
        return [folder / name for name in wanted]

    return Remote(
        layouts.split_files(splits, names, source, side), fetch, repository.folder.name, lambda name: fetch([name])[0]
    )


def _named_after(repository: Repository, suffix: str) -> str:
    return repository.id.partition("/")[2] + suffix


def _manifest(repository: Repository) -> dict[str, Splits] | None:
    """The older layout: <name>.json holds {subset: {split: {"meta": file}}}. None if that file is absent or is data."""
    name = _named_after(repository, ".json")
    if name not in repository.files or repository.files[name].size > _MAX_MANIFEST_BYTES:
        return None
    subsets: dict[str, Splits] = {}
    try:
        stored = json.loads((repository.fetch([name]) / name).read_bytes())
        for subset, splits in stored.items():
            for split, entry in splits.items():
                if entry.keys() and not entry.keys() & {"meta", "file"}:
                    return None
                # Beside `meta`, `file` is an archive of the pictures or sounds that the rows refer to.
                file = entry.get("meta") or entry.get("file")
                if file:
                    subsets.setdefault(subset, {})[split] = [str(file)]
    except (json.JSONDecodeError, UnicodeError, AttributeError):
        return None
    return subsets


def _from_names(repository: Repository, names: list[str], source: Source) -> Splits:
    """With no list of files, a subset is a folder."""
    files = [Path(name) for name in names]
    folder = Path()
    subset = subset_of(source)
    if subset is not None and subset != "default":
        folders = {parent.name: parent for file in reversed(files) for parent in file.parents[:-1]}
        if subset not in folders:
            raise UserError(f"{source.name} has no subset {subset!r}. {suggest(subset, folders)}")
        folder = folders[subset]
    script = _named_after(repository, ".py")
    splits = layouts.named_splits(files, folder, source.split)
    if not splits:
        lack = f"only the loading script {script}, which tunerhub never runs" if script in names else "no data files"
        raise UserError(f"{source.name} has {lack}. {layouts.ADVICE}")
    if script in names:
        console.note(f"{source.name}: its loading script is not run; its data files are read as they are.")
    return splits
